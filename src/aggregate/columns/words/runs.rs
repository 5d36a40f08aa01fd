//! Neighbouring rows that share a group, as in sorted input. They are found and added many at a time.

use std::ops::Range;

use super::{
    kernels::{Overflow, Targets},
    lanes::Kind,
};
use crate::hint::with_wide_instructions;

/// So many items are compared or added in one step, which is compiled to vector instructions.
const BLOCK: usize = 8;

/// How many of `items`, of which there are some, are the same as the first. `differences` gives zero
/// for two that are the same.
#[inline(always)]
pub fn run_len<T>(items: &[T], differences: impl Fn(&T, &T) -> u64) -> usize {
    let differences = |item| differences(item, &items[0]);
    let blocks = items.as_chunks::<BLOCK>().0.iter();
    let blocks =
        blocks.take_while(|block| block.iter().fold(0, |all, i| all | differences(i)) == 0);
    let whole = blocks.count() * BLOCK;
    whole + items[whole..].iter().take_while(|item| differences(item) == 0).count()
}

/// Where each run of one group ends, or nothing if there are more runs than `ends` has room for.
pub(super) fn find<'e>(groups: &[u32], ends: &'e mut [u16]) -> &'e [u16] {
    let mut end = 0;
    for run in 0..ends.len() {
        end += run_len(&groups[end..], |a, b| (a ^ b).into());
        ends[run] = end as u16;
        if end == groups.len() {
            return &ends[..=run];
        }
    }
    &[]
}

impl Targets<'_> {
    /// The group and the rows of each run.
    #[inline(always)]
    pub(super) fn runs(self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let mut start = 0;
        self.run_ends.iter().map(move |&end| {
            let rows = std::mem::replace(&mut start, end.into())..end.into();
            (self.groups[rows.start], rows)
        })
    }
}

/// Adds the length of each run to its group's count.
pub(super) fn count(words: &mut [u64], width: usize, targets: Targets<'_>) {
    targets.runs().for_each(|(group, rows)| words[group as usize * width] += rows.len() as u64);
}

/// Adds the `inputs` of one lane.
pub(super) fn fold_lane(
    kind: Kind,
    words: &mut [u64],
    width: usize,
    targets: Targets<'_>,
    inputs: &[u64],
) -> Result<(), Overflow> {
    with_wide_instructions(
        #[inline(always)]
        || {
            for (group, rows) in targets.runs() {
                let (state, inputs) = (&mut words[group as usize * width], &inputs[rows]);
                *state = match kind {
                    Kind::WrappingSum => inputs.iter().fold(*state, |sum, &i| sum.wrapping_add(i)),
                    Kind::CheckedSum => {
                        let sum = i128::from(*state as i64) + exact_sum(inputs);
                        i64::try_from(sum).map_err(|_| Overflow)? as u64
                    }
                    Kind::FloatSum => (f64::from_bits(*state) + float_sum(inputs)).to_bits(),
                    Kind::Rank(_) => inputs.iter().fold(*state, |best, &rank| best.max(rank)),
                };
            }
            Ok(())
        },
    )
}

/// The sum of a chunk's signed words. Each is made unsigned, and its halves are summed apart, so
/// that no step can overflow.
#[inline(always)]
fn exact_sum(inputs: &[u64]) -> i128 {
    let (mut low, mut high) = (0, 0);
    for &input in inputs {
        low += input & u64::from(u32::MAX);
        high += (input ^ 1 << 63) >> 32;
    }
    (i128::from(high) << 32) + i128::from(low) - ((inputs.len() as i128) << 63)
}

/// Keeps several sums, so that no addition waits for the one before.
#[inline(always)]
fn float_sum(inputs: &[u64]) -> f64 {
    let ((blocks, rest), mut sums) = (inputs.as_chunks::<BLOCK>(), [0.0; BLOCK]);
    for block in blocks {
        sums = std::array::from_fn(|at| sums[at] + f64::from_bits(block[at]));
    }
    let [a, b, c, d] = std::array::from_fn(|at| sums[at] + sums[at + BLOCK / 2]);
    (a + c) + (b + d) + rest.iter().map(|&input| f64::from_bits(input)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_the_first_other_item_wherever_that_lies_in_a_block() {
        for len in 1..=3 * BLOCK {
            let mut items = [7u64; 3 * BLOCK + 1];
            assert_eq!(run_len(&items[..len], |a, b| a ^ b), len);
            items[len] = 8;
            assert_eq!(run_len(&items, |a, b| a ^ b), len);
        }
    }

    #[test]
    fn a_run_of_extreme_integers_has_its_exact_sum() {
        let inputs = [[i64::MAX; 9], [i64::MIN; 9], [-1; 9], [1 << 32; 9]].concat();
        for len in 0..=inputs.len() {
            let words: Vec<_> = inputs[..len].iter().map(|&input| input as u64).collect();
            assert_eq!(exact_sum(&words), inputs[..len].iter().map(|&i| i128::from(i)).sum());
        }
    }
}
