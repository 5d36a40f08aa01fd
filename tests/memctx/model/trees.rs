//! Trees of contexts of mixed kinds, some tracked, against a model of what they hold and of the
//! order in which their cleanups must run.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex},
};

use memctx::{Account, Bump, Context, Kind, Pool, Root};

use super::{Choices, WithKind};

const MAX_DEPTH: usize = 6;

/// What one context should have.
#[derive(Default)]
struct Shadow {
    /// Its cleanups' numbers, oldest first. The odd ones panic.
    cleanups: Vec<usize>,
    /// Its children that no handle owns, oldest first, and what each holds itself.
    kept: Vec<(Shadow, usize)>,
}

impl Shadow {
    fn held_below(&self) -> usize {
        self.kept.iter().map(|(child, held)| held + child.held_below()).sum()
    }

    fn teardown_order(self) -> Vec<usize> {
        let children = self.kept.into_iter().rev().flat_map(|(child, _)| child.teardown_order());
        children.chain(self.cleanups.into_iter().rev()).collect()
    }
}

struct World {
    top: Account,
    ran: Arc<Mutex<Vec<usize>>>,
    cleanups: usize,
    detached: Vec<Root<Bump>>,
}

impl World {
    /// Runs a reset or a drop, and checks which cleanups ran and that the first panic came out.
    fn tear_down(&self, shadow: Shadow, action: impl FnOnce()) {
        let panic = panic::catch_unwind(AssertUnwindSafe(action)).err();
        let expected = shadow.teardown_order();
        let first_panic = expected.iter().find(|&&number| number % 2 == 1);
        assert_eq!(panic.as_ref().map(|payload| payload.downcast_ref().unwrap()), first_panic);
        assert_eq!(mem::take(&mut *self.ran.lock().unwrap()), expected);
    }

    fn add_cleanup(&mut self, cx: &Context<impl Kind>, shadow: &mut Shadow, panics: bool) {
        self.cleanups += 2;
        let (number, ran) = (self.cleanups + usize::from(panics), self.ran.clone());
        let register = || {
            cx.on_reset(move || {
                ran.lock().unwrap().push(number);
                if panics {
                    // This skips the panic hook, which in a fuzz target aborts.
                    panic::resume_unwind(Box::new(number));
                }
            })
        };
        match panic::catch_unwind(AssertUnwindSafe(register)) {
            Ok(Ok(())) => shadow.cleanups.push(number),
            _ => assert_eq!(mem::take(&mut *self.ran.lock().unwrap()), [number]),
        }
    }

    /// Works in `cx` until told to leave it.
    fn visit(
        &mut self,
        choices: &mut Choices<'_>,
        cx: &Context<impl Kind>,
        depth: usize,
    ) -> Shadow {
        let mut shadow = Shadow::default();
        let mut values = Vec::new();
        while !choices.is_done() && self.top.used() < 16 << 20 {
            match choices.below(16) {
                0..4 => {
                    let (len, byte) = (choices.size() % 20_000, values.len() as u8);
                    values.extend(cx.try_alloc_slice_fill_with(len, |_| byte).ok());
                }
                4..8 if depth < MAX_DEPTH => {
                    choices.kind(NewChild { world: self, parent: cx, shadow: &mut shadow, depth });
                }
                8 | 9 => self.add_cleanup(cx, &mut shadow, choices.one_in(8)),
                10 => self.detached.extend(cx.detached("detached", Bump::new()).ok()),
                11 => drop(self.detached.pop()),
                12 => self.audit(cx, &shadow),
                _ => break,
            }
        }
        for (index, value) in values.iter().enumerate() {
            assert!(**value == *vec![index as u8; value.len()]);
        }
        self.audit(cx, &shadow);
        shadow
    }

    fn audit(&self, cx: &Context<impl Kind>, shadow: &Shadow) {
        let total = cx.held() + shadow.held_below();
        assert_eq!(cx.report().entries()[0].total, total);
        assert_eq!(self.top.used(), cx.pool().stats().in_use());
        let account = cx.account().unwrap();
        assert!(account.check().is_ok());
        if account.name() == cx.name() {
            let is_below = |root: &&Root<Bump>| {
                std::iter::successors(root.account(), |a| a.parent()).any(|above| above == account)
            };
            let detached: usize =
                self.detached.iter().filter(is_below).map(|root| root.held()).sum();
            assert_eq!(account.used(), total + detached);
        }
        #[cfg(feature = "checks")]
        cx.verify();
    }
}

struct NewChild<'a, P: Kind> {
    world: &'a mut World,
    parent: &'a Context<P>,
    shadow: &'a mut Shadow,
    depth: usize,
}

impl<P: Kind> WithKind for NewChild<'_, P> {
    fn run(self, choices: &mut Choices<'_>, kind: impl Kind) {
        let Self { world, parent, shadow, depth } = self;
        let child = match choices.one_in(3) {
            true => parent.tracked_child("tracked", kind, choices.limit()),
            false => parent.child("untracked", kind),
        };
        let Ok(mut child) = child else { return };
        let mut below = world.visit(choices, &child, depth + 1);
        while choices.one_in(3) {
            world.tear_down(below, || child.reset());
            below = world.visit(choices, &child, depth + 1);
        }
        let held = child.held();
        match choices.below(4) {
            0 => _ = child.keep(),
            1 => mem::forget(child),
            _ => return world.tear_down(below, || drop(child)),
        }
        shadow.kept.push((below, held));
    }
}

struct NewRoot;

impl WithKind for NewRoot {
    fn run(self, choices: &mut Choices<'_>, kind: impl Kind) {
        let (top, pool) = (Account::new("top", choices.limit()), Pool::over_global_allocator());
        let mut root = Root::builder("top", kind).account(&top).pool(&pool).build().unwrap();
        let mut world =
            World { top: top.clone(), ran: Arc::default(), cleanups: 0, detached: Vec::new() };
        let mut shadow = world.visit(choices, &root, 0);
        while !choices.is_done() && top.used() < 16 << 20 {
            world.tear_down(shadow, || root.reset());
            shadow = world.visit(choices, &root, 0);
        }
        world.tear_down(shadow, || drop(root));
        drop(world);
        assert_eq!((top.used(), pool.stats().in_use(), top.report().entries().len()), (0, 0, 1));
    }
}

pub fn run(bytes: &[u8]) {
    Choices::new(bytes).kind(NewRoot);
}
