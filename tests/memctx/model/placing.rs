//! The `alloc` methods and nested branches of a `Bump`, against copies on the heap.

use std::fmt::Debug;

use memctx::{
    Account, Branch, Bump, Family, Kind, OutOfMemory, Reason, Root, VecExt,
    allocator_api2::{alloc::Allocator, vec::Vec as CxVec},
};

use super::{Choices, WithKind};

pub fn run(bytes: &[u8]) {
    let mut choices = Choices::new(bytes);
    if choices.one_in(3) { choices.kind(Flat) } else { nested(&mut choices) }
}

/// Something that was placed, and how it should print.
type Placed<'a> = (&'a dyn Show, String);

/// Lets values of all types stand in one list.
trait Show {
    fn show(&self) -> String;
}

impl<T: Debug> Show for T {
    fn show(&self) -> String {
        format!("{self:?}")
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Wide(#[allow(dead_code)] u8);

/// Places something through a context or a branch, which have these methods but no trait for them.
macro_rules! place {
    ($cx:expr, $choices:expr) => {
        (|| -> Result<Placed<'_>, OutOfMemory> {
            let (cx, seed) = ($cx, $choices.below(256));
            let len = if $choices.one_in(12) { $choices.size() / 16 } else { $choices.below(12) };
            let text = || "aé€".chars().cycle().skip(seed).take(len).collect::<String>();
            let words = || (seed..seed + len).map(|number| number as u16);
            let odd = || words().filter(|word| word % 2 == 1);
            macro_rules! pair {
                ($ours:expr, $model:expr) => {
                    Ok((&*cx.try_alloc(&*$ours?)?, $model.show()))
                };
            }
            match $choices.below(9) {
                0 => pair!(cx.try_alloc(seed as u32), seed),
                1 => pair!(cx.try_alloc_str(&text()), text()),
                2 => {
                    let (text, width) = (text(), seed * 2);
                    let ours = cx.try_alloc_fmt(format_args!("{seed:>width$}{text}."));
                    pair!(ours, format!("{seed:>width$}{text}."))
                }
                3 => pair!(cx.try_alloc_slice_fill_iter(words()), Vec::from_iter(words())),
                4 => pair!(cx.try_alloc_slice_collect(odd()), Vec::from_iter(odd())),
                5 => pair!(cx.try_alloc_slice_fill_copy(len, seed), vec![seed; len]),
                6 => pair!(cx.try_alloc_slice_fill_clone(len, &Wide(7)), vec![Wide(7); len]),
                7 => pair!(cx.try_alloc_slice_fill_default::<u8>(len), vec![0; len]),
                _ => pair!(cx.try_alloc_slice_clone(text().as_bytes()), text().as_bytes()),
            }
        })()
    };
}

fn assert_intact(placed: &[Placed<'_>]) {
    placed.iter().for_each(|(ours, model)| assert_eq!((**ours).show(), *model));
}

/// Only the limit refuses anything here.
fn granted<T>(outcome: Result<T, OutOfMemory>) -> Option<T> {
    outcome.inspect_err(|error| assert_eq!(error.reason(), Reason::Limit)).ok()
}

/// The `alloc` methods on any kind.
struct Flat;

impl WithKind for Flat {
    fn run(self, choices: &mut Choices<'_>, kind: impl Kind) {
        let account = Account::new("model", choices.limit());
        let cx = Root::builder("model", kind).account(&account).build().unwrap();
        let mut placed = Vec::new();
        while !choices.is_done() && cx.held() < 4 << 20 {
            placed.extend(granted(place!(&*cx, choices)));
        }
        assert_intact(&placed);
        assert!(account.peak() <= account.limit().hard_bytes().unwrap_or(usize::MAX));
    }
}

/// What a branch has made: values, and buffers that can still grow, in which each byte is its
/// index.
#[derive(Default)]
struct Made<'a> {
    placed: Vec<Placed<'a>>,
    buffers: Vec<CxVec<u8, Branch<'a, 'a>>>,
}

impl Family for Made<'static> {
    type Of<'a, A: Allocator + Copy + 'a> = Made<'a>;
}

impl<'a> Made<'a> {
    fn add(&mut self, other: Made<'a>) {
        self.placed.extend(other.placed);
        self.buffers.extend(other.buffers);
    }

    fn step(&mut self, cx: Branch<'a, '_>, choices: &mut Choices<'_>, depth: usize) {
        let pick = choices.below(self.buffers.len().max(1));
        match (choices.below(12), self.buffers.get_mut(pick)) {
            (0, _) => self.buffers.push(CxVec::new_in(cx)),
            (1 | 2, Some(buffer)) => {
                let more = buffer.len()..buffer.len() + choices.size() / 8;
                granted(buffer.try_extend_from_slice(&Vec::from_iter(more.map(|at| at as u8))));
            }
            (3, Some(buffer)) => {
                buffer.truncate(choices.below(100));
                buffer.shrink_to_fit();
            }
            (4, Some(_)) => drop(self.buffers.swap_remove(pick)),
            (5..8, _) if depth < 8 => self.branch(cx, choices, depth + 1),
            _ => self.placed.extend(granted(place!(cx, choices))),
        }
    }

    /// Some of the steps in the new branch go through the handles of the one around it.
    fn branch(&mut self, outer: Branch<'a, '_>, choices: &mut Choices<'_>, depth: usize) {
        let (context, uses_outer) = (outer.context(), choices.one_in(4));
        let kept = outer.try_branch::<Made<'static>, _>(|inner| {
            let mut made = Made::default();
            for _ in 0..choices.below(6) {
                match choices.below(4) {
                    0 if uses_outer => self.step(outer, choices, depth),
                    1 if uses_outer => self.placed.extend(granted(place!(context, choices))),
                    _ => made.step(inner, choices, depth),
                }
            }
            made.assert_intact();
            if choices.one_in(2) { Ok(made) } else { Err(()) }
        });
        kept.into_iter().for_each(|made| self.add(made));
    }

    fn assert_intact(&self) {
        assert_intact(&self.placed);
        for buffer in &self.buffers {
            assert!(buffer.iter().enumerate().all(|(at, &byte)| byte == at as u8));
        }
    }
}

fn nested(choices: &mut Choices<'_>) {
    let account = Account::new("model", choices.limit());
    let mut cx = Root::builder("model", Bump::new()).account(&account).build().unwrap();
    while !choices.is_done() {
        let outcome = cx.try_branch::<Made<'static>, ()>(|branch| {
            let mut made = Made::default();
            (0..choices.below(100)).for_each(|_| made.step(branch, choices, 0));
            Ok(made)
        });
        outcome.unwrap().assert_intact();
        assert_eq!(account.used(), cx.held());
        #[cfg(feature = "checks")]
        cx.verify();
        if choices.one_in(2) || cx.held() > 4 << 20 {
            cx.reset();
        }
    }
    assert!(account.peak() <= account.limit().hard_bytes().unwrap_or(usize::MAX));
    drop(cx);
    assert_eq!(account.used(), 0);
}
