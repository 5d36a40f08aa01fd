//! Allocator calls on one context of any kind, against a list of what should be live.

use std::{alloc::Layout, collections::BTreeMap, ptr::NonNull, slice};

use memctx::{
    Account, Context, Kind, Pool, Reason, Root,
    allocator_api2::alloc::{AllocError, Allocator},
};

use super::{Choices, WithKind};

pub fn run(bytes: &[u8]) {
    Choices::new(bytes).kind(Session::default());
}

#[derive(Clone, Copy)]
struct Chunk {
    start: NonNull<u8>,
    layout: Layout,
    fill: u8,
}

impl Chunk {
    fn assert_filled(&self, range: std::ops::Range<usize>, byte: u8) {
        // SAFETY: the model says that the chunk is live, and these bytes have been written.
        let bytes =
            unsafe { slice::from_raw_parts(self.start.add(range.start).as_ptr(), range.len()) };
        assert!(*bytes == *vec![byte; bytes.len()], "{:?} has lost its contents", self.layout);
    }
}

#[derive(Default)]
struct Session {
    live: Vec<Chunk>,
    /// The start and end of each live chunk that is not empty.
    extents: BTreeMap<usize, usize>,
    fills: u8,
}

type Outcome = Result<NonNull<[u8]>, AllocError>;

impl Session {
    fn add(&mut self, chunk: NonNull<[u8]>, layout: Layout) {
        let (start, len) = (chunk.cast::<u8>(), chunk.len());
        let addr = start.addr().get();
        assert!(len >= layout.size() && addr.is_multiple_of(layout.align()));
        if len > 0 {
            let before = self.extents.range(..addr + len).next_back();
            assert!(before.is_none_or(|(_, &end)| end <= addr), "live chunks overlap");
            self.extents.insert(addr, addr + len);
        }
        self.fills = self.fills % 255 + 1;
        // SAFETY: the chunk is ours, and that long.
        unsafe { start.write_bytes(self.fills, len) };
        self.live.push(Chunk { start, layout, fill: self.fills });
    }

    fn remove(&mut self, choices: &mut Choices<'_>) -> Option<Chunk> {
        let last = self.live.len().checked_sub(1)?;
        let index = if choices.one_in(3) { last } else { choices.below(last + 1) };
        let chunk = self.live.swap_remove(index);
        chunk.assert_filled(0..chunk.layout.size(), chunk.fill);
        if chunk.layout.size() > 0 {
            self.extents.remove(&chunk.start.addr().get());
        }
        Some(chunk)
    }

    /// Returns whether the request was granted.
    fn allocate(&mut self, choices: &mut Choices<'_>, allocator: &dyn Allocator) -> bool {
        let (layout, zeroed) = (choices.layout(), choices.one_in(4));
        let repeats =
            if layout.size() < 20_000 && choices.one_in(8) { choices.below(60) } else { 0 };
        (0..=repeats).all(|_| {
            let outcome =
                if zeroed { allocator.allocate_zeroed(layout) } else { allocator.allocate(layout) };
            assert!(outcome.is_ok() || layout.size() > 0);
            outcome.is_ok_and(|chunk| {
                if zeroed {
                    Chunk { start: chunk.cast(), layout, fill: 0 }
                        .assert_filled(0..layout.size(), 0);
                }
                self.add(chunk, layout);
                true
            })
        })
    }

