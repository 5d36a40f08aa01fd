//! The limits of one account.

use std::fmt;

/// An account's hard and soft limits, in bytes.
///
/// A hard limit refuses a request that would pass it. A soft limit never refuses: passing it sets
/// [`is_over_soft_limit`](crate::Account::is_over_soft_limit) and asks the largest
/// [spillable](crate::Account::spill_flag) holders to spill.
///
/// ```
/// use memctx::Limit;
///
/// let limit = Limit::hard(64 << 20).with_soft(48 << 20);
/// assert_eq!(limit.soft_bytes(), Some(48 << 20));
/// assert_eq!(Limit::NONE.hard_bytes(), None);
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Limit {
    // `usize::MAX` means no limit, since no total can pass it.
    pub(super) hard: usize,
    pub(super) soft: usize,
}

impl Limit {
    /// No limit: the account only counts.
    pub const NONE: Self = Self { hard: usize::MAX, soft: usize::MAX };

    /// A hard limit alone.
    pub const fn hard(bytes: usize) -> Self {
        Self { hard: bytes, ..Self::NONE }
    }

    /// A soft limit alone.
    pub const fn soft(bytes: usize) -> Self {
        Self::NONE.with_soft(bytes)
    }

    /// The same hard limit, with this soft limit.
    #[must_use]
    pub const fn with_soft(self, bytes: usize) -> Self {
        Self { soft: bytes, ..self }
    }

    /// The hard limit, if there is one.
    pub const fn hard_bytes(self) -> Option<usize> {
        if self.hard == usize::MAX { None } else { Some(self.hard) }
    }

    /// The soft limit, if there is one.
    pub const fn soft_bytes(self) -> Option<usize> {
        if self.soft == usize::MAX { None } else { Some(self.soft) }
    }
}

impl Default for Limit {
    fn default() -> Self {
        Self::NONE
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("hard", &self.hard_bytes())
            .field("soft", &self.soft_bytes())
            .finish()
    }
}
