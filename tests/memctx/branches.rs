//! Backtracking in a `Bump`.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

use memctx::{
    Account, Branch, Bump, Family, Limit, OutOfMemory, Reason, Root, VecExt,
    allocator_api2::{alloc::Allocator, boxed::Box, vec::Vec as CxVec},
};

use crate::support::{Host, KIB, MIB, alone, layout, limited, scaled};

struct Text;
impl Family for Text {
    type Of<'a, A: Allocator + Copy + 'a> = &'a str;
}

struct List;
impl Family for List {
    type Of<'a, A: Allocator + Copy + 'a> = CxVec<u64, A>;
}

/// Allocates `bytes` in small chunks and as much again in a large one, and then fails.
fn waste<'a>(cx: Branch<'a, '_>, bytes: usize) -> Result<&'a str, ()> {
    (0..bytes / 64).for_each(|_| _ = cx.alloc([0xFFu8; 64]));
    cx.alloc_slice_fill_copy(bytes / 8, u64::MAX);
    Err(())
}

#[test]
fn failed_branches_give_back_all_that_they_took_and_successful_ones_keep_theirs() {
    let (account, cx) = limited(Bump::new(), Limit::hard(MIB));
    let kept: Vec<&str> = (0..scaled(1000))
        .map(|index| {
            let before = account.used();
            assert!(cx.try_branch::<Text, _>(|cx| waste(cx, 100 * KIB)).is_err());
            assert_eq!(account.used(), before);
            cx.try_branch::<Text, ()>(|cx| Ok(cx.alloc_fmt(format_args!("{index}")))).unwrap()
        })
        .collect();
    assert!(kept.iter().enumerate().all(|(index, text)| *text == index.to_string()));
    assert!(account.used() < 4 * KIB, "{}", account.used());
}

#[test]
fn a_failure_gives_back_the_room_within_a_block_too() {
    let cx = Root::new("parser", Bump::new());
    cx.try_branch::<Text, ()>(|cx| Ok(cx.alloc_str("first"))).unwrap();
    let before = cx.usage();
    assert!(cx.try_branch::<Text, _>(|cx| waste(cx, 128)).is_err());
    assert_eq!((cx.held(), cx.usage().free()), (before.held(), before.free()));
}

#[test]
fn a_failure_undoes_the_successes_inside_it() {
    let cx = Root::new("parser", Bump::new());
    let outcome = cx.try_branch::<Text, _>(|cx| {
        let inner = cx.try_branch::<List, ()>(|cx| Ok(CxVec::with_capacity_in(10_000, cx)));
        inner?.extend(0..100_000);
        assert!(cx.context().held() > 800_000);
        Err(())
    });
    assert_eq!((outcome, cx.held()), (Err(()), 512));
}

#[test]
fn a_panic_gives_the_branch_back() {
    let cx = Root::new("parser", Bump::new());
    let attempt = || cx.try_branch::<Text, ()>(|cx| Ok(waste(cx, MIB).unwrap()));
    assert!(catch_unwind(AssertUnwindSafe(attempt)).is_err());
    assert_eq!(cx.held(), 512);
    assert_eq!(cx.try_branch::<Text, ()>(|cx| Ok(cx.alloc_str("next"))), Ok("next"));
}

#[test]
fn a_result_can_borrow_from_the_input_and_from_earlier_results() {
    #[derive(Debug, PartialEq)]
    enum Expr<'a> {
        Name(&'a str),
        Call(&'a Expr<'a>, &'a Expr<'a>),
    }
    impl Family for Expr<'static> {
        type Of<'a, A: Allocator + Copy + 'a> = &'a Expr<'a>;
    }

    let (input, cx) = (String::from("f(x)"), Root::new("parser", Bump::new()));
    let callee = &*cx.alloc(Expr::Name(&input[..1]));
    let call = cx.try_branch::<Expr, ()>(|cx| {
        Ok(cx.alloc(Expr::Call(callee, cx.alloc(Expr::Name(&input[2..3])))))
    });
    assert_eq!(call, Ok(&Expr::Call(&Expr::Name("f"), &Expr::Name("x"))));
}

