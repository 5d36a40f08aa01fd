//! Reporting a bad call from unsafe code, in the builds that look for one.
#![forbid(unsafe_code)]

use std::{
    fmt,
    io::{self, Write},
    process,
};

/// An allocator may not unwind, so misuse ends the process.
#[cold]
pub(super) fn fail(context: &str, problem: fmt::Arguments<'_>) -> ! {
    let _ = writeln!(io::stderr(), "memctx: in context {context:?}: {problem}");
    process::abort()
}

/// Ends the process for a free or a resize of something that is no live chunk of the context.
#[cold]
pub(super) fn not_live(context: &str, chunk: usize) -> ! {
    fail(context, format_args!("double free or foreign pointer: {chunk:#x} is not live"))
}
