//! `collections::String` and `collections::Writer`.

use std::{
    alloc::Layout,
    collections::{BTreeSet, HashSet},
    fmt::Write as _,
    io::{self, Write as _},
    iter, mem,
    ops::Bound,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    string::String as StdString,
};

use memctx::{
    AllocSet, Bump, Context, Family, Kind, Limit, OutOfMemory, Owned, Reason, Root, VecExt,
    allocator_api2::alloc::{AllocError, Allocator, Global},
    collections::{String, Vec, Writer},
};

use crate::support::{KIB, MIB, for_each_kind, heap_allocations, limited};

for_each_kind!(
    a_refused_call_returns_its_details_and_changes_nothing,
    a_refused_plain_call_panics_with_the_message_of_the_error,
    formatting_stops_at_the_limit_with_whole_characters,
    shrinking_is_granted_over_the_limit,
    leaked_text_outlives_later_strings,
    a_refused_write_keeps_what_came_before,
);

fn panic_message(work: impl FnOnce()) -> StdString {
    let payload = panic::catch_unwind(AssertUnwindSafe(work)).expect_err("it did not panic");
    payload.downcast().map_or_else(|_| StdString::new(), |message| *message)
}

fn build(allocator: impl Allocator) {
    let mut text = String::new_in(allocator);
    (0..1000).for_each(|_| text.push('é'));
    assert_eq!(text, "é".repeat(1000));
}

#[test]
fn a_string_grows_in_every_handle() {
    struct Text;
    impl Family for Text {
        type Of<'a, A: Allocator + Copy + 'a> = String<A>;
    }

    let root = Root::new("root", AllocSet::new());
    build(&root);
    build(&*root);
    build(root.overdraft());
    build(&root.child("child", Bump::new()).unwrap());

    let mut owned = Owned::<Text>::new(root, |cx| String::from_str_in("se", cx));
    owned.with_mut(|_, text| text.push_str("nt"));
    let sent = std::thread::spawn(move || {
        owned.with(|_, text| assert_eq!(text, "sent"));
        owned.into_root()
    });
    build(sent.join().unwrap().into_shared());
}

#[test]
fn edits_land_on_multi_byte_characters() {
    let cx = Root::new("edits", AllocSet::new());
    let mut text = String::from_str_in("é", &cx);
    text.push('🦀');
    text.push_str("a€");
    text.insert(0, 'ß');
    text.insert_str(4, "<>");
    text += "!";
    text.extend(['x', 'ÿ']);
    text.extend(["", "ab"]);
    assert_eq!(text, "ßé<>🦀a€!xÿab");

    text.replace_range(4..6, "→→");
    text.replace_range(..=3, "");
    text.replace_range((Bound::Excluded(2), Bound::Included(5)), "-");
    assert_eq!((text.remove(4), text.pop()), ('🦀', Some('b')));
    text.retain(|c| c != 'a');
    assert_eq!(text.split_off(7), "!xÿ");
    text.truncate(100);
    assert_eq!(text, "→-€");
    text.truncate(3);
    assert_eq!(text, "→");
    text.clear();
    assert_eq!(text.pop(), None);
}

#[test]
fn a_bad_position_panics_and_changes_nothing() {
    let cx = Root::new("edits", AllocSet::new());
    let mut text = String::from_str_in("é€", &cx);
    for index in [1, 3, 4, 6, usize::MAX] {
        panic_message(|| text.insert(index, 'a'));
        panic_message(|| text.insert_str(index, ""));
        panic_message(|| text.replace_range(index.., "a"));
        panic_message(|| text.replace_range(..index, "a"));
        panic_message(|| drop(text.drain(index..)));
        panic_message(|| drop(text.drain(..index)));
        panic_message(|| drop(text.split_off(index)));
        panic_message(|| _ = text.remove(index));
    }
    panic_message(|| text.truncate(1));
    panic_message(|| _ = text.remove(5));
    panic_message(|| drop(text.drain(..=usize::MAX)));
    panic_message(|| drop(text.drain((Bound::Excluded(usize::MAX), Bound::Unbounded))));
    panic_message(|| drop(text.drain((Bound::Included(2), Bound::Excluded(0)))));
    assert_eq!(text, "é€");
}

