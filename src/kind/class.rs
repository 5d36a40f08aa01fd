//! The size classes of `AllocSet`: steps of 8 bytes to 128, then eight to each doubling.
#![forbid(unsafe_code)]

use super::GRAIN;

pub(super) const MAX_CHUNK: usize = 16 << 10;
const LINEAR: usize = 16;
const PER_DOUBLING: usize = 8;
pub(super) const CLASSES: usize =
    LINEAR + PER_DOUBLING * (MAX_CHUNK / (LINEAR * GRAIN)).ilog2() as usize;

const fn compute_size(class: usize) -> usize {
    if class < LINEAR {
        return (class + 1) * GRAIN;
    }
    let start = (LINEAR * GRAIN) << ((class - LINEAR) / PER_DOUBLING);
    start + start / PER_DOUBLING * ((class - LINEAR) % PER_DOUBLING + 1)
}

// Tables, as a branch on an unpredictable size costs more than a load. They are constants so that
// the lookup folds away where the size is known.
const SIZES: &[u16; CLASSES] = &{
    let mut sizes = [0; CLASSES];
    let mut class = 0;
    while class < CLASSES {
        sizes[class] = compute_size(class) as u16;
        class += 1;
    }
    sizes
};

const BY_GRAINS: &[u8; MAX_CHUNK / GRAIN] = &{
    let mut classes = [0; MAX_CHUNK / GRAIN];
    let (mut index, mut class) = (0, 0);
    while index < classes.len() {
        if (index + 1) * GRAIN > compute_size(class) {
            class += 1;
        }
        classes[index] = class as u8;
        index += 1;
    }
    classes
};

/// The smallest class that holds `size` bytes, from 1 to [`MAX_CHUNK`].
#[inline(always)]
pub(super) fn of(size: usize) -> usize {
    usize::from(BY_GRAINS[(size - 1) / GRAIN])
}

#[inline(always)]
pub(super) fn size(class: usize) -> usize {
    usize::from(SIZES[class])
}

/// The largest class that fits in `room` bytes.
pub(super) fn within(room: usize) -> Option<usize> {
    SIZES.partition_point(|&size| usize::from(size) <= room).checked_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_the_tightest_class() {
        for bytes in 1..=MAX_CHUNK {
            let class = of(bytes);
            assert!(size(class) >= bytes && (class == 0 || size(class - 1) < bytes));
            assert!(size(class) - bytes < GRAIN.max(bytes / 8 + 1));
            assert_eq!(within(size(class) + GRAIN - 1), Some(class));
        }
        assert_eq!((of(MAX_CHUNK), within(GRAIN - 1)), (CLASSES - 1, None));
    }
}
