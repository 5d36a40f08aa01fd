//! Streaks: consecutive rows with the same group, as in sorted input. Vector instructions find the
//! end of a streak and add up its values, and its group's state is then written once.

use super::{
    kernels::{LaneKind, Overflow},
    tile::Targets,
};
use crate::hint::with_wide_instructions;

/// How many items are compared or added in one step, which is compiled to vector instructions. A
/// longer step is quicker on long streaks, but leaves more items for the scalar loop at the end.
/// [`float_sum`] is written for this value.
const VECTOR_LEN: usize = 8;

/// How many items at the start of `items`, which must not be empty, equal the first. `differences`
/// returns zero for two equal items.
#[inline(always)]
pub fn streak_len<T>(items: &[T], differences: impl Fn(&T, &T) -> u64) -> usize {
    let differences = |item| differences(item, &items[0]);
    let vectors = items.as_chunks::<VECTOR_LEN>().0.iter();
    let vectors =
        vectors.take_while(|vector| vector.iter().fold(0, |all, i| all | differences(i)) == 0);
    let whole = vectors.count() * VECTOR_LEN;
    whole + items[whole..].iter().take_while(|item| differences(item) == 0).count()
}

/// Returns the row after the end of each streak in `groups`. Returns nothing if there are more
/// streaks than `ends` has room for, since they are then too short to be worth using.
pub(super) fn find<'e>(groups: &[u32], ends: &'e mut [u16]) -> &'e [u16] {
    let mut end = 0;
    for streak in 0..ends.len() {
        end += streak_len(&groups[end..], |a, b| (a ^ b).into());
        ends[streak] = end as u16;
        if end == groups.len() {
            return &ends[..=streak];
        }
    }
    &[]
}

/// Adds the length of each streak to its group's count.
pub(super) fn count(words: &mut [u64], width: usize, targets: Targets<'_>) {
    targets.streaks().for_each(|(group, rows)| words[group as usize * width] += rows.len() as u64);
}

/// Adds each streak of one lane's `inputs` to its group's state. `words` starts at that lane.
pub(super) fn fold_lane(
    kind: LaneKind,
    words: &mut [u64],
    width: usize,
    targets: Targets<'_>,
    inputs: &[u64],
) -> Result<(), Overflow> {
    with_wide_instructions(
        #[inline(always)]
        || {
            for (group, rows) in targets.streaks() {
                let (state, inputs) = (&mut words[group as usize * width], &inputs[rows]);
                *state = match kind {
                    LaneKind::WrappingSum => {
                        inputs.iter().fold(*state, |sum, &i| sum.wrapping_add(i))
                    }
                    LaneKind::CheckedSum => {
                        let sum = i128::from(*state as i64) + exact_sum(inputs);
                        i64::try_from(sum).map_err(|_| Overflow)? as u64
                    }
                    LaneKind::FloatSum => (f64::from_bits(*state) + float_sum(inputs)).to_bits(),
                    LaneKind::Rank(_) => inputs.iter().fold(*state, |best, &rank| best.max(rank)),
                };
            }
            Ok(())
        },
    )
}

/// The exact sum of up to a tile of signed words. Each word is made unsigned by adding 2^63, and
/// the high and low halves are summed separately so that neither sum can overflow. The added
/// amounts are subtracted at the end.
#[inline(always)]
fn exact_sum(inputs: &[u64]) -> i128 {
    let (mut low, mut high) = (0, 0);
    for &input in inputs {
        low += input & u64::from(u32::MAX);
        high += (input ^ 1 << 63) >> 32;
    }
    (i128::from(high) << 32) + i128::from(low) - ((inputs.len() as i128) << 63)
}

/// Sums floats in several independent partial sums, so that no addition waits for the one before.
#[inline(always)]
fn float_sum(inputs: &[u64]) -> f64 {
    let ((vectors, rest), mut sums) = (inputs.as_chunks::<VECTOR_LEN>(), [0.0; VECTOR_LEN]);
    for vector in vectors {
        sums = std::array::from_fn(|at| sums[at] + f64::from_bits(vector[at]));
    }
    let [a, b, c, d] = std::array::from_fn(|at| sums[at] + sums[at + VECTOR_LEN / 2]);
    (a + c) + (b + d) + rest.iter().map(|&input| f64::from_bits(input)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streak_ends_at_the_first_other_item_wherever_that_lies_in_a_vector() {
        for len in 1..=3 * VECTOR_LEN {
            let mut items = [7u64; 3 * VECTOR_LEN + 1];
            assert_eq!(streak_len(&items[..len], |a, b| a ^ b), len);
            items[len] = 8;
            assert_eq!(streak_len(&items, |a, b| a ^ b), len);
        }
    }

    #[test]
    fn a_streak_of_extreme_integers_has_its_exact_sum() {
        let inputs = [[i64::MAX; 9], [i64::MIN; 9], [-1; 9], [1 << 32; 9]].concat();
        for len in 0..=inputs.len() {
            let words: Vec<_> = inputs[..len].iter().map(|&input| input as u64).collect();
            assert_eq!(exact_sum(&words), inputs[..len].iter().map(|&i| i128::from(i)).sum());
        }
    }
}
