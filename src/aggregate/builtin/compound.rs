//! No aggregate, or several at once: `()`, tuples and vectors.

use std::{fmt, iter::FusedIterator};

use allocator_api2::{alloc::Allocator, boxed::Box as BoxIn, vec::Vec as VecIn};

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Error, Sink,
        function::{Tagged, untag},
    },
};

/// Computes nothing, which leaves the distinct keys.
impl Aggregate for () {
    type Input<'r> = ();
    type State<A: Allocator + Copy> = ();
    type Output<'s> = ();

    #[inline]
    fn init<A: Allocator + Copy>(&self, _: A) -> Result<(), OutOfMemory> {
        Ok(())
    }

    fn update<A: Allocator + Copy>(&self, (): &mut (), (): ()) {}

    fn save<A: Allocator + Copy>(&self, (): &(), _: &mut impl Sink) {}

    fn merge<A: Allocator + Copy>(&self, (): &mut (), _: &[u8]) {}

    #[inline]
    fn output<A: Allocator + Copy>(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        true
    }

    fn save_input(&self, (): (), _: &mut impl Sink) {}
}

macro_rules! tuples {
    ($(($($i:tt $G:ident),+))*) => {$(
        /// Several aggregates at once, with a tuple of inputs and a tuple of results.
        impl<$($G: Aggregate),+> Aggregate for ($($G,)+) {
            type Input<'r> = ($($G::Input<'r>,)+);
            type State<A: Allocator + Copy> = ($($G::State<A>,)+);
            type Output<'s> = ($($G::Output<'s>,)+);

            #[inline]
            fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory> {
                Ok(($(self.$i.init(alloc)?,)+))
            }

            #[inline]
            fn reserve<A: Allocator + Copy>(
                &self,
                state: &mut Self::State<A>,
                input: Self::Input<'_>,
            ) -> Result<(), OutOfMemory> {
                $(self.$i.reserve(&mut state.$i, input.$i)?;)+
                Ok(())
            }

            #[inline]
            fn update<A: Allocator + Copy>(&self, state: &mut Self::State<A>, input: Self::Input<'_>) {
                $(self.$i.update(&mut state.$i, input.$i);)+
            }

            #[inline]
            fn save<A: Allocator + Copy>(&self, state: &Self::State<A>, out: &mut impl Sink) {
                $(self.$i.save(&state.$i, &mut Tagged::new(out, $i));)+
            }

            #[inline]
            fn reserve_merge<A: Allocator + Copy>(
                &self,
                state: &mut Self::State<A>,
                piece: &[u8],
            ) -> Result<(), OutOfMemory> {
                match untag(piece) {
                    $(($i, piece) => self.$i.reserve_merge(&mut state.$i, piece),)+
                    _ => Ok(()),
                }
            }

            #[inline]
            fn merge<A: Allocator + Copy>(&self, state: &mut Self::State<A>, piece: &[u8]) {
                match untag(piece) {
                    $(($i, piece) => self.$i.merge(&mut state.$i, piece),)+
                    _ => unreachable!("the piece was written by a member"),
                }
            }

            #[inline]
            fn output<'s, A: Allocator + Copy>(
                &'s self,
                state: &'s Self::State<A>,
            ) -> Result<Self::Output<'s>, Error> {
                Ok(($(self.$i.output(&state.$i)?,)+))
            }

            #[inline]
            fn has_save_input(&self) -> bool {
                $(self.$i.has_save_input())&&+
            }

            #[inline]
            fn save_input(&self, input: Self::Input<'_>, out: &mut impl Sink) {
                $(self.$i.save_input(input.$i, &mut Tagged::new(out, $i));)+
            }

            #[inline]
            fn has_save_distinct(&self) -> bool {
                $(self.$i.has_save_distinct())||+
            }

            #[inline]
            fn save_distinct(&self, input: Self::Input<'_>, out: &mut impl Sink) {
                $(self.$i.save_distinct(input.$i, &mut Tagged::new(out, $i));)+
            }
        }
    )*};
}
tuples! {
    (0 G0, 1 G1)
    (0 G0, 1 G1, 2 G2)
    (0 G0, 1 G1, 2 G2, 3 G3)
    (0 G0, 1 G1, 2 G2, 3 G3, 4 G4)
    (0 G0, 1 G1, 2 G2, 3 G3, 4 G4, 5 G5)
    (0 G0, 1 G1, 2 G2, 3 G3, 4 G4, 5 G5, 6 G6)
    (0 G0, 1 G1, 2 G2, 3 G3, 4 G4, 5 G5, 6 G6, 7 G7)
}

