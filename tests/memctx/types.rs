//! What may cross threads, and what must not compile.

use std::{
    error::Error,
    panic::{RefUnwindSafe, UnwindSafe},
};

use memctx::*;
use static_assertions::{assert_impl_all, assert_not_impl_any};

assert_impl_all!(Root: Send, UnwindSafe);
assert_not_impl_any!(Root: Sync, Clone);
assert_not_impl_any!(Context: Send, Sync);
assert_not_impl_any!(&Context: Send, Sync);
assert_not_impl_any!(Child<'static>: Send, Sync);
assert_not_impl_any!(Arena<'static>: Send, Sync);
assert_not_impl_any!(Branch<'static, 'static>: Send, Sync);
assert_not_impl_any!(Overdraft<&Context>: Send, Sync);
assert_impl_all!(Shared<Slab>: Clone, Send, Sync, UnwindSafe, RefUnwindSafe);
assert_impl_all!(Overdraft<Shared>: Clone, Send, Sync, RefUnwindSafe);
assert_impl_all!(OutOfMemory: Error, Clone, Send, Sync, UnwindSafe, RefUnwindSafe);
assert_impl_all!(Account: Clone, Send, Sync, UnwindSafe, RefUnwindSafe);
assert_impl_all!(Pool: Clone, Send, Sync, UnwindSafe, RefUnwindSafe);
assert_impl_all!(Reservation: Send, Sync);
assert_impl_all!(SpillFlag: Send, Sync);
assert_impl_all!(Report: Clone, Send, Sync);

#[test]
fn futures_can_be_sent_and_those_of_requests_borrow_nothing() {
    fn spawnable(_: impl Future + Send + Unpin + 'static) {}
    fn sendable(_: impl Future + Send + Unpin) {}
    let account = Account::new("server", Limit::NONE);
    spawnable(account.reserve_async(1));
    spawnable(account.admit(String::from("query"), Limit::NONE, 1));
    spawnable(account.metered(std::future::ready(())));
    sendable(account.spill_flag().requested());
}

/// The expected messages are those of the compiler named in `rust-version`.
#[test]
#[ignore = "compiles a crate of its own; run with --ignored"]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("memctx/rejected/*.rs");
}

struct Bytes;
impl Family for Bytes {
    type Of<'a, A: allocator_api2::alloc::Allocator + Copy + 'a> = allocator_api2::vec::Vec<u8, A>;
}
assert_impl_all!(Owned<Bytes>: Send);
assert_not_impl_any!(Owned<Bytes>: Sync);

/// This could be a context that stays behind.
struct AnyContext;
impl Family for AnyContext {
    type Of<'a, A: allocator_api2::alloc::Allocator + Copy + 'a> = &'a Context;
}
assert_not_impl_any!(Owned<AnyContext>: Send, Sync);