    /// Returns whether the request was granted, and whether it was a shrink.
    fn resize(&mut self, choices: &mut Choices<'_>, allocator: &dyn Allocator) -> (bool, bool) {
        let Some(old) = self.remove(choices) else { return (true, false) };
        let (new, zeroed) = (choices.layout(), choices.one_in(2));
        let align = if choices.one_in(4) { new.align() } else { old.layout.align() };
        let size = if choices.one_in(2) {
            new.size()
        } else {
            (old.layout.size() + choices.below(64)).saturating_sub(24)
        };
        let new = Layout::from_size_align(size, align).unwrap();
        let is_shrink = new.size() < old.layout.size();
        // SAFETY: the chunk is live with that layout, and the method matches the direction.
        let outcome: Outcome = unsafe {
            match (is_shrink, zeroed) {
                (true, _) => allocator.shrink(old.start, old.layout, new),
                (false, true) => allocator.grow_zeroed(old.start, old.layout, new),
                (false, false) => allocator.grow(old.start, old.layout, new),
            }
        };
        let Ok(chunk) = outcome else {
            assert!(!is_shrink, "a shrink was refused");
            old.assert_filled(0..old.layout.size(), old.fill);
            self.add(NonNull::slice_from_raw_parts(old.start, old.layout.size()), old.layout);
            return (false, false);
        };
        let moved = Chunk { start: chunk.cast(), layout: new, ..old };
        moved.assert_filled(0..old.layout.size().min(new.size()), old.fill);
        if zeroed && !is_shrink {
            moved.assert_filled(old.layout.size()..new.size(), 0);
        }
        self.add(chunk, new);
        (true, is_shrink)
    }

    fn free(&mut self, choices: &mut Choices<'_>, cx: &Context<impl Kind>, count: usize) {
        for _ in 0..count {
            let (Some(chunk), held) = (self.remove(choices), cx.held()) else { break };
            // SAFETY: the chunk is live with that layout.
            unsafe { cx.deallocate(chunk.start, chunk.layout) };
            assert!(cx.held() <= held, "freeing charged");
        }
    }

    fn audit(&self, cx: &Context<impl Kind>) {
        self.live.iter().for_each(|chunk| chunk.assert_filled(0..chunk.layout.size(), chunk.fill));
        let live: usize = self.live.iter().map(|chunk| chunk.layout.size()).sum();
        assert!(cx.usage().free() + live < cx.held());
        assert_eq!(cx.pool().stats().in_use(), cx.held());
        #[cfg(feature = "checks")]
        cx.verify();
    }
}

impl WithKind for Session {
    fn run(mut self, choices: &mut Choices<'_>, kind: impl Kind) {
        let pool = if choices.one_in(2) { Pool::new() } else { Pool::over_global_allocator() };
        pool.set_cache_cap(choices.below(4) << 18);
        let account = Account::new("model", choices.limit());
        let mut cx = Root::builder("model", kind).account(&account).pool(&pool).build().unwrap();
        let mut fault = None;
        while !choices.is_done() && cx.held() < 16 << 20 {
            let (before, overdraft) = (cx.held(), choices.one_in(12));
            let (strict, lenient) = (&*cx, cx.overdraft());
            let allocator: &dyn Allocator = if overdraft { &lenient } else { &strict };
            let (mut granted, mut shrank) = (true, false);
            match choices.below(64) {
                0..24 => granted = self.allocate(choices, allocator),
                24..38 => (granted, shrank) = self.resize(choices, allocator),
                38..54 => self.free(choices, &cx, 1),
                54..57 => self.free(choices, &cx, 50),
                57 | 58 => {
                    self.audit(&cx);
                    self = Self::default();
                    cx.reset();
                }
                59 => cx.release_spare(),
                60 => account.set_limit(choices.limit()),
                61 => fault = Some(account.fail_nth_request(1 + choices.below(4))),
                _ => self.audit(&cx),
            }
            assert_eq!(account.used(), cx.held());
            let limit = account.limit().hard_bytes().unwrap_or(usize::MAX);
            assert!(overdraft || shrank || cx.held() <= before.max(limit));
            if !granted {
                assert!(!overdraft, "an overdraft was refused");
                let reason = cx.last_refusal().unwrap().reason();
                let injected = fault.as_ref().is_some_and(|fault| fault.has_fired());
                assert!(reason == Reason::Limit || (reason == Reason::Injected && injected));
            }
        }
        self.audit(&cx);
        cx.reset();
        cx.release_spare();
        assert_eq!(cx.held(), 512);
        drop(cx);
        assert_eq!((account.used(), pool.stats().in_use()), (0, 0));
    }
}
