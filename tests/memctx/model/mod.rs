//! Interpreters that turn bytes into operations and check the outcome against a simple model. The
//! property tests feed them seeded bytes, and the fuzz targets a fuzzer's.

pub mod accounts;
pub mod chunks;
pub mod metering;
pub mod placing;
pub mod strings;
pub mod trees;

use std::alloc::Layout;

use arbitrary::Unstructured;
use memctx::{AllocSet, Bump, Generation, Kind, Limit, Slab};

/// A stream of choices. Once the bytes run out, each is the first option.
pub struct Choices<'a>(Unstructured<'a>);

/// Something to do with a kind that is chosen at run time.
trait WithKind {
    fn run(self, choices: &mut Choices<'_>, kind: impl Kind);
}

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    fn is_done(&self) -> bool {
        self.0.is_empty()
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.int_in_range(0..=bound - 1).unwrap()
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    /// Mostly small, and often next to a class's or a block's boundary.
    fn size(&mut self) -> usize {
        match self.below(16) {
            0..6 => self.below(130),
            6..10 => self.below(2100),
            10..15 => {
                let boundary = (8 + self.below(8)) << self.below(12);
                (boundary + self.below(3)).saturating_sub(1 + 64 * self.below(2))
            }
            _ => self.below(256) << self.below(11),
        }
    }

    fn layout(&mut self) -> Layout {
        let align = 1 << if self.one_in(6) { self.below(14) } else { self.below(5) };
        Layout::from_size_align(self.size(), align).unwrap()
    }

    fn limit(&mut self) -> Limit {
        match self.below(4) {
            0 => Limit::NONE,
            1 => Limit::soft(self.below(256) << 10),
            _ => Limit::hard(512 + (self.below(256) << self.below(14))),
        }
    }

    fn kind(&mut self, action: impl WithKind) {
        let block = 1 << (10 + self.below(7));
        match self.below(5) {
            0 | 1 => action.run(self, AllocSet::new()),
            2 => action.run(self, Bump::new()),
            3 => action.run(self, Generation::new().block_size(block)),
            _ => {
                let slab = Slab::new(self.layout());
                let slab = if self.one_in(2) { slab.block_size(block) } else { slab };
                action.run(self, slab);
            }
        }
    }
}
