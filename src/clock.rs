//! The clock. The rest of the crate reads the time through this module, and not from `std::time`.
//!
//! `wasm32-unknown-unknown` has no clock, and the standard library's `Instant::now` panics there.
//! Asking the host for the time would tie the crate to JavaScript, so on that target the clock
//! stands still instead.
#![forbid(unsafe_code)]

#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub(crate) use std::time::Instant;
#[cfg(all(target_family = "wasm", target_os = "unknown"))]
pub(crate) use still::Instant;

/// Whether time never passes. No deadline is ever reached then, so code that waits for one must
/// give up at once.
pub(crate) const STANDS_STILL: bool = cfg!(all(target_family = "wasm", target_os = "unknown"));

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
mod still {
    use std::time::Duration;

    /// A stand-in for `std::time::Instant` in which no time passes. It has only the methods that
    /// the crate uses.
    #[derive(Clone, Copy)]
    pub(crate) struct Instant;

    impl Instant {
        pub(crate) fn now() -> Self {
            Self
        }

        pub(crate) fn elapsed(&self) -> Duration {
            Duration::ZERO
        }

        pub(crate) fn saturating_duration_since(&self, _earlier: Self) -> Duration {
            Duration::ZERO
        }
    }
}
