//! Growable text and bytes in a context.
//!
//! | Type | When its allocator refuses |
//! |---|---|
//! | [`String`] | A `try_` method or `write!` returns an error, and a plain method panics |
//! | [`Writer`] | A write returns an error |
//! | [`Vec`] | `try_reserve` and [`VecExt`](crate::VecExt) return an error; the rest **abort** |
//!
//! ```
//! use memctx::collections::{String, Vec};
//! use memctx::{Bump, Root, VecExt};
//!
//! let cx = Root::new("parser", Bump::new());
//! let mut words: Vec<&str, _> = Vec::new_in(&cx);
//! for source in "Select Straße".split(' ') {
//!     let mut word = String::new_in(&cx);
//!     word.try_extend(source.chars().flat_map(char::to_uppercase))?;
//!     words.try_push(word.leak())?;
//! }
//! assert_eq!(words, ["SELECT", "STRASSE"]);
//! # Ok::<(), memctx::OutOfMemory>(())
//! ```

// The two types here are independent, and each wraps a `Vec<u8, A>`. Read `writer` first, which is
// the shorter. `string` has the string itself, with its iterator in `string::drain` and its
// standard traits in `string::traits`.
//
// An append goes through `VecExt`, which grows the vector with `try_reserve`. If the context
// refuses, it saves the reason for the thread, and `?` turns the vector's error into that
// `OutOfMemory`. A `try_` method returns the error, and its plain form panics with it.
mod string;
mod writer;

/// allocator-api2's vector. Its `push` and `extend` abort the process if the memory is refused.
pub use allocator_api2::vec::Vec;

pub use string::{Drain, FromUtf8Error, String};
pub use writer::Writer;
