//! The `alloc` methods for formatted text and for slices.

use std::{
    fmt, iter,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
};

use memctx::{Bump, Context, Kind, Limit, Reason, Root};

use crate::support::{KIB, for_each_kind, limited};

for_each_kind!(
    slices_are_filled_in_every_way,
    text_of_any_length_is_formatted,
    endless_text_and_items_are_refused_within_the_limit,
    an_iterator_that_lies_about_its_length_does_no_harm,
    an_iterator_that_panics_leaves_the_context_usable,
);

fn slices_are_filled_in_every_way(kind: impl Kind) {
    let cx = Root::new("slices", kind);
    assert_eq!(cx.alloc_slice_fill_copy(3, 7u16), [7; 3]);
    assert_eq!(cx.alloc_slice_fill_clone(2, &Some("a")), [Some("a"); 2]);
    assert_eq!(cx.alloc_slice_fill_default::<f32>(2), [0.0; 2]);
    assert_eq!(cx.alloc_slice_fill_iter((0..5).map(|i| i * i)), [0, 1, 4, 9, 16]);
    assert_eq!(cx.alloc_slice_clone(&[1..2, 3..4]), [1..2, 3..4]);
    assert_eq!(cx.alloc_slice_collect(iter::repeat_n((), 9).filter(|()| true)).len(), 9);
    assert!(cx.alloc_slice_collect(iter::empty::<u8>()).is_empty());
    let nested = cx.alloc_slice_collect((0..9000).filter(|i| i % 3 == 0).map(|i| &*cx.alloc(i)));
    assert!(nested.iter().map(|number| **number).eq((0..9000).step_by(3)));
}

fn text_of_any_length_is_formatted(kind: impl Kind) {
    let cx = Root::new("text", kind);
    for width in (0..600).chain([50_000]) {
        let inner = fmt::from_fn(|f| f.write_str(cx.alloc_fmt(format_args!("{:é>width$}", 1))));
        assert_eq!(*cx.alloc_fmt(format_args!("<{inner}>")), format!("<{:é>width$}>", 1));
    }
}

fn endless_text_and_items_are_refused_within_the_limit(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::hard(100 * KIB));
    let endless = fmt::from_fn(|f| iter::repeat("text").try_for_each(|text| f.write_str(text)));
    let careless = fmt::from_fn(|f| {
        _ = write!(f, "{endless}");
        _ = f.write_str("more");
        Ok(())
    });
    let counted = Rc::new(());
    let errors = [
        cx.try_alloc_fmt(format_args!("{endless}")).unwrap_err(),
        cx.try_alloc_fmt(format_args!("{careless}")).unwrap_err(),
        cx.try_alloc_slice_collect(iter::from_fn(|| Some(counted.clone()))).unwrap_err(),
        cx.try_alloc_slice_fill_iter(0..1_000_000).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.refused_by() == Some("budget")));
    assert!(account.peak() <= 100 * KIB && Rc::strong_count(&counted) == 1);
    assert_eq!(cx.try_alloc_slice_collect(0u64..).unwrap_err().reason(), Reason::Overflow);
}

/// Counts up to `real`, and says that it has `claimed` items.
struct Liar {
    real: std::ops::Range<u32>,
    claimed: usize,
}

impl Iterator for Liar {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        self.real.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.claimed, Some(self.claimed))
    }
}

impl ExactSizeIterator for Liar {}

fn panic_message(work: impl FnOnce()) -> String {
    let payload = catch_unwind(AssertUnwindSafe(work)).unwrap_err();
    payload.downcast::<String>().map_or_else(|_| String::new(), |message| *message)
}

fn an_iterator_that_lies_about_its_length_does_no_harm(kind: impl Kind) {
    let cx = Root::new("liar", kind);
    let liar = |claimed| Liar { real: 0..3, claimed };
    assert_eq!(cx.alloc_slice_fill_iter(liar(2)), [0, 1]);
    assert!(panic_message(|| _ = cx.alloc_slice_fill_iter(liar(4))).contains("fewer items"));
    assert!(cx.try_alloc_slice_fill_iter(liar(usize::MAX)).is_err());
    for claimed in [0, 2, 4, 100_000] {
        assert_eq!(cx.alloc_slice_collect(liar(claimed)), [0, 1, 2]);
    }
}

fn an_iterator_that_panics_leaves_the_context_usable(kind: impl Kind) {
    let (cx, counted) = (Root::new("panics", kind), Rc::new(()));
    let before = cx.alloc_str("before");
    let failing = || (0..100).inspect(|&index| assert!(index < 50, "item {index}"));
    assert_eq!(panic_message(|| _ = cx.alloc_slice_fill_iter(failing())), "item 50");
    let clones = failing().map(|_| counted.clone());
    assert_eq!(panic_message(|| _ = cx.alloc_slice_collect(clones)), "item 50");
    assert_eq!((&*before, &*cx.alloc_str("after")), ("before", "after"));
    assert_eq!(Rc::strong_count(&counted), 1);
}

#[test]
#[should_panic(expected = "failed to format itself")]
fn a_value_that_cannot_format_itself_is_not_taken_for_a_refusal() {
    let broken = fmt::from_fn(|_| Err(fmt::Error));
    _ = Root::new("text", Bump::new()).try_alloc_fmt(format_args!("{broken}"));
}

#[test]
fn short_text_and_slices_leave_no_buffer_behind_in_a_bump() {
    let used = |cx: &Context<Bump>| cx.held() - cx.usage().free();
    let cx = Root::new("tight", Bump::new());
    let before = used(&cx);
    cx.alloc_fmt(format_args!("{}.{}", cx.name(), 12));
    cx.alloc_slice_collect((0..18u64).filter(|number| number % 2 == 0));
    assert_eq!(used(&cx) - before, "tight.12".len() + 9 * 8);
}

#[test]
fn a_child_is_reset_after_its_scope_even_by_a_panic() {
    let query = Root::new("query", Bump::new());
    let mut row = query.child("row", Bump::new()).unwrap();
    assert_eq!(row.scope(|cx| cx.alloc([0u8; 100_000]).len()), 100_000);
    assert_eq!(row.held(), 512);
    panic_message(|| row.scope(|cx| assert!(cx.alloc([0u8; 100_000]).is_empty())));
    assert_eq!(row.held(), 512);
}
