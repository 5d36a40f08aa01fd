//! What differs between systems: mappings, the clock, a memory barrier across threads, and a
//! callback at the end of a thread.
//!
//! On Linux (`cfg(memctx_mmap)`), `mappings` and `linux` provide all four. On other systems, and
//! under a sanitizer, Miri or loom, `portable` has no mappings and no barrier, and takes the rest
//! from the standard library.

#[cfg(memctx_mmap)]
mod linux;
#[cfg(memctx_mmap)]
mod mappings;
#[cfg(not(memctx_mmap))]
mod portable;

#[cfg(not(memctx_mmap))]
pub(super) use portable::*;
#[cfg(memctx_mmap)]
pub(super) use {linux::*, mappings::source};
