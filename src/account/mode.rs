//! How strictly a charge is held to the limits.

/// Whether limits may refuse a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Strict,
    /// Strict, for memory that the caller can do without. No injected fault is spent on it, and no
    /// lease is recalled for it.
    Optional,
    Overdraft,
}

