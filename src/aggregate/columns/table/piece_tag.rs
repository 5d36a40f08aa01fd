//! The number at the start of each piece of a record, which says what the piece holds.

/// A tag's number is its kind plus this many times the index of its aggregate. The two tags for
/// words share kind 0.
const KINDS: usize = 4;

/// What a piece of a record holds: a row of words at its narrow or its full width, or state for the
/// store, custom function or distinct count that has this index in the plan.
pub enum PieceTag {
    NarrowWords,
    FullWords,
    Store(usize),
    Custom(usize),
    Distinct(usize),
}

impl PieceTag {
    /// The tag of a row of words. `has_more` says that the row is wider than a narrow one.
    #[inline(always)]
    pub fn of_words(has_more: bool) -> Self {
        if has_more { Self::FullWords } else { Self::NarrowWords }
    }

    #[inline(always)]
    pub fn number(self) -> usize {
        match self {
            Self::NarrowWords => 0,
            Self::FullWords => KINDS,
            Self::Store(at) => KINDS * at + 1,
            Self::Custom(at) => KINDS * at + 2,
            Self::Distinct(at) => KINDS * at + 3,
        }
    }

    #[inline(always)]
    pub fn of(number: usize) -> Self {
        match number % KINDS {
            0 if number == 0 => Self::NarrowWords,
            0 => Self::FullWords,
            1 => Self::Store(number / KINDS),
            2 => Self::Custom(number / KINDS),
            _ => Self::Distinct(number / KINDS),
        }
    }
}
