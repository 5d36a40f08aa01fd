//! Allocations through `Metered`, in nested scopes on several threads, against a sum for each
//! account.
//!
//! The program's global allocator must be a `Metered`. The threads take turns, so the same bytes
//! always make the same run, and a thread keeps its scope and its batch while the others work. The
//! model itself allocates nothing once it has started.

use std::{
    alloc::{self, Layout},
    array,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    slice,
    sync::{Condvar, Mutex, MutexGuard},
    thread,
};

use memctx::{Account, Metered, Reservation};

use super::Choices;

const THREADS: usize = 3;
const DEEPEST_SCOPE: usize = 6;
/// The stated lag of a total, for each thread that is in a scope.
const LAG: usize = 32 << 10;
/// The parent of each account. The first is the top.
const PARENTS: [Option<usize>; 4] = [None, Some(0), Some(0), Some(1)];

/// Memory that is filled with one byte.
struct Allocation {
    memory: *mut u8,
    layout: Layout,
    fill: u8,
    owner: Option<usize>,
}

// SAFETY: it owns its memory.
unsafe impl Send for Allocation {}

impl Allocation {
    fn new(layout: Layout, is_zeroed: bool, fill: u8, owner: Option<usize>) -> Self {
        // SAFETY: the layout is not empty.
        let memory =
            unsafe { if is_zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } };
        let mut new = Self { memory, layout, fill: 0, owner };
        new.expect_contents(if is_zeroed { layout.size() } else { 0 });
        new.fill = fill;
        new.refill();
        new
    }

    fn resize(&mut self, size: usize) {
        let kept = size.min(self.layout.size());
        // SAFETY: the memory is live with this layout, and the size is small and not 0.
        self.memory = unsafe { alloc::realloc(self.memory, self.layout, size) };
        self.layout = Layout::from_size_align(size, self.layout.align()).unwrap();
        self.expect_contents(kept);
        self.refill();
    }

    fn refill(&mut self) {
        // SAFETY: the memory is live with this layout.
        unsafe { self.memory.write_bytes(self.fill, self.layout.size()) };
    }

    fn expect_contents(&self, len: usize) {
        assert!(!self.memory.is_null() && self.memory.addr().is_multiple_of(self.layout.align()));
        // SAFETY: so many bytes have been written.
        let bytes = unsafe { slice::from_raw_parts(self.memory, len) };
        assert!(len == 0 || (bytes[0] == self.fill && bytes[1..] == bytes[..len - 1]));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.expect_contents(self.layout.size());
        // SAFETY: the memory is live with this layout.
        unsafe { alloc::dealloc(self.memory, self.layout) };
    }
}

struct World<'a> {
    choices: Choices<'a>,
    /// The thread whose turn it is, or `None` once the run has ended.
    turn: Option<usize>,
    /// The account of each thread's innermost scope.
    scopes: [Option<usize>; THREADS],
    /// `None` once the handle has been dropped.
    accounts: [Option<Account>; 4],
    declared: [Option<Reservation>; 4],
    live: [Option<Allocation>; 16],
}

/// What a thread does with its stack of scopes after an operation.
enum Next {
    Stay,
    Enter(Option<(usize, Account)>),
    Leave,
    Panic,
}

fn is_under(account: usize, ancestor: usize) -> bool {
    std::iter::successors(Some(account), |&at| PARENTS[at]).any(|at| at == ancestor)
}

