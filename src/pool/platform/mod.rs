//! What differs between systems. Linux has all of it. Elsewhere, and under a sanitizer, there are no
//! mappings and no handlers for `fork`, and the standard library stands in for the rest.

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
