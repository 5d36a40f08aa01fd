//! An operator's state in a task that moves between threads.

use std::{panic, sync::Arc};

use hashbrown::{DefaultHashBuilder, HashMap};
use memctx::{
    AllocSet, Bump, Family, Limit, OutOfMemory, Owned, VecExt,
    allocator_api2::{alloc::Allocator, vec::Vec as CxVec},
};

use crate::support::{KIB, Log, limited};

struct Index;

impl Family for Index {
    type Of<'a, A: Allocator + Copy + 'a> =
        HashMap<&'a str, CxVec<usize, A>, DefaultHashBuilder, A>;
}

#[test]
fn owned_state_and_scratch_space_cross_awaits() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let task = async move {
        let mut scratch = root.detached("scratch", Bump::new())?;
        let mut index = Owned::<Index>::new(root, |cx| HashMap::new_in(cx));
        for row in 0..300 {
            let key = scratch.scope(|cx| cx.alloc_str(["a", "b", "c"][row % 3]).to_uppercase());
            index.with_mut(|cx, index| {
                index.entry(cx.try_alloc_str(&key)?).or_insert(CxVec::new_in(cx)).try_push(row)
            })?;
            tokio::task::yield_now().await;
        }
        Ok::<_, OutOfMemory>(index)
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let index = runtime.block_on(runtime.spawn(task)).unwrap().unwrap();
    let rows: &[usize] = index.with(|_, index| &index["B"][..]);
    assert_eq!((rows.len(), rows[1], account.used()), (100, 4, index.context().held()));

    let mut root = index.into_root();
    root.reset();
    assert_eq!(account.used(), 512);
}

#[test]
fn owned_data_is_dropped_before_its_context_even_if_that_panics() {
    struct Reader<'a>(&'a str, Log);
    impl Drop for Reader<'_> {
        fn drop(&mut self) {
            self.1.entry(if self.0 == "intact" { "data" } else { "damaged" })();
            panic!("planned");
        }
    }
    impl Family for Reader<'static> {
        type Of<'a, A: Allocator + Copy + 'a> = Reader<'a>;
    }
    let (log, (account, root)) = (Log::default(), limited(Bump::new(), Limit::NONE));
    root.on_reset(log.entry("context")).unwrap();
    let owned = Owned::<Reader<'_>, _>::new(root, |cx| Reader(cx.alloc_str("intact"), log.clone()));
    assert!(panic::catch_unwind(panic::AssertUnwindSafe(|| drop(owned))).is_err());
    assert_eq!((log.take(), account.used()), (vec!["data", "context"], 0));
}

#[test]
fn a_failed_construction_frees_what_it_had_built() {
    let (token, (account, root)) = (Arc::new(()), limited(AllocSet::new(), Limit::hard(4 * KIB)));
    let outcome = Owned::<Index>::try_new(root, |cx| {
        cx.try_alloc_owned(token.clone())?;
        cx.try_alloc([0u8; 8 * KIB])?;
        Ok::<_, OutOfMemory>(HashMap::new_in(cx))
    });
    assert_eq!((outcome.is_err(), Arc::strong_count(&token), account.used()), (true, 1, 0));
}