#[test]
fn reserved_room_is_used_without_moving_or_touching_the_heap() {
    let cx = Root::new("room", AllocSet::new());
    assert_eq!(String::new_in(&cx).capacity(), 0);
    let mut text = String::with_capacity_in(3, &cx);
    assert_eq!((text.capacity(), text.allocator().name()), (3, "room"));
    text.reserve(300);
    let start = text.as_ptr();
    assert_eq!(heap_allocations(|| text.extend(iter::repeat_n('€', 100))), 0);
    text.clear();
    assert_eq!((text.as_ptr(), text.capacity()), (start, 300));
}

fn a_refused_call_returns_its_details_and_changes_nothing(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    let full = "é".repeat(100 * KIB);
    let mut text = String::try_from_str_in(&full, &cx).unwrap();
    account.set_limit(Limit::hard(account.used()));
    let errors = [
        String::try_with_capacity_in(MIB, &cx).map(drop),
        String::try_from_str_in(&full, &cx).map(drop),
        text.try_push('a'),
        text.try_push('€'),
        text.try_push_str("a"),
        text.try_insert(2, 'a'),
        text.try_insert_str(2, "a"),
        text.try_replace_range(2..4, "€"),
        text.try_extend(['a']),
        text.try_extend(["a"]),
        text.try_reserve(1),
        text.try_split_off(2).map(drop),
        text.try_clone().map(drop),
    ];
    for error in errors.map(Result::unwrap_err) {
        let details = (error.reason(), error.requester(), error.refused_by());
        assert_eq!(details, (Reason::Limit, "work", Some("budget")));
    }
    assert_eq!(text.try_reserve(usize::MAX).unwrap_err().reason(), Reason::Overflow);
    assert!(text == full && text.capacity() == full.len());
}

fn a_refused_plain_call_panics_with_the_message_of_the_error(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    let full = "é".repeat(100 * KIB);
    let mut text = String::from_str_in(&full, &cx);
    account.set_limit(Limit::hard(account.used()));
    let check = |work: &mut dyn FnMut()| {
        assert_eq!(panic_message(work), cx.last_refusal().unwrap().to_string());
    };
    check(&mut || drop(String::with_capacity_in(MIB, &cx)));
    check(&mut || drop(String::from_str_in(&full, &cx)));
    check(&mut || text.push('a'));
    check(&mut || text.push_str("a"));
    check(&mut || text.insert(2, 'a'));
    check(&mut || text.insert_str(2, "a"));
    check(&mut || text.replace_range(2..4, "€"));
    check(&mut || text.extend(['a']));
    check(&mut || text.extend(["a"]));
    check(&mut || text += "a");
    check(&mut || text.reserve(1));
    check(&mut || drop(text.split_off(2)));
    check(&mut || drop(text.clone()));
    assert!(text == full);
}

#[test]
fn a_refused_extend_takes_back_the_items_that_fitted() {
    let (_account, cx) = limited(AllocSet::new(), Limit::hard(64 * KIB));
    let mut text = String::from_str_in("é", &cx);
    assert!(text.try_extend(iter::repeat('€')).is_err());
    assert!(text.try_extend(iter::repeat("ab")).is_err());
    assert_eq!(text, "é");
}

fn formatting_stops_at_the_limit_with_whole_characters(kind: impl Kind) {
    let (_account, cx) = limited(kind, Limit::hard(256 * KIB));
    let mut text = String::new_in(&cx);
    assert!((0..MIB).try_for_each(|_| write!(text, "{:€>4}", '🦀')).is_err());
    assert!(text.len() > KIB && str::from_utf8(text.as_bytes()).is_ok());
    assert!(text.chars().zip("€€€🦀".chars().cycle()).all(|(ours, expected)| ours == expected));
    assert_eq!(cx.last_refusal().unwrap().refused_by(), Some("budget"));
}

