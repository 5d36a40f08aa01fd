//! A *frame* is a page as it is on disk:
//!
//! ```text
//! | stored length: u16 | data length: u16 | stored bytes | CRC-32 |
//! ```
//!
//! The two lengths differ only if the data is compressed.

use crate::aggregate::{
    Error, Fixed,
    codec::{Encode, Inline},
    pages::{CHECKSUM, HEADER, Page},
};

/// A frame's header: the length of the stored bytes, and that of the data.
type Lengths = (u16, u16);
const _: () = assert!(Lengths::SIZE == HEADER);

/// Where some bytes belong: the salt of their set of runs, and their offset in the file.
///
/// Checksums cover the position too, so that misplaced or stale data is detected.
pub(super) type Position = (u64, u64);

fn checksum((salt, offset): Position, bytes: &[u8]) -> [u8; CHECKSUM] {
    let mut crc = crc32fast::Hasher::new();
    crc.update([salt.to_le_bytes(), offset.to_le_bytes()].as_flattened());
    crc.update(bytes);
    crc.finalize().to_le_bytes()
}

/// Overwrites the end of `bytes` with the checksum of the rest.
pub(super) fn sign(position: Position, bytes: &mut [u8]) {
    let (rest, sum) = bytes.split_at_mut(bytes.len() - CHECKSUM);
    sum.copy_from_slice(&checksum(position, rest));
}

/// Checks the checksum that [`sign`] wrote, and returns the bytes before it.
pub(super) fn verify(position: Position, bytes: &[u8]) -> Result<&[u8], Error> {
    let (rest, sum) = bytes.split_at(bytes.len() - CHECKSUM);
    if sum == checksum(position, rest) { Ok(rest) } else { Err(Error::Corrupt) }
}

/// Turns a page into a frame, in place. The page's spare capacity holds the checksum, so nothing is
/// allocated.
pub(super) fn seal(position: Position, page: &mut Page, compress: bool) {
    let len = page.len() - HEADER;
    let stored = if compress { lz4::compress(&mut page[HEADER..]) } else { len };
    Inline::<Lengths>((stored as u16, len as u16)).copy_to(&mut page[..HEADER]);
    page.resize(HEADER + stored + CHECKSUM, 0);
    sign(position, page);
}

/// Returns the frame at the front of `bytes` and the length of its data, or `None` if the frame is
/// cut short.
pub(super) fn first(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let (stored, len) = Lengths::decode(bytes.get(..HEADER)?);
    Some((bytes.get(..HEADER + usize::from(stored) + CHECKSUM)?, len.into()))
}

/// Verifies a frame and puts its data in `target`, which has the length that [`first`] gave.
pub(super) fn open(position: Position, frame: &[u8], target: &mut [u8]) -> Result<(), Error> {
    let stored = &verify(position, frame)?[HEADER..];
    if stored.len() != target.len() {
        return lz4::decompress(stored, target);
    }
    target.copy_from_slice(stored);
    Ok(())
}

#[cfg(feature = "lz4")]
mod lz4 {
    use lz4_flex::block;

    use crate::aggregate::{Error, policy::MAX_PAGE};

    /// Compresses `data` in place if that makes it shorter, and returns its new length.
    #[inline(never)]
    pub(super) fn compress(data: &mut [u8]) -> usize {
        let mut packed = [0; block::get_maximum_output_size(MAX_PAGE)];
        match block::compress_into(data, &mut packed) {
            Ok(len) if len < data.len() => {
                data[..len].copy_from_slice(&packed[..len]);
                len
            }
            _ => data.len(),
        }
    }

    pub(super) fn decompress(stored: &[u8], target: &mut [u8]) -> Result<(), Error> {
        match block::decompress_into(stored, target) {
            Ok(len) if len == target.len() => Ok(()),
            _ => Err(Error::Corrupt),
        }
    }
}

/// Without the feature nothing is compressed.
#[cfg(not(feature = "lz4"))]
mod lz4 {
    use crate::aggregate::Error;

    pub(super) fn compress(data: &mut [u8]) -> usize {
        data.len()
    }

    pub(super) fn decompress(_: &[u8], _: &mut [u8]) -> Result<(), Error> {
        Err(Error::Corrupt)
    }
}
