//! Turns bytes into operations on a pool over the fake system, and checks each outcome. The test
//! feeds it seeded bytes, and the `pool` fuzz target a fuzzer's.

use arbitrary::Unstructured;

use super::rig::{KIB, MIB, Rig, TestBlock, TestThread, size, wait};
use crate::pool::{outcome::PoolShortage, policy::MIN_MAPPED_ALONE, size::BlockSize};

const THREADS: usize = 3;

struct Model<'a> {
    choices: Unstructured<'a>,
    rig: Rig,
    threads: [TestThread; THREADS],
    live: Vec<TestBlock>,
    /// The blocks given out plus the resizes that grew a block. Each counts as a hit or a miss.
    requests: u64,
}

pub(crate) fn run(bytes: &[u8]) {
    let [first, rest @ ..] = bytes else { return };
    let rig = match first % 8 {
        0 => Rig::loose(),
        // These are the system's page sizes in KiB. Only 4 KiB has huge pages, so it comes up most.
        choice => Rig::new([4, 4, 4, 4, 16, 64, 8][usize::from(choice) - 1] * KIB),
    };
    let rig = rig.forbid_locks_in_calls();
    let threads = std::array::from_fn(|shard| TestThread::new(&rig, shard));
    let mut model =
        Model { choices: Unstructured::new(rest), rig, threads, live: Vec::new(), requests: 0 };
    while !model.choices.is_empty() {
        model.step();
        model.check_counts();
    }
    model.rig.give_all(0, model.live.drain(..));
    model.rig.assert_all_goes_back();
}

impl Model<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.choices.int_in_range(0..=bound - 1).unwrap()
    }

    fn size(&mut self) -> BlockSize {
        match self.below(16) {
            0..4 => size(512 << self.below(3)),
            4..9 => size(self.below(80) * KIB),
            9..11 => BlockSize::aligned(KIB << self.below(11)),
            11..13 => size(self.below(256) * 2 * KIB),
            13 => size(self.below(256) * 16 * KIB),
            _ => self.very_large_size(),
        }
    }

    fn very_large_size(&mut self) -> BlockSize {
        let bytes = MIN_MAPPED_ALONE + self.below(256) * 20 * KIB;
        if self.below(2) == 0 { size(bytes) } else { BlockSize::tightest(bytes).unwrap() }
    }

    fn bound(&mut self) -> usize {
        self.below(64) << (11 + self.below(10))
    }

    fn in_use(&self) -> usize {
        self.live.iter().map(|block| block.size.bytes()).sum()
    }

    fn step(&mut self) {
        let (thread, cache) = (self.below(THREADS), self.rig.cache.clone());
        match self.below(32) {
            0..9 => self.take_blocks(thread),
            9 => {
                let (size, most) = (self.size(), 1 + self.below(20));
                let batch = self.rig.take_batch(thread, size, most);
                assert!(batch.len() <= most);
                batch.into_iter().for_each(|block| self.add(block));
            }
            10..18 if !self.live.is_empty() => {
                let index = self.below(self.live.len());
                self.threads[thread].give(self.live.remove(index));
            }
            18..20 => {
                let (from, every) = (self.below(self.live.len() + 1), 1 + self.below(3));
                let mut count = 0..;
                let blocks = self.live.extract_if(from.., |_| count.next().unwrap() % every == 0);
                self.rig.give_all(thread, blocks.collect::<Vec<_>>());
            }
            20..23 => self.resize(thread),
            23 | 24 => wait(10 << self.below(10)),
            25 => cache.set_cap(if self.below(2) == 0 { self.bound() } else { 256 * MIB }),
            26 => cache.set_limit(if self.below(2) == 0 { self.bound() } else { usize::MAX }),
            27 => self.rig.os.state().failures = self.below(1 << 16) as u64,
            28 => cache.set_huge_pages(self.below(2) == 0),
            29 => self.threads[thread] = TestThread::new(&self.rig, thread),
            30 => cache.tick(),
            _ => {
                cache.trim();
                assert_eq!(cache.stats().cached(), 0);
            }
        }
    }

    fn take_blocks(&mut self, thread: usize) {
        let (size, overdraft) = (self.size(), self.below(8) == 7);
        let count = if size.bytes() < MIB && self.below(4) == 3 { 1 + self.below(40) } else { 1 };
        for _ in 0..count {
            let before = self.rig.cache.ledger().total();
            let outcome = self.threads[thread].take_block(size, overdraft);
            self.check_outcome(outcome.as_ref().err(), size.bytes(), overdraft, before);
            let Ok(block) = outcome else { return };
            self.add(block);
        }
    }

    fn resize(&mut self, thread: usize) {
        let (new, overdraft) = (self.very_large_size(), self.below(8) == 7);
        let Some(index) = self.live.iter().position(|b| self.rig.cache.can_resize(b.size, new))
        else {
            return;
        };
        let gain = new.bytes().saturating_sub(self.live[index].size.bytes());
        let (mut block, before) = (self.live.remove(index), self.rig.cache.ledger().total());
        let old = block.size.bytes();
        let outcome = self.rig.resize(thread, &mut block, new, overdraft);
        assert!(gain > 0 || outcome.is_ok());
        self.check_outcome(outcome.as_ref().err(), old + gain, overdraft, before);
        self.add(block);
        self.requests -= u64::from(gain == 0 || outcome.is_err());
    }

    /// A request is refused for the limit exactly when it could not fit with nothing cached.
    fn check_outcome(
        &self,
        refusal: Option<&PoolShortage>,
        bytes: usize,
        overdraft: bool,
        total_before: usize,
    ) {
        let ledger = self.rig.cache.ledger();
        if refusal == Some(&PoolShortage::Limit) {
            assert!(!overdraft && self.in_use() + bytes > ledger.limit());
        }
        assert!(overdraft || ledger.total() <= ledger.limit().max(total_before));
    }

    fn add(&mut self, block: TestBlock) {
        let (new, mut os) = (block.range(), self.rig.os.state());
        assert!(
            self.live
                .iter()
                .map(TestBlock::range)
                .all(|old| old.end <= new.start || new.end <= old.start)
        );
        assert!(!os.contains(new.start) || os.is_mapped(new));
        self.live.push(block);
        self.requests += 1;
    }

    fn check_counts(&self) {
        let (stats, ledger) = (self.rig.cache.stats(), self.rig.cache.ledger());
        assert_eq!(
            (stats.in_use(), stats.in_use() + stats.cached()),
            (self.in_use(), ledger.total())
        );
        assert_eq!(stats.hits() + stats.misses(), self.requests);
        assert!(stats.cached() <= ledger.cap().min(ledger.drawn()), "{stats:?}");
        assert!(ledger.excess(0) == 0 || stats.cached() == 0, "{stats:?}");
    }
}

#[test]
fn blocks_never_overlap_zeroed_memory_is_zero_and_the_counts_are_exact() {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let is_slow = cfg!(memctx_asan) || std::env::var_os("MEMCTX_SHORT_TESTS").is_some();
    let rounds = std::env::var("MEMCTX_MODEL_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds * if is_slow { 10 } else { 300 } {
        let bytes: [u8; 1000] = std::array::from_fn(|index| hasher.hash_one((seed, index)) as u8);
        assert!(std::panic::catch_unwind(|| run(&bytes)).is_ok(), "seed {seed} fails");
    }
}
