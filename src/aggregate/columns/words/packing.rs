//! The compact form of a row of words in a record.
//!
//! Most counts and sums are small, so each word is zigzag-encoded and stored without its high zero
//! bytes. Each pair of words is preceded by one byte that holds their two lengths, four bits each.

/// The room that [`pack`] needs for `width` words.
pub const fn packed_size(width: usize) -> usize {
    8 * width + width.div_ceil(2)
}

/// Packs `words` into the front of `out`, and returns the packed length. Bytes of `out` beyond that
/// length may be overwritten.
#[inline(always)]
pub fn pack(words: &[u64], out: &mut [u8]) -> usize {
    let mut end = 0;
    let mut put = |word: u64, out: &mut [u8], skip: usize| {
        // Zigzag encoding moves the sign to the lowest bit, so small negative numbers are short
        // too.
        let folded = word << 1 ^ (word as i64 >> 63) as u64;
        // The length is the significant bits rounded up to bytes: 71 is 64 + 7.
        let (start, len) = (end + skip, (71 - folded.leading_zeros() as usize) / 8);
        out[start..start + 8].copy_from_slice(&folded.to_le_bytes());
        end = start + len;
        (start, len as u8)
    };
    let (pairs, odd) = words.as_chunks();
    for &[first, second] in pairs {
        let ((start, low), (_, high)) = (put(first, out, 1), put(second, out, 0));
        out[start - 1] = low | high << 4;
    }
    if let &[last] = odd {
        let (start, len) = put(last, out, 1);
        out[start - 1] = len;
    }
    end
}

/// Unpacks `words` from the front of `packed`. This is quickest if at least eight more bytes follow
/// the packed row, because each word can then be read with one load.
#[inline(always)]
pub fn unpack(packed: &[u8], words: &mut [u64]) {
    const MASKS: [u64; 16] = {
        let (mut masks, mut len) = ([u64::MAX; 16], 0);
        while len < 8 {
            masks[len] = (1 << (8 * len)) - 1;
            len += 1;
        }
        masks
    };
    let get = |at: usize, len: usize| {
        let folded = match packed.get(at..at + 8) {
            Some(padded) => {
                u64::from_le_bytes(padded.try_into().expect("eight bytes")) & MASKS[len]
            }
            None => packed[at..at + len].iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        folded >> 1 ^ (folded & 1).wrapping_neg()
    };
    let ((pairs, odd), mut at) = (words.as_chunks_mut(), 0);
    for pair in pairs {
        let (low, high) = (usize::from(packed[at] & 15), usize::from(packed[at] >> 4));
        *pair = [get(at + 1, low), get(at + 1 + low, high)];
        at += 1 + low + high;
    }
    if let [last] = odd {
        *last = get(at + 1, usize::from(packed[at] & 15));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_come_back_as_they_were_and_small_ones_are_short() {
        let words = [0, 1, -1i64 as u64, 127, 128, 1 << 40, i64::MAX as u64, 1 << 63, 5];
        for width in 0..=words.len() {
            let (mut packed, mut unpacked) = (vec![0xaa; packed_size(width)], vec![7; width]);
            let len = pack(&words[..width], &mut packed);
            assert_eq!(len, [0, 1, 2, 4, 5, 8, 14, 23, 31, 33][width]);
            for bytes in [&packed[..len], &packed] {
                unpack(bytes, &mut unpacked);
                assert_eq!(unpacked, words[..width]);
            }
        }
    }
}
