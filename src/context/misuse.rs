//! Ending the process for a misuse that cannot be returned as an error.
#![forbid(unsafe_code)]

#[cfg(any(feature = "checks", memctx_asan))]
use std::alloc::Layout;
use std::{
    fmt,
    io::{self, Write},
    process,
};

/// An allocator may not unwind, so misuse ends the process.
#[cold]
pub(super) fn abort(context: &str, problem: fmt::Arguments<'_>) -> ! {
    let message = format_args!("memctx: in context {context:?}: {problem}");
    // A panic that cannot unwind reaches the panic hook, which is the only output on WebAssembly.
    if cfg!(panic = "abort") {
        panic!("{message}");
    }
    let _ = writeln!(io::stderr(), "{message}");
    process::abort()
}

/// Ends the process for a `chunk` that is freed or resized as `given`, when its layout is `real`.
/// With no real layout, it is not a live chunk of the context.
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
