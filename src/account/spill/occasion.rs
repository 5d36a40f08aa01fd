//! The events that make an account ask its holders to spill.

/// Why holders are asked, which decides whom to ask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// A request was refused, a charge passed a limit, or the host asks.
    Refusal,
    /// A limit was set. Every holder gets a new chance to answer.
    NewLimit,
    /// A request has started to wait.
    NewWaiter,
    /// A request still waits, and its owner or the passing of time says that it has waited long.
    Reminder,
    /// A request still waits after a total or a flag has changed.
    Change,
}

impl Occasion {
    /// Whether it shows that those who were asked before are slow to answer.
    pub(super) fn is_repeat(self) -> bool {
        matches!(self, Self::Refusal | Self::NewWaiter | Self::Reminder)
    }

    pub(super) fn is_for_waiter(self) -> bool {
        matches!(self, Self::NewWaiter | Self::Reminder | Self::Change)
    }

    /// Whether holders that freed nothing last time are asked, when the others have too little. Only
    /// a new request does that, or a waiter and such a holder would wake each other without end.
    pub(super) fn asks_unyielding_holders(self) -> bool {
        matches!(self, Self::Refusal | Self::NewWaiter)
    }
}