#[test]
fn what_is_allocated_through_an_outer_handle_survives_an_inner_failure() {
    let cx = Root::new("parser", Bump::new());
    let outcome = cx.try_branch::<Text, ()>(|outer| {
        let mut earlier = outer.try_branch::<List, ()>(|cx| Ok(CxVec::new_in(cx)))?;
        let mut escaped = Vec::new();
        let failed = outer.try_branch::<Text, _>(|inner| {
            inner.alloc_str("garbage");
            earlier.extend(0..5000);
            escaped.push(&*outer.alloc_str("outer"));
            escaped.push(&*cx.alloc_str("context"));
            escaped.push(outer.try_branch::<Text, ()>(|cx| Ok(cx.alloc_str("sibling")))?);
            escaped.push(cx.try_branch::<Text, ()>(|cx| Ok(cx.alloc_str("top")))?);
            waste(inner, KIB)
        });
        assert!(failed.is_err() && outer.try_branch::<Text, _>(|cx| waste(cx, MIB)).is_err());
        assert_eq!(escaped, ["outer", "context", "sibling", "top"]);
        assert!(earlier.into_iter().eq(0..5000));
        Ok("")
    });
    outcome.unwrap();
}

#[test]
fn a_budget_that_allocates_during_a_rewind_keeps_its_chunk() {
    struct Handle;
    impl Family for Handle {
        type Of<'a, A: Allocator + Copy + 'a> = Branch<'a, 'a>;
    }
    thread_local! {
        static HANDLE: Cell<Option<Branch<'static, 'static>>> = const { Cell::new(None) };
        static ROOT: Cell<Option<&'static Root<Bump>>> = const { Cell::new(None) };
        static PLACED: Cell<&'static str> = const { Cell::new("") };
    }

    // The budget can reach only a context that is never dropped, so this has a process to itself.
    alone(|| {
        let host = Host::with_limit(usize::MAX);
        let account = Account::drawing_on("host", Limit::NONE, host.clone());
        let root = Root::builder("parser", Bump::new()).account(&account).build().unwrap();
        let cx: &Root<Bump> = std::boxed::Box::leak(root.into());
        ROOT.set(Some(cx)); // for the leak checker
        HANDLE.set(cx.try_branch::<Handle, ()>(|cx| Ok(cx)).ok());
        let failed = cx.try_branch::<Text, _>(|cx| {
            let outcome = waste(cx, MIB);
            host.on_next_call(|| PLACED.set(HANDLE.get().unwrap().alloc_str("by the budget")));
            outcome
        });
        assert!(failed.is_err() && cx.try_branch::<Text, _>(|cx| waste(cx, MIB)).is_err());
        assert_eq!(PLACED.get(), "by the budget");
    });
}

#[test]
fn a_refusal_in_a_branch_has_its_details_and_leaves_room_for_another_way() {
    let (account, cx) = limited(Bump::new(), Limit::hard(64 * KIB));
    let fill = |count: u64| {
        cx.try_branch::<List, OutOfMemory>(|cx| {
            let mut list = CxVec::new_in(cx);
            (0..count).try_for_each(|item| list.try_push(item)).map(|()| list)
        })
    };
    let error = fill(u64::MAX).unwrap_err();
    assert_eq!((error.requester(), error.refused_by()), ("work", Some("budget")));
    assert!(fill(2000).unwrap().into_iter().eq(0..2000) && account.peak() <= 64 * KIB);
}

#[test]
fn a_branch_serves_every_layout_and_refuses_absurd_ones() {
    let (_, cx) = limited(Bump::new(), Limit::hard(64 * MIB));
    let outcome = cx.try_branch::<Text, _>(|cx| {
        for (size, align) in [(0, 4096), (1, 1), (3, 1 << 20), (5 * MIB, 64), (9, 16)] {
            let chunk = cx.allocate_zeroed(layout(size, align)).unwrap();
            assert!(chunk.addr().get().is_multiple_of(align));
            // SAFETY: the chunk is live, and was to be zeroed.
            assert!(unsafe { chunk.as_ref() } == vec![0; size]);
        }
        assert!(cx.allocate(layout(isize::MAX as usize, 1)).is_err());
        assert!(cx.allocate(layout(8, 1 << 62)).is_err());
        assert_eq!(*Box::new_in(7, cx), 7);
        cx.try_alloc_slice_fill_default::<u64>(usize::MAX).map(|_| "")
    });
    assert_eq!((outcome.unwrap_err().reason(), cx.held()), (Reason::Overflow, 512));
}