fn shrinking_is_granted_over_the_limit(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    let mut text = String::with_capacity_in(MIB, &cx);
    text.push_str("é€");
    account.set_limit(Limit::hard(0));
    text.shrink_to_fit();
    assert_eq!((text.as_str(), text.capacity()), ("é€", 5));
    text.clear();
    text.try_shrink_to_fit().unwrap();
    assert_eq!(text.capacity(), 0);
}

#[test]
fn shrinking_neither_drops_nor_leaks_the_allocator() {
    let mut shared = Root::new("shared", AllocSet::new()).into_shared();
    let mut text = String::with_capacity_in(100, shared.clone());
    text.push('é');
    text.shrink_to_fit();
    assert!(!shared.try_reset());
    drop(text);
    assert!(shared.try_reset());
}

#[test]
fn a_refused_shrink_is_an_error_or_a_panic_and_keeps_the_text() {
    struct NoShrink;

    // SAFETY: every chunk comes from `Global` and goes back to it.
    unsafe impl Allocator for NoShrink {
        fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
            // A shrink allocates its smaller chunk through this method.
            if layout.size() < 100 { Err(AllocError) } else { Global.allocate(layout) }
        }

        unsafe fn deallocate(&self, chunk: NonNull<u8>, layout: Layout) {
            // SAFETY: the chunk came from `Global` with this layout.
            unsafe { Global.deallocate(chunk, layout) }
        }
    }

    let mut text = String::with_capacity_in(100, NoShrink);
    text.push('é');
    let error = text.try_shrink_to_fit().unwrap_err();
    assert_eq!((error.reason(), error.requested()), (Reason::Unknown, 2));
    assert_eq!(panic_message(|| text.shrink_to_fit()), error.to_string());
    assert_eq!((text.as_str(), text.capacity()), ("é", 100));
}

fn leaked_text_outlives_later_strings(kind: impl Kind) {
    fn numbered(cx: &Context<impl Kind>, number: usize) -> &str {
        let mut text = String::new_in(cx);
        write!(text, "№{number}").unwrap();
        text.leak()
    }

    let (account, cx) = limited(kind, Limit::NONE);
    let texts: std::vec::Vec<_> = (0..1000).map(|number| numbered(&cx, number)).collect();
    assert!(texts.iter().enumerate().all(|(number, text)| *text == format!("№{number}")));
    drop(cx);
    assert_eq!(account.used(), 0);
}

#[test]
fn a_panic_in_a_closure_or_an_iterator_leaves_whole_characters() {
    let cx = Root::new("panics", AllocSet::new());
    let mut text = String::from_str_in("a€a🦀!éa", &cx);
    panic_message(|| text.retain(|c| if c == '!' { panic!() } else { c != 'a' }));
    assert_eq!(text.as_bytes(), "€🦀!éa".as_bytes());
    panic_message(|| text.extend("ß?".chars().inspect(|&c| assert_ne!(c, '?'))));
    assert_eq!(text.as_bytes(), "€🦀!éaß".as_bytes());
    panic_message(|| text.drain(3..8).for_each(|c| assert_ne!(c, '!')));
    assert_eq!(text.as_bytes(), "€éaß".as_bytes());
}

#[test]
fn a_drain_removes_its_whole_range_unless_it_is_leaked() {
    let cx = Root::new("drains", AllocSet::new());
    let mut text = String::from_str_in("<é€🦀>", &cx);
    let mut drain = text.drain(1..10);
    assert_eq!((drain.next(), drain.next_back(), drain.as_str()), (Some('é'), Some('🦀'), "€"));
    assert_eq!((drain.size_hint(), &*format!("{drain:?}")), ((1, Some(3)), "Drain(\"€\")"));
    mem::forget(drain);
    assert_eq!(text, "<é€🦀>");
    assert_eq!(text.drain(1..10).next(), Some('é'));
    assert_eq!(text, "<>");
}

