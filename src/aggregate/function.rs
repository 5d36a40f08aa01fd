//! [`Aggregate`], the trait of aggregate functions, and [`Sink`], to which their states are saved.

use allocator_api2::alloc::Allocator;

use super::{
    Error, Fixed,
    codec::{Encode, Inline, Varint},
};
use crate::OutOfMemory;

/// An aggregate function: what is kept for each group, and how rows change it.
///
/// A state allocates from the allocator that [`init`](Self::init) is given, so its memory is
/// charged without the aggregate having to report a size. Memory from anywhere else, such as a std
/// `String` in a state, is **not** charged.
///
/// Each change comes in two steps. `reserve` may be refused and must not change what the state
/// means: the operator then makes room and tries the row again, perhaps on a new state. `update`
/// follows a successful `reserve` and cannot fail, so no row is ever half applied.
///
/// To make room, the operator has states [`save`](Self::save) themselves as *pieces*, short byte
/// strings. Later it [`merge`](Self::merge)s all the pieces of a group, unaltered and in the order
/// of the rows that they came from, into a new state. That state may be saved again between any two
/// pieces, and a state may be saved before its first row.
///
/// ```
/// use memctx::aggregate::{Aggregate, Aggregator, Error, Fixed, Sink};
/// use memctx::allocator_api2::{alloc::Allocator, vec::Vec};
/// use memctx::OutOfMemory;
///
/// /// The three greatest values of each group.
/// struct TopThree;
///
/// impl Aggregate for TopThree {
///     type Input<'r> = u32;
///     type State<A: Allocator + Copy> = Vec<u32, A>;
///     type Output<'s> = &'s [u32];
///
///     fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Vec<u32, A>, OutOfMemory> {
///         let mut top = Vec::new_in(alloc);
///         top.try_reserve_exact(4)?; // All it will need, so `reserve` has nothing to do.
///         Ok(top)
///     }
///
///     fn update<A: Allocator + Copy>(&self, top: &mut Vec<u32, A>, value: u32) {
///         top.insert(top.partition_point(|&kept| kept >= value), value);
///         top.truncate(3);
///     }
///
///     fn save<A: Allocator + Copy>(&self, top: &Vec<u32, A>, out: &mut impl Sink) {
///         top.iter().for_each(|&value| out.write_fixed(value));
///     }
///
///     fn merge<A: Allocator + Copy>(&self, top: &mut Vec<u32, A>, piece: &[u8]) {
///         self.update(top, u32::decode(piece));
///     }
///
///     fn output<'s, A: Allocator + Copy>(&self, top: &'s Vec<u32, A>) -> Result<&'s [u32], Error> {
///         Ok(top)
///     }
/// }
///
/// let mut scores = Aggregator::<str, _>::new(TopThree, 1 << 20)?;
/// scores.push_batch([5, 9, 1, 7].map(|score| ("ann", score)))?;
/// assert_eq!(scores.finish().next_group()?, Some(("ann", &[9, 7, 5][..])));
/// # Ok::<(), Error>(())
/// ```
pub trait Aggregate: Send + 'static {
    /// The input that each row supplies.
    type Input<'r>: Copy;
    /// What is kept for each group.
    type State<A: Allocator + Copy>;
    /// A group's result, which may borrow from its state.
    type Output<'s>;

    /// Makes the state of a group that has no rows yet.
    ///
    /// # Errors
    ///
    /// If `alloc` refuses.
    fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory>;

    /// Allocates all that [`update`](Self::update) will need for `input`. By default, nothing.
    ///
    /// # Errors
    ///
    /// If the state's allocator refuses.
    #[inline]
    fn reserve<A: Allocator + Copy>(
        &self,
        state: &mut Self::State<A>,
        input: Self::Input<'_>,
    ) -> Result<(), OutOfMemory> {
        let _ = (state, input);
        Ok(())
    }

    /// Adds a row, without allocating.
    fn update<A: Allocator + Copy>(&self, state: &mut Self::State<A>, input: Self::Input<'_>);

    /// Writes the state as any number of pieces, without allocating.
    ///
    /// A piece must be read back whole, so keep each to a few KiB where the state allows it.
    fn save<A: Allocator + Copy>(&self, state: &Self::State<A>, out: &mut impl Sink);

    /// Allocates all that [`merge`](Self::merge) will need for `piece`. By default, nothing.
    ///
    /// # Errors
    ///
    /// If the state's allocator refuses.
    #[inline]
    fn reserve_merge<A: Allocator + Copy>(
        &self,
        state: &mut Self::State<A>,
        piece: &[u8],
    ) -> Result<(), OutOfMemory> {
        let _ = (state, piece);
        Ok(())
    }

    /// Adds a piece, without allocating.
    fn merge<A: Allocator + Copy>(&self, state: &mut Self::State<A>, piece: &[u8]);

    /// Gives the result of a group, which has had at least one row.
    ///
    /// # Errors
    ///
    /// If there is no result to give: [`Error::Overflow`], or an [`Error::Custom`].
    fn output<'s, A: Allocator + Copy>(
        &'s self,
        state: &'s Self::State<A>,
    ) -> Result<Self::Output<'s>, Error>;

    /// Whether [`save_input`](Self::save_input) is implemented. By default, `false`.
    #[inline]
    fn has_save_input(&self) -> bool {
        false
    }

    /// Writes one row as pieces whose merging has the effect of [`update`](Self::update).
    ///
    /// This is an optimisation: it lets rows skip the table while few of them share a key.
    ///
    /// # Panics
    ///
    /// By default. It is called only if [`has_save_input`](Self::has_save_input) is `true`.
    fn save_input(&self, input: Self::Input<'_>, out: &mut impl Sink) {
        let _ = (input, out);
        unreachable!("`has_save_input` is true, so `save_input` must be implemented");
    }

    /// Whether [`save_distinct`](Self::save_distinct) may write anything. By default, `false`.
    #[inline]
    fn has_save_distinct(&self) -> bool {
        false
    }

    /// Writes the pieces of a row that count only once in a group. By default, none.
    ///
    /// The operator removes the repeats within its limit, however many pieces one group has. After
    /// the last row it merges each remaining piece, in no particular order.
    #[inline]
    fn save_distinct(&self, input: Self::Input<'_>, out: &mut impl Sink) {
        let _ = (input, out);
    }
}

