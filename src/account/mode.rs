//! How strictly a charge is held to the limits.

/// Whether limits may refuse a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The request is refused if it would pass a hard limit.
    Strict,
    /// Like `Strict`, but for memory that the caller can do without. The request does not count
    /// towards an injected fault or extend a lease. Nothing is done to make room for it: no lease
    /// is recalled, and this thread's metered frees are not reported first.
    Optional,
    /// The request may pass hard limits. It fails only if a total would overflow.
    Overdraft,
}