impl World<'_> {
    /// Often next to the size at which the tag changes ends.
    fn size(&mut self) -> usize {
        if self.choices.one_in(4) {
            1008 + self.choices.below(24)
        } else {
            self.choices.size().max(1)
        }
    }

    fn step(&mut self, thread: usize) -> Next {
        let (slot, at) = (self.choices.below(self.live.len()), self.choices.below(PARENTS.len()));
        let scope = self.scopes[thread];
        match self.choices.below(32) {
            0..9 => {
                let layout = Layout::from_size_align(self.size(), self.choices.layout().align());
                let (is_zeroed, fill) = (self.choices.one_in(3), self.choices.below(256) as u8);
                self.live[slot] = Some(Allocation::new(layout.unwrap(), is_zeroed, fill, scope));
            }
            9..15 => {
                let size = self.size();
                if let Some(allocation) = &mut self.live[slot] {
                    let has_grown = size > allocation.layout.size();
                    allocation.owner = allocation.owner.or(scope.filter(|_| has_grown));
                    allocation.resize(size);
                }
            }
            15..18 => self.live[slot] = None,
            18..22 => return Next::Enter(self.accounts[at].clone().map(|account| (at, account))),
            22..24 => return Next::Leave,
            24 => return Next::Panic,
            25..29 => self.turn = Some(self.choices.below(THREADS)),
            29 => {
                let bytes = self.choices.size();
                self.declared[at] = self.accounts[at].as_ref().map(|account| {
                    let mut declared = account.declarations().reservation();
                    declared.force_grow(bytes);
                    declared
                });
            }
            30 => self.move_declaration(at, slot % PARENTS.len()),
            _ if at > 0 && self.choices.one_in(4) => self.accounts[at] = None,
            _ => self.check(at, thread),
        }
        Next::Stay
    }

    fn move_declaration(&mut self, from: usize, to: usize) {
        if let (Some(declared), Some(target)) = (&mut self.declared[from], &self.accounts[to])
            && declared.move_to(&target.declarations()).is_ok()
        {
            self.declared[to] = self.declared[from].take();
        }
    }

    /// A check is exact unless other threads have batches.
    fn check(&self, at: usize, thread: usize) {
        let Some(account) = &self.accounts[at] else { return };
        let has_passed = account.check().is_ok();
        if (0..THREADS).all(|other| other == thread || self.scopes[other].is_none()) {
            let ancestors = std::iter::successors(Some((at, account)), |&(at, account)| {
                PARENTS[at].zip(account.parent())
            });
            let mut fits = true;
            for (at, account) in ancestors {
                assert_eq!(account.used(), self.total(at));
                fits &= account.limit().hard_bytes().is_none_or(|hard| account.used() <= hard);
            }
            assert_eq!(has_passed, fits);
        }
    }

    fn total(&self, of: usize) -> usize {
        let own = |at: usize| {
            let owned = self.live.iter().flatten().filter(|live| live.owner == Some(at));
            let allocated: usize = owned.map(|live| live.layout.size()).sum();
            allocated.max(self.declared[at].as_ref().map_or(0, Reservation::size))
        };
        (0..PARENTS.len()).filter(|&at| is_under(at, of)).map(own).sum()
    }

    fn compare(&self) {
        for (at, account) in self.accounts.iter().enumerate() {
            let Some(account) = account else { continue };
            let batches =
                self.scopes.iter().flatten().filter(|&&scope| is_under(scope, at)).count();
            let (used, total) = (account.used(), self.total(at));
            assert!(used.abs_diff(total) <= batches * LAG, "account {at} has {used}, not {total}");
        }
    }
}

struct Stage<'a> {
    world: Mutex<World<'a>>,
    turn_changed: Condvar,
}

impl<'a> Stage<'a> {
    /// The world, once it is the turn of `thread`. `None` if the run has ended or failed.
    fn wait(&self, thread: usize) -> Option<MutexGuard<'_, World<'a>>> {
        let is_anothers = |world: &mut World<'_>| world.turn.is_some_and(|turn| turn != thread);
        let mut world = self.turn_changed.wait_while(self.world.lock().ok()?, is_anothers).ok()?;
        if world.choices.is_done() {
            world.turn = None;
        }
        world.turn.map(|_| world)
    }

    /// Does operations in one scope, until it is left.
    fn act(&self, thread: usize, scope: Option<usize>, depth: usize) {
        while let Some(mut world) = self.wait(thread) {
            world.scopes[thread] = scope;
            world.compare();
            let next = world.step(thread);
            if world.turn != Some(thread) {
                self.turn_changed.notify_all();
            }
            drop(world);
            match next {
                Next::Enter(inner) if depth < DEEPEST_SCOPE => self.enter(thread, inner, depth + 1),
                Next::Leave if depth > 0 => return,
                Next::Panic if depth > 0 => resume_unwind(Box::new(Next::Panic)),
                _ => {}
            }
        }
    }

    fn enter(&self, thread: usize, scope: Option<(usize, Account)>, depth: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| match scope {
            Some((at, account)) => account.metering(|| self.act(thread, Some(at), depth)),
            None => memctx::unmetered(|| self.act(thread, None, depth)),
        }));
        if let Some(failure) = outcome.err().filter(|payload| !payload.is::<Next>()) {
            resume_unwind(failure);
        }
    }

    fn play(&self, thread: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.act(thread, None, 0)));
        self.world.lock().unwrap_or_else(|failed| failed.into_inner()).turn = None;
        self.turn_changed.notify_all();
        outcome.unwrap_or_else(|failure| resume_unwind(failure));
    }
}

pub fn run(bytes: &[u8]) {
    assert!(Metered::is_installed());
    let mut choices = Choices::new(bytes);
    let top = Account::new("top", choices.limit());
    let mut accounts = [Some(top.clone()), None, None, None];
    for (at, parent) in PARENTS.iter().enumerate().filter_map(|(at, parent)| Some((at, (*parent)?)))
    {
        accounts[at] =
            accounts[parent].as_ref().map(|parent| parent.child("child", choices.limit()));
    }
    let world = World {
        choices,
        turn: Some(0),
        scopes: [None; THREADS],
        accounts,
        declared: Default::default(),
        live: Default::default(),
    };
    let stage = Stage { world: Mutex::new(world), turn_changed: Condvar::new() };
    thread::scope(|threads| {
        let stage = &stage;
        let players: [_; THREADS] = array::from_fn(|at| threads.spawn(move || stage.play(at)));
        // A scope does not wait for its threads to exit, and the leak checker can report the
        // thread-local storage of one that is exiting. Joining does wait.
        for player in players {
            player.join().unwrap_or_else(|failure| resume_unwind(failure));
        }
    });

    let mut world = stage.world.into_inner().unwrap();
    world.scopes = [None; THREADS];
    world.compare();
    drop(world);
    assert_eq!(top.used(), 0);
}
