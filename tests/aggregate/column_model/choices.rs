//! The source of every random decision.

/// Decisions, which come from a fuzzer's bytes while those last, and then from a seeded generator.
pub struct Choices<'a> {
    bytes: &'a [u8],
    state: u64,
}

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8], seed: u64) -> Self {
        Self { bytes, state: seed }
    }

    /// A generator for bulk data, which would otherwise use up the fuzzer's bytes at once.
    pub fn fork(&mut self) -> Choices<'static> {
        Choices::new(&[], self.word())
    }

    /// One of the fuzzer's bytes gives a word. Its lowest bits are that byte, for small choices.
    pub fn word(&mut self) -> u64 {
        if let Some(&byte) = self.bytes.split_off_first() {
            self.state = self.state.rotate_left(8) ^ u64::from(byte);
            return mix(byte.into()) << 8 | u64::from(byte);
        }
        self.state = self.state.wrapping_add(1);
        mix(self.state)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.word() % end as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }
}

/// SplitMix64's output for the step numbered `number`.
pub fn mix(number: u64) -> u64 {
    let mut bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
