//! The size classes of `AllocSet`'s chunks. Each class has a free list.
//!
//! Sizes go in *steps* of 8 bytes to 128, and then eight steps to each doubling. There are three
//! sets of classes over those steps, so that the common chunks need no padding:
//!
//! | Alignment asked for | Sizes | A chunk is aligned to |
//! |---|---|---|
//! | Up to 8 | Every step | 8 |
//! | 16, as hashbrown does | Every step | 16 |
//! | 32 to 128, which is *wide* | Four times a step | What divides its size, up to 128 |
//!
//! The first two sets are *narrow*. A wide request is first rounded up to its alignment. The size
//! of its class is then a multiple of that alignment too, so one set serves 32, 64 and 128.
#![forbid(unsafe_code)]

use std::alloc::Layout;

use super::GRAIN;

/// The largest chunk that has a class. A larger bound would lengthen the table, and keep more freed
/// memory held until a reset. A smaller one would give more chunks a block each.
pub(super) const MAX_CHUNK: usize = 16 << 10;
/// The largest alignment that has a class. It covers types padded to a pair of cache lines. A
/// larger bound would put more padding before wide chunks.
pub(super) const MAX_ALIGN: usize = 128;
/// The largest alignment that is not wide.
const NARROW: usize = 16;
/// A wide class is this many times the size of its step, so that the smallest is 32 bytes.
const WIDE_SCALE: usize = 2 * NARROW / GRAIN;

/// The number of steps that are one [`GRAIN`] apart. They end where an eighth of a doubling is more
/// than a grain.
const LINEAR: usize = 16;
/// The number of steps in each doubling after the linear ones. More steps waste less on rounding,
/// but need more lists, and each free chunk then serves fewer sizes.
const PER_DOUBLING: usize = 8;
const STEPS: usize = steps_to(MAX_CHUNK);

/// The number of lists in all three sets.
pub(super) const LISTS: usize = NARROW_LISTS + steps_to(MAX_CHUNK / WIDE_SCALE);
/// The lists of the first two sets. They come before the wide ones.
pub(super) const NARROW_LISTS: usize = 2 * STEPS;
/// The lists of chunks up to [`MAX_COMMON_CHUNK`] that are aligned to 8. They come first.
pub(super) const COMMON_LISTS: usize = steps_to(MAX_COMMON_CHUNK);
/// The largest chunk that a short table can list. A larger bound spares more chunks a search, but
/// lets the table borrow more of a small context's room.
const MAX_COMMON_CHUNK: usize = 512;
/// The lists whose chunks are only [`GRAIN`] long.
pub(super) const SHORTEST_LISTS: [usize; 2] = [0, STEPS];

/// How many steps there are up to `size`, a power of two from 128.
const fn steps_to(size: usize) -> usize {
    LINEAR + PER_DOUBLING * (size / (LINEAR * GRAIN)).ilog2() as usize
}

const fn compute_size(step: usize) -> usize {
    if step < LINEAR {
        return (step + 1) * GRAIN;
    }
    let start = (LINEAR * GRAIN) << ((step - LINEAR) / PER_DOUBLING);
    start + start / PER_DOUBLING * ((step - LINEAR) % PER_DOUBLING + 1)
}

// `SIZES` gives the size of each step, and `BY_GRAINS` the step for each size. They are lookup
// tables because a branch on an unpredictable size costs more than a load. They are constants, not
// statics, so that the lookup folds away where the size is known at compile time.
const SIZES: &[u16; STEPS] = &{
    let mut sizes = [0; STEPS];
    let mut step = 0;
    while step < STEPS {
        sizes[step] = compute_size(step) as u16;
        step += 1;
    }
    sizes
};

const BY_GRAINS: &[u8; MAX_CHUNK / GRAIN] = &{
    let mut steps = [0; MAX_CHUNK / GRAIN];
    let (mut index, mut step) = (0, 0);
    while index < steps.len() {
        if (index + 1) * GRAIN > compute_size(step) {
            step += 1;
        }
        steps[index] = step as u8;
        index += 1;
    }
    steps
};

/// The first step that holds `size` bytes, from 1 to [`MAX_CHUNK`].
#[inline(always)]
fn step_for(size: usize) -> usize {
    usize::from(BY_GRAINS[(size - 1) / GRAIN])
}

/// A free list, with the size and alignment that all its chunks have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SizeClass {
    pub(super) list: usize,
    pub(super) size: usize,
    pub(super) align: usize,
}

impl SizeClass {
    /// The class for a layout that is not empty, and is within [`MAX_CHUNK`] and [`MAX_ALIGN`].
    #[inline(always)]
    pub(super) fn of(layout: Layout) -> Self {
        if layout.align() > NARROW {
            return Self::wide(step_for(layout.pad_to_align().size() / WIDE_SCALE));
        }
        Self::narrow(step_for(layout.size()), layout.align() == NARROW)
    }

    #[inline(always)]
    pub(super) fn is_wide(self) -> bool {
        self.align > NARROW
    }

    pub(super) fn of_list(list: usize) -> Self {
        match list / STEPS {
            2 => Self::wide(list % STEPS),
            set => Self::narrow(list % STEPS, set == 1),
        }
    }

    /// The largest class that fits in `room` bytes at any multiple of [`GRAIN`].
    #[inline]
    pub(super) fn within(room: usize) -> Option<Self> {
        let steps = SIZES.partition_point(|&size| usize::from(size) <= room);
        Some(Self::narrow(steps.checked_sub(1)?, false))
    }

    #[inline(always)]
    fn narrow(step: usize, is_second_set: bool) -> Self {
        let (list, align) = if is_second_set { (STEPS + step, NARROW) } else { (step, GRAIN) };
        Self { list, size: size_of_step(step), align }
    }

    #[inline(always)]
    fn wide(step: usize) -> Self {
        let size = WIDE_SCALE * size_of_step(step);
        Self { list: NARROW_LISTS + step, size, align: 1 << (size | MAX_ALIGN).trailing_zeros() }
    }
}

#[inline(always)]
fn size_of_step(step: usize) -> usize {
    // A step beyond the table cannot occur. Indexing would still add a possible panic, which would
    // keep the compiler from removing the lookup on paths that do not use the size.
    SIZES.get(step).map_or(MAX_CHUNK, |&size| usize::from(size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gets_the_tightest_class_that_is_aligned_for_it() {
        for align in (0..=MAX_ALIGN.ilog2()).map(|log| 1 << log) {
            for bytes in 1..=MAX_CHUNK {
                let layout = Layout::from_size_align(bytes, align).unwrap();
                let class = SizeClass::of(layout);
                let needed = if align > NARROW { layout.pad_to_align().size() } else { bytes };
                assert!(class.size >= needed && class.align >= align && class.list < LISTS);
                assert!(class.size - needed < GRAIN.max(needed / 8 + 1));
                assert_eq!(SizeClass::of_list(class.list), class);
                assert_eq!(SHORTEST_LISTS.contains(&class.list), class.size == GRAIN);
            }
        }
    }

    #[test]
    fn spare_room_goes_to_the_largest_class_that_fits() {
        for class in (0..STEPS).map(SizeClass::of_list) {
            assert_eq!(SizeClass::within(class.size + GRAIN - 1), Some(class));
        }
        assert_eq!(SizeClass::within(GRAIN - 1), None);
    }
}
