//! What an engine is fed: rows from the caller, and records from partitions.
//!
//! A record is a framed key and then pieces, each after a [`Header`]. A partition is a stream of
//! records, which may cross pages and runs.

use allocator_api2::alloc::Allocator;

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Sink,
        codec::{Codec, Varint},
    },
};

/// A piece's length plus one, or zero for no piece; and in the lowest bit, whether another follows.
#[derive(Clone, Copy)]
pub(super) struct Header(usize);

impl Header {
    pub(super) const KEY_ONLY: Self = Self(0);
    pub(super) const MORE: u8 = 1;

    #[inline(always)]
    pub(super) fn of_piece(size: usize) -> Self {
        Self((size + 1) << 1)
    }

    #[inline(always)]
    pub(super) fn encoded(self) -> Varint {
        Varint(self.0)
    }
}

/// The piece after a header, if it has one, and whether the record goes on.
type Piece<'a> = (Option<&'a [u8]>, bool);

/// Takes a header and its piece from the front of `bytes`, unless they end first.
#[inline(always)]
fn split_piece(bytes: &[u8]) -> Option<(Piece<'_>, &[u8])> {
    let (header, rest) = Varint::split(bytes)?;
    let Some(size) = (header >> 1).checked_sub(1) else { return Some(((None, false), rest)) };
    let (piece, rest) = rest.split_at_checked(size)?;
    Some(((Some(piece), header & usize::from(Header::MORE) != 0), rest))
}

/// Something to add to the state of one key.
pub(in crate::aggregate) trait Item<'a, C: Codec, G: Aggregate> {
    /// Whether it is common for neighbouring items to have one key.
    const COMES_IN_RUNS: bool;

    fn key(&self) -> C::Raw<'a>;

    /// Adds the item to `state`. After a refusal, the item is what is still to be added.
    fn apply<A: Allocator + Copy>(
        &mut self,
        aggregate: &G,
        state: &mut G::State<A>,
    ) -> Result<(), OutOfMemory>;

    /// Whether such items can skip the table.
    fn can_save(aggregate: &G) -> bool;

    fn save(self, aggregate: &G, out: &mut impl Sink);
}

pub(in crate::aggregate) struct Row<K, I>(pub(in crate::aggregate) K, pub(in crate::aggregate) I);

impl<'a, 'r, C: Codec, G: Aggregate> Item<'a, C, G> for Row<C::Raw<'a>, G::Input<'r>> {
    const COMES_IN_RUNS: bool = true;

    #[inline(always)]
    fn key(&self) -> C::Raw<'a> {
        self.0
    }

    #[inline(always)]
    fn apply<A: Allocator + Copy>(
        &mut self,
        aggregate: &G,
        state: &mut G::State<A>,
    ) -> Result<(), OutOfMemory> {
        aggregate.reserve(state, self.1)?;
        aggregate.update(state, self.1);
        Ok(())
    }

    #[inline(always)]
    fn can_save(aggregate: &G) -> bool {
        aggregate.has_save_input()
    }

    #[inline(always)]
    fn save(self, aggregate: &G, out: &mut impl Sink) {
        aggregate.save_input(self.1, out);
    }
}

pub(in crate::aggregate) struct Record<'a, C: Codec> {
    key: C::Raw<'a>,
    piece: Option<&'a [u8]>,
    /// The later pieces, with their headers.
    rest: &'a [u8],
}

impl<'a, C: Codec> Record<'a, C> {
    #[inline(always)]
    pub(in crate::aggregate) fn new(key: C::Raw<'a>, piece: &'a [u8]) -> Self {
        Self { key, piece: Some(piece), rest: &[] }
    }

    #[inline(always)]
    fn advance(&mut self) {
        ((self.piece, _), self.rest) = split_piece(self.rest).unwrap_or_default();
    }
}

impl<'a, C: Codec, G: Aggregate> Item<'a, C, G> for Record<'a, C> {
    const COMES_IN_RUNS: bool = false;

    #[inline(always)]
    fn key(&self) -> C::Raw<'a> {
        self.key
    }

    #[inline(always)]
    fn apply<A: Allocator + Copy>(
        &mut self,
        aggregate: &G,
        state: &mut G::State<A>,
    ) -> Result<(), OutOfMemory> {
        while let Some(piece) = self.piece {
            aggregate.reserve_merge(state, piece)?;
            aggregate.merge(state, piece);
            if self.rest.is_empty() {
                break;
            }
            self.advance();
        }
        Ok(())
    }

    #[inline(always)]
    fn can_save(_: &G) -> bool {
        true
    }

    #[inline(always)]
    fn save(mut self, _: &G, out: &mut impl Sink) {
        while let Some(piece) = self.piece {
            out.write(piece);
            self.advance();
        }
    }
}

/// The whole records at the front of some bytes.
pub(super) struct Records<'a, C> {
    /// What has not been taken.
    pub(super) bytes: &'a [u8],
    codec: std::marker::PhantomData<C>,
}

impl<'a, C> Records<'a, C> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, codec: std::marker::PhantomData }
    }
}

impl<'a, C: Codec> Iterator for Records<'a, C> {
    type Item = Record<'a, C>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (key, body) = C::split(self.bytes)?;
        let ((piece, mut more), later) = split_piece(body)?;
        let mut after = later;
        while more {
            ((_, more), after) = split_piece(after)?;
        }
        self.bytes = after;
        Some(Record { key, piece, rest: &later[..later.len() - after.len()] })
    }
}