#[test]
fn invalid_bytes_are_given_back() {
    let cx = Root::new("bytes", AllocSet::new());
    let mut bytes = String::from_str_in("a€", &cx).into_bytes();
    let last = bytes.pop().unwrap();
    let error = String::from_utf8(bytes).unwrap_err();
    assert_eq!(error.utf8_error().valid_up_to(), 1);
    assert_eq!((&error as &dyn std::error::Error).to_string(), error.utf8_error().to_string());
    assert!(format!("{error:?}").contains("valid_up_to: 1"));
    let mut bytes = error.into_bytes();
    bytes.try_push(last).unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), "a€");
}

#[test]
fn a_string_compares_hashes_and_prints_as_its_text() {
    let cx = Root::new("traits", AllocSet::new());
    let mut text = String::from_str_in("é\"a", &cx);
    text.as_mut_str().make_ascii_lowercase();
    text.make_ascii_uppercase();
    let (same, other) = (StdString::from("é\"A"), StdString::from("é"));
    for (std, is_equal) in [(same, true), (other, false)] {
        let slice = std.as_str();
        assert_eq!([text == std, text == slice, text == *slice], [is_equal; 3]);
        assert_eq!([std == text, slice == text, *slice == text], [is_equal; 3]);
        let elsewhere = String::from_str_in(slice, Global);
        assert_eq!([text == elsewhere, text <= elsewhere], [is_equal; 2]);
    }
    assert_eq!(format!("{text:>4} {text:?}"), r#" é"A "é\"A""#);
    assert_eq!(AsRef::<str>::as_ref(&text).as_bytes(), AsRef::<[u8]>::as_ref(&text));
}

#[test]
#[allow(clippy::mutable_key_type)] // The allocator is mutable, but is neither hashed nor compared.
fn a_set_of_strings_is_searched_with_a_str() {
    let cx = Root::new("keys", AllocSet::new());
    let words = ["é", "b", "a"].map(|word| String::from_str_in(word, &cx));
    assert!(HashSet::from(words.clone()).contains("é"));
    let sorted = BTreeSet::from(words);
    assert!(sorted.contains("b") && sorted.into_iter().eq(["a", "b", "é"]));
}

#[cfg(feature = "serde")]
#[test]
fn a_string_is_serialised_as_text() {
    let cx = Root::new("json", AllocSet::new());
    assert_eq!(serde_json::to_string(&String::from_str_in("é\n", &cx)).unwrap(), r#""é\n""#);
}

#[test]
fn a_writer_appends_to_the_vector_that_it_is_given() {
    let cx = Root::new("bytes", AllocSet::new());
    let mut bytes = Vec::new_in(&cx);
    bytes.try_push(1).unwrap();
    let mut writer = Writer::from(bytes);
    assert_eq!(writer.write(&[2, 3]).unwrap(), 2);
    writer.flush().unwrap();
    assert_eq!(format!("{writer:?}"), "Writer([1, 2, 3])");
    assert_eq!(writer.into_bytes(), [1, 2, 3]);
}

fn a_refused_write_keeps_what_came_before(kind: impl Kind) {
    let (_account, cx) = limited(kind, Limit::hard(256 * KIB));
    let (mut writer, large) = (Writer::new_in(&cx), "x".repeat(MIB));
    writer.write_all(b"head").unwrap();
    let errors = [
        writer.write(large.as_bytes()).map(drop),
        writer.write_all(large.as_bytes()),
        write!(writer, ",{large}"),
    ];
    for error in errors.map(Result::unwrap_err) {
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        assert_eq!(error.downcast::<OutOfMemory>().unwrap().refused_by(), Some("budget"));
    }
    writer.write_all(b"tail").unwrap();
    assert_eq!(writer.as_bytes(), b"head,tail");
}
