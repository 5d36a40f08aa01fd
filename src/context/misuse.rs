//! Ending the process for a misuse that cannot be returned as an error.
#![forbid(unsafe_code)]

#[cfg(any(feature = "checks", memctx_asan))]
use std::alloc::Layout;
use std::{
    fmt,
    io::{self, Write},
    process,
};

/// Reports `problem` in the context named `context`, and ends the process. An ordinary panic will
/// not do, because an allocator must not unwind (invariant 4 of `context`).
#[cold]
pub(super) fn abort(context: &str, problem: fmt::Arguments<'_>) -> ! {
    let message = format_args!("memctx: in context {context:?}: {problem}");
    // In this build a panic cannot unwind, so it is safe. It also reaches the panic hook, which is
    // the only output on WebAssembly.
    if cfg!(panic = "abort") {
        panic!("{message}");
    }
    let _ = writeln!(io::stderr(), "{message}");
    process::abort()
}

/// Ends the process because `chunk` was freed or resized with the layout `given`, although its
/// layout is `real`. If `real` is `None`, the address is not a live chunk of the context.
#[cfg(any(feature = "checks", memctx_asan))]
#[cold]
pub(super) fn bad_chunk(context: &str, chunk: usize, real: Option<Layout>, given: Layout) -> ! {
    let describe = |layout: Layout| format!("size {}, alignment {}", layout.size(), layout.align());
    let Some(real) = real.map(describe) else {
        abort(context, format_args!("double free or foreign pointer: {chunk:#x} is not live"))
    };
    let given = describe(given);
    abort(context, format_args!("wrong layout: chunk {chunk:#x} has {real}, not {given}"))
}
