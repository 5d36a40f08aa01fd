//! An estimate of how many different hashes were seen: HyperLogLog, good to about 7%.

const REGISTERS: usize = 256;

pub(super) struct Sketch([u8; REGISTERS]);

impl Sketch {
    pub(super) fn new() -> Self {
        Self([0; REGISTERS])
    }

    #[inline(always)]
    pub(super) fn add(&mut self, hash: u64) {
        let register = &mut self.0[(hash >> 56) as usize];
        let rank = (hash | 1 << 55).trailing_zeros() as u8 + 1;
        if rank > *register {
            std::hint::cold_path();
            *register = rank;
        }
    }

    pub(super) fn estimate(&self) -> usize {
        let registers = REGISTERS as f64;
        let sum: f64 = self.0.iter().map(|&rank| 1.0 / (1u64 << rank) as f64).sum();
        let estimate = 0.7183 * registers * registers / sum;
        match self.0.iter().filter(|&&rank| rank == 0).count() {
            // Few hashes are counted better by the registers that they left empty.
            empty @ 1.. if estimate < 2.5 * registers => {
                (registers * (registers / empty as f64).ln()).round() as usize
            }
            _ => estimate as usize,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    #[test]
    fn estimates_are_close_at_every_scale() {
        let hasher = foldhash::quality::FixedState::with_seed(1);
        for count in [0, 1, 10, 500, 10_000, 300_000] {
            let mut sketch = Sketch::new();
            (0..2 * count).for_each(|i| sketch.add(hasher.hash_one(i / 2)));
            let estimate = sketch.estimate();
            assert!(estimate.abs_diff(count) <= count / 5, "{estimate} for {count}");
        }
    }
}
