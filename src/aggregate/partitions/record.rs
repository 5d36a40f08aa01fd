//! The format of rows and states in partitions.
//!
//! A *record* is a framed key and then pieces, each preceded by a [`PieceHeader`]. A key with no
//! piece has one header, of zero. A key may have any number of records, which are merged in order.

use crate::aggregate::codec::{Codec, Encode, Varint};

/// The varint before a piece. Its lowest bit says whether another piece follows. The other bits are
/// the piece's length plus one, or zero for no piece.
#[derive(Clone, Copy)]
pub struct PieceHeader(usize);

impl PieceHeader {
    pub(super) const KEY_ONLY: Self = Self(0);
    pub(super) const MORE: u8 = 1;

    #[inline(always)]
    pub fn of_piece(size: usize) -> Self {
        Self((size + 1) << 1)
    }

    #[inline(always)]
    pub fn encoded(self) -> Varint {
        Varint(self.0)
    }
}

/// The record of a framed key and one piece.
#[inline(always)]
pub fn record(key: impl Encode, piece: impl Encode) -> impl Encode {
    (key, (PieceHeader::of_piece(piece.size()).encoded(), piece))
}

/// The fast path for parsing the record at the front of `bytes`. It applies if the key is a string,
/// there is one piece, and both lengths fit in one byte.
///
/// Returns the length of the key (which starts at the second byte), the bytes from the piece on,
/// and the bytes after the record.
#[inline(always)]
pub fn split_short(bytes: &[u8]) -> Option<(usize, &[u8], &[u8])> {
    let &[key_len @ ..0x80, ref rest @ ..] = bytes else { return None };
    let (&header, piece) = rest.get(key_len.into()..)?.split_first()?;
    if header & (0x80 | PieceHeader::MORE) != 0 {
        return None;
    }
    Some((key_len.into(), piece, piece.get(usize::from(header >> 1).checked_sub(1)?..)?))
}

/// The record of a framed key with no piece, which makes sure that the key has a group.
pub fn key_only(key: impl Encode) -> impl Encode {
    (key, PieceHeader::KEY_ONLY.encoded())
}

/// The piece after a header, if there is one, and whether another piece follows.
type Piece<'a> = (Option<&'a [u8]>, bool);

/// Splits a header and its piece off the front of `bytes`. Returns `None` if they are cut short.
#[inline(always)]
fn split_piece(bytes: &[u8]) -> Option<(Piece<'_>, &[u8])> {
    let (header, rest) = Varint::split(bytes)?;
    let Some(size) = (header >> 1).checked_sub(1) else { return Some(((None, false), rest)) };
    let (piece, rest) = rest.split_at_checked(size)?;
    Some(((Some(piece), header & usize::from(PieceHeader::MORE) != 0), rest))
}

/// A record whose bounds have been found, with a cursor over its pieces.
pub struct ParsedRecord<'a, C: Codec> {
    pub key: C::Raw<'a>,
    /// The first piece that is still to be merged.
    pub piece: Option<&'a [u8]>,
    /// The later pieces, with their headers.
    later: &'a [u8],
    /// The bytes that follow the record.
    pub after: &'a [u8],
}

impl<C: Codec> Clone for ParsedRecord<'_, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C: Codec> Copy for ParsedRecord<'_, C> {}

impl<'a, C: Codec> ParsedRecord<'a, C> {
    /// Parses the record at the front of `bytes`. Returns `None` if it is cut short.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (key, body) = C::split(bytes)?;
        let ((piece, mut more), later) = split_piece(body)?;
        let mut after = later;
        while more {
            ((_, more), after) = split_piece(after)?;
        }
        Some(Self { key, piece, later: &later[..later.len() - after.len()], after })
    }

    /// Goes on to the next piece.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.later.is_empty() {
            self.piece = None;
        } else {
            ((self.piece, _), self.later) = split_piece(self.later).unwrap_or_default();
        }
    }
}

/// A cursor over records that are still to be merged. The last record may be cut short.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    bytes: &'a [u8],
    /// How many pieces of the first record have been merged. A table that is refused memory may
    /// stop in the middle of a record.
    merged: usize,
    exhausted: bool,
}

impl<'a> Records<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::resume(bytes, 0)
    }

    pub(super) fn resume(bytes: &'a [u8], merged: usize) -> Self {
        Self { bytes, merged, exhausted: false }
    }

    /// The bytes that are left, and how many pieces of their first record are merged.
    #[inline(always)]
    pub fn rest(&self) -> (&'a [u8], usize) {
        (self.bytes, self.merged)
    }

    /// Whether [`first`](Self::first) has found no whole record.
    pub fn is_exhausted(&self) -> bool {
        self.exhausted
    }

    /// Parses the first record, and skips its merged pieces. Returns `None` if there is no whole
    /// record.
    #[inline(always)]
    pub fn first<C: Codec>(&mut self) -> Option<ParsedRecord<'a, C>> {
        let Some(mut record) = ParsedRecord::parse(self.bytes) else {
            self.exhausted = true;
            return None;
        };
        if self.merged > 0 {
            std::hint::cold_path();
            (0..self.merged).for_each(|_| record.advance());
        }
        Some(record)
    }

    /// Marks a piece of the first record as merged.
    #[inline(always)]
    pub fn note_piece_merged(&mut self) {
        self.merged += 1;
    }

    /// Advances past `record`, which [`first`](Self::first) returned.
    #[inline(always)]
    pub fn skip_record<C: Codec>(&mut self, record: &ParsedRecord<'a, C>) {
        (self.bytes, self.merged) = (record.after, 0);
    }
}