/// Receives the pieces that an [`Aggregate`] saves.
///
/// If a write fails, the operator reports it. The trait is sealed.
pub trait Sink: Put {
    /// Writes one piece.
    #[inline(always)]
    fn write(&mut self, piece: &[u8]) {
        self.put(piece);
    }

    /// Writes one piece that [`Fixed::decode`] reads back.
    #[inline(always)]
    fn write_fixed(&mut self, piece: impl Fixed) {
        self.put(Inline(piece));
    }
}

impl<S: Put> Sink for S {}

/// The private half of [`Sink`].
pub trait Put {
    #[doc(hidden)]
    fn put(&mut self, piece: impl Encode);
}

/// A sink that starts each piece with a tag, a number by which a compound aggregate finds the
/// member that wrote it.
pub(super) struct Tagged<'s, S> {
    sink: &'s mut S,
    tag: usize,
    /// Whether any piece has been written.
    pub(super) written: bool,
}

impl<'s, S> Tagged<'s, S> {
    #[inline(always)]
    pub(super) fn new(sink: &'s mut S, tag: usize) -> Self {
        Self { sink, tag, written: false }
    }
}

impl<S: Put> Put for Tagged<'_, S> {
    #[inline(always)]
    fn put(&mut self, piece: impl Encode) {
        self.written = true;
        self.sink.put((Varint(self.tag), piece));
    }
}

/// Splits a piece that went through [`Tagged`] into its tag and the member's piece.
#[inline(always)]
pub(super) fn untag(piece: &[u8]) -> (usize, &[u8]) {
    Varint::split(piece).expect("the piece was written with a tag")
}
