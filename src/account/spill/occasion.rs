//! The events that make an account ask its holders to spill.

/// Why holders are being asked to spill. The occasion decides which holders are asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// A request was refused, a charge passed a limit, or a caller asks outright, as through
    /// `Account::request_spill`.
    Refusal,
    /// A limit was set. Every holder gets a new chance to answer.
    NewLimit,
    /// A request has started to wait.
    NewWaiter,
    /// A request is still waiting, and either its future was polled again or `PATIENCE` has passed.
    Reminder,
    /// A request still waits after a total or a flag has changed.
    Change,
}

impl Occasion {
    /// Whether this occasion suggests that the holders asked earlier are slow to answer.
    pub(super) fn is_repeat(self) -> bool {
        matches!(self, Self::Refusal | Self::NewWaiter | Self::Reminder)
    }

    pub(super) fn is_for_waiter(self) -> bool {
        matches!(self, Self::NewWaiter | Self::Reminder | Self::Change)
    }

    /// Whether holders that freed nothing last time are asked when the others have too little. A
    /// request does that only when it is new. Otherwise a waiter and such a holder would wake each
    /// other forever. `NewLimit` is left out because it already asks them along with the others.
    pub(super) fn asks_unyielding_holders(self) -> bool {
        matches!(self, Self::Refusal | Self::NewWaiter)
    }
}