/// As many aggregates of one type as are known only at run time, with a slice of inputs.
///
/// # Panics
///
/// Pushing a row panics unless it has one input for each aggregate.
impl<G: Aggregate> Aggregate for Vec<G> {
    type Input<'r> = &'r [G::Input<'r>];
    type State<A: Allocator + Copy> = BoxIn<[G::State<A>], A>;
    type Output<'s> = Outputs<'s, G>;

    #[inline]
    fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory> {
        let mut states = VecIn::new_in(alloc);
        states.try_reserve_exact(self.len())?;
        for member in self {
            states.push(member.init(alloc)?);
        }
        Ok(states.into_boxed_slice())
    }

    #[inline]
    fn reserve<A: Allocator + Copy>(
        &self,
        states: &mut Self::State<A>,
        inputs: Self::Input<'_>,
    ) -> Result<(), OutOfMemory> {
        paired(self, inputs)
            .try_for_each(|(i, member, input)| member.reserve(&mut states[i], input))
    }

    #[inline]
    fn update<A: Allocator + Copy>(&self, states: &mut Self::State<A>, inputs: Self::Input<'_>) {
        paired(self, inputs).for_each(|(i, member, input)| member.update(&mut states[i], input));
    }

    #[inline]
    fn save<A: Allocator + Copy>(&self, states: &Self::State<A>, out: &mut impl Sink) {
        for (i, member) in self.iter().enumerate() {
            member.save(&states[i], &mut Tagged::new(out, i));
        }
    }

    #[inline]
    fn reserve_merge<A: Allocator + Copy>(
        &self,
        states: &mut Self::State<A>,
        piece: &[u8],
    ) -> Result<(), OutOfMemory> {
        let (i, piece) = untag(piece);
        self[i].reserve_merge(&mut states[i], piece)
    }

    #[inline]
    fn merge<A: Allocator + Copy>(&self, states: &mut Self::State<A>, piece: &[u8]) {
        let (i, piece) = untag(piece);
        self[i].merge(&mut states[i], piece);
    }

    #[inline]
    fn output<'s, A: Allocator + Copy>(
        &'s self,
        states: &'s Self::State<A>,
    ) -> Result<Outputs<'s, G>, Error> {
        // Every error comes out here, where the operator sees it, and none from the iterator.
        for (member, state) in self.iter().zip(states.iter()) {
            member.output(state)?;
        }
        Ok(Outputs { members: self.iter().enumerate(), states })
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        self.iter().all(G::has_save_input)
    }

    #[inline]
    fn save_input(&self, inputs: Self::Input<'_>, out: &mut impl Sink) {
        for (i, member, input) in paired(self, inputs) {
            member.save_input(input, &mut Tagged::new(out, i));
        }
    }

    #[inline]
    fn has_save_distinct(&self) -> bool {
        self.iter().any(G::has_save_distinct)
    }

    #[inline]
    fn save_distinct(&self, inputs: Self::Input<'_>, out: &mut impl Sink) {
        for (i, member, input) in paired(self, inputs) {
            member.save_distinct(input, &mut Tagged::new(out, i));
        }
    }
}

/// Each member with its index and its input.
#[inline(always)]
fn paired<'a, G, I: Copy>(
    members: &'a [G],
    inputs: &'a [I],
) -> impl Iterator<Item = (usize, &'a G, I)> {
    assert_eq!(inputs.len(), members.len(), "a row needs one input for each aggregate");
    members.iter().zip(inputs).enumerate().map(|(i, (member, input))| (i, member, *input))
}

/// The states of a `Vec` of aggregates, without the type of their allocator.
trait MemberStates<G: Aggregate> {
    fn output<'s>(&'s self, index: usize, member: &'s G) -> Result<G::Output<'s>, Error>;
}

impl<G: Aggregate, A: Allocator + Copy> MemberStates<G> for BoxIn<[G::State<A>], A> {
    fn output<'s>(&'s self, index: usize, member: &'s G) -> Result<G::Output<'s>, Error> {
        member.output(&self[index])
    }
}

/// The result of a `Vec` of aggregates: an iterator over the result of each.
pub struct Outputs<'s, G: Aggregate> {
    members: std::iter::Enumerate<std::slice::Iter<'s, G>>,
    states: &'s dyn MemberStates<G>,
}

impl<'s, G: Aggregate> Iterator for Outputs<'s, G> {
    type Item = G::Output<'s>;

    fn next(&mut self) -> Option<Self::Item> {
        let (index, member) = self.members.next()?;
        Some(self.states.output(index, member).expect("this state gave a result before"))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.members.size_hint()
    }
}

impl<G: Aggregate> ExactSizeIterator for Outputs<'_, G> {}

impl<G: Aggregate> FusedIterator for Outputs<'_, G> {}

impl<G: Aggregate> Clone for Outputs<'_, G> {
    fn clone(&self) -> Self {
        Self { members: self.members.clone(), states: self.states }
    }
}

impl<G: Aggregate> fmt::Debug for Outputs<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outputs").field("len", &self.len()).finish_non_exhaustive()
    }
}
