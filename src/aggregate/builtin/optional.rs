//! Skipping missing inputs.

use allocator_api2::alloc::Allocator;

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Error, Sink,
        function::{Tagged, untag},
    },
};

/// Runs an aggregate over the inputs that are `Some`, as SQL skips `NULL`.
///
/// The result is `None` for a group whose inputs were all `None`.
///
/// ```
/// use memctx::aggregate::{Aggregator, Optional, Sum};
///
/// let mut sums = Aggregator::<u8, _>::new(Optional::new(Sum::<i64>::new()), 1 << 20)?;
/// sums.push(1, None)?;
/// assert_eq!(sums.finish().next_group()?, Some((1, None)));
/// # Ok::<(), memctx::aggregate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Optional<G>(G);

impl<G> Optional<G> {
    /// Wraps `aggregate`.
    #[must_use]
    pub const fn new(aggregate: G) -> Self {
        Self(aggregate)
    }
}

/// The tag of a piece of the inner aggregate.
const INNER: usize = 0;
/// The tag of a piece that says only that there was an input.
const SEEN: usize = 1;

/// Calls `save`, and writes a [`SEEN`] piece if it wrote nothing, so that the group is still known
/// to have had an input.
#[inline(always)]
fn save_seen<S: Sink>(out: &mut S, save: impl FnOnce(&mut Tagged<'_, S>)) {
    let mut inner = Tagged::new(out, INNER);
    save(&mut inner);
    if !inner.written {
        Tagged::new(out, SEEN).write(&[]);
    }
}

impl<G: Aggregate> Aggregate for Optional<G> {
    type Input<'r> = Option<G::Input<'r>>;
    type State<A: Allocator + Copy> = (G::State<A>, bool);
    type Output<'s> = Option<G::Output<'s>>;

    #[inline]
    fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory> {
        Ok((self.0.init(alloc)?, false))
    }

    #[inline]
    fn reserve<A: Allocator + Copy>(
        &self,
        (state, _): &mut Self::State<A>,
        input: Self::Input<'_>,
    ) -> Result<(), OutOfMemory> {
        input.map_or(Ok(()), |input| self.0.reserve(state, input))
    }

    #[inline]
    fn update<A: Allocator + Copy>(
        &self,
        (state, seen): &mut Self::State<A>,
        input: Self::Input<'_>,
    ) {
        if let Some(input) = input {
            self.0.update(state, input);
            *seen = true;
        }
    }

    #[inline]
    fn save<A: Allocator + Copy>(&self, (state, seen): &Self::State<A>, out: &mut impl Sink) {
        if *seen {
            save_seen(out, |out| self.0.save(state, out));
        }
    }

    #[inline]
    fn reserve_merge<A: Allocator + Copy>(
        &self,
        (state, _): &mut Self::State<A>,
        piece: &[u8],
    ) -> Result<(), OutOfMemory> {
        match untag(piece) {
            (INNER, piece) => self.0.reserve_merge(state, piece),
            _ => Ok(()),
        }
    }

    #[inline]
    fn merge<A: Allocator + Copy>(&self, (state, seen): &mut Self::State<A>, piece: &[u8]) {
        if let (INNER, piece) = untag(piece) {
            self.0.merge(state, piece);
        }
        *seen = true;
    }

    #[inline]
    fn output<'s, A: Allocator + Copy>(
        &'s self,
        (state, seen): &'s Self::State<A>,
    ) -> Result<Self::Output<'s>, Error> {
        seen.then(|| self.0.output(state)).transpose()
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        self.0.has_save_input()
    }

    #[inline]
    fn save_input(&self, input: Self::Input<'_>, out: &mut impl Sink) {
        if let Some(input) = input {
            save_seen(out, |out| self.0.save_input(input, out));
        }
    }

    #[inline]
    fn has_save_distinct(&self) -> bool {
        self.0.has_save_distinct()
    }

    #[inline]
    fn save_distinct(&self, input: Self::Input<'_>, out: &mut impl Sink) {
        if let Some(input) = input {
            self.0.save_distinct(input, &mut Tagged::new(out, INNER));
        }
    }
}
