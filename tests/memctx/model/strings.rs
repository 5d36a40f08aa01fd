//! Edits to a `String` and writes to a `Writer`, in one context of any kind under a limit, against
//! std's `String` and `Vec`.
//!
//! A fuzzer stops at any panic, so every position is valid, and a method that panics on a refusal
//! is called only when it has no need to allocate.

use std::{
    fmt::Write as _,
    io::{self, Write as _},
    mem,
    ops::Range,
};

use memctx::{
    Account, Context, Kind, OutOfMemory, Pool, Reason, Root,
    collections::{self, Writer},
};

use super::{Choices, WithKind};

pub fn run(bytes: &[u8]) {
    Choices::new(bytes).kind(Session);
}

/// The first and the last character of each width in UTF-8, and an ordinary one.
const CHARACTERS: [char; 12] = [
    'a',
    '\0',
    '\x7F',
    'é',
    '\u{80}',
    '\u{7FF}',
    '€',
    '\u{800}',
    '\u{FFFF}',
    '🦀',
    '\u{10000}',
    char::MAX,
];

fn character(choices: &mut Choices<'_>) -> char {
    CHARACTERS[choices.below(CHARACTERS.len())]
}

/// Usually a few characters, and sometimes enough to reach a limit.
fn text(choices: &mut Choices<'_>) -> String {
    let word: String = (0..choices.below(6)).map(|_| character(choices)).collect();
    if choices.one_in(4) {
        word.repeat(choices.size().min(20_000) / word.len().max(1))
    } else {
        word
    }
}

fn boundary(choices: &mut Choices<'_>, text: &str) -> usize {
    text.floor_char_boundary(choices.below(text.len() + 1))
}

fn range(choices: &mut Choices<'_>, text: &str) -> Range<usize> {
    let start = boundary(choices, text);
    let most = if choices.one_in(4) { text.len() } else { text.floor_char_boundary(start + 12) };
    start..start + boundary(choices, &text[start..most])
}

/// Our string and writer, each beside the value that it should equal.
struct Pairs<'a, K: Kind> {
    cx: &'a Context<K>,
    string: collections::String<&'a Context<K>>,
    expected: String,
    writer: Writer<&'a Context<K>>,
    written: Vec<u8>,
}

impl<'a, K: Kind> Pairs<'a, K> {
    fn new(cx: &'a Context<K>) -> Self {
        let (string, writer) = (collections::String::new_in(cx), Writer::new_in(cx));
        Self { cx, string, expected: String::new(), writer, written: Vec::new() }
    }

    /// Makes one call that can be refused. The expected string changes only if it is granted.
    fn grow(&mut self, choices: &mut Choices<'_>) -> Result<(), OutOfMemory> {
        let Self { cx, string, expected, .. } = self;
        let (character, text) = (character(choices), text(choices));
        let range = range(choices, expected);
        let index = range.start;
        match choices.below(16) {
            0 | 1 => string.try_push(character).map(|()| expected.push(character)),
            2..5 => string.try_push_str(&text).map(|()| expected.push_str(&text)),
            5 => string.try_insert(index, character).map(|()| expected.insert(index, character)),
            6 => string.try_insert_str(index, &text).map(|()| expected.insert_str(index, &text)),
            7 | 8 => {
                let outcome = string.try_replace_range(range.clone(), &text);
                outcome.map(|()| expected.replace_range(range, &text))
            }
            9 => string.try_extend(text.chars()).map(|()| expected.push_str(&text)),
            10 => string.try_extend(text.split_inclusive('a')).map(|()| expected.push_str(&text)),
            11 => {
                let (additional, capacity) = (choices.size(), string.capacity());
                let outcome = string.try_reserve(additional);
                match outcome {
                    Ok(()) => assert!(string.capacity() >= string.len() + additional),
                    Err(_) => assert_eq!(string.capacity(), capacity),
                }
                outcome
            }
            12 => {
                string.try_split_off(index).map(|tail| assert!(tail == expected.split_off(index)))
            }
            13 => string.try_clone().map(|clone| *string = clone),
            14 => collections::String::try_from_str_in(&text, *cx).map(|new| {
                assert_eq!(new.cmp(string), text.cmp(expected));
                assert!(*new.leak() == *text);
            }),
            _ => {
                let (whole, outcome) =
                    (format!("{character}{text}"), write!(string, "{character}{text}"));
                // A refused `write!` keeps the pieces that came before the refused one.
                let kept = string.len() - expected.len();
                assert!([0, character.len_utf8(), whole.len()].contains(&kept));
                assert_eq!(outcome.is_ok(), kept == whole.len());
                expected.push_str(&whole[..kept]);
                outcome.map_err(|_| cx.last_refusal().unwrap())
            }
        }
    }

    /// Makes one call that no limit can refuse.
    fn edit(&mut self, choices: &mut Choices<'_>) {
        let Self { cx, string, expected, .. } = self;
        let range = range(choices, expected);
        match choices.below(16) {
            0 | 1 => assert_eq!(string.pop(), expected.pop()),
            2 | 3 if range.start < expected.len() => {
                assert_eq!(string.remove(range.start), expected.remove(range.start));
            }
            4 => {
                let len = if choices.one_in(4) { expected.len() + 1 } else { range.end };
                string.truncate(len);
                expected.truncate(len);
            }
            5 => {
                string.clear();
                expected.clear();
            }
            6 | 7 => {
                let unwanted = [character(choices), character(choices)];
                string.retain(|character| !unwanted.contains(&character));
                expected.retain(|character| !unwanted.contains(&character));
            }
            8 | 9 => {
                let (mut ours, mut theirs) = (string.drain(range.clone()), expected.drain(range));
                for _ in 0..choices.below(6) {
                    if choices.one_in(2) {
                        assert_eq!(ours.next(), theirs.next());
                    } else {
                        assert_eq!(ours.next_back(), theirs.next_back());
                    }
                }
                assert!(ours.as_str() == theirs.as_str());
            }
            10 => mem::forget(string.drain(range)),
            11 | 12 => {
                string.shrink_to_fit();
                assert_eq!(string.capacity(), expected.len());
            }
            13 => {
                let bytes = mem::replace(string, collections::String::new_in(cx)).into_bytes();
                *string = collections::String::from_utf8(bytes).unwrap();
            }
            _ => {
                let text = text(choices);
                if text.len() <= range.len() + string.capacity() - string.len() {
                    string.replace_range(range.clone(), &text);
                    expected.replace_range(range, &text);
                }
            }
        }
    }

    /// Makes one call on the writer. The expected bytes change only if it is granted.
    fn write(&mut self, choices: &mut Choices<'_>) -> Result<(), OutOfMemory> {
        let text = text(choices);
        // The cut may fall inside a character, so that the writer holds invalid UTF-8 too.
        let bytes = &text.as_bytes()[..choices.below(text.len() + 1)];
        let outcome = match choices.below(8) {
            0..3 => self.writer.write(bytes).map(|count| assert_eq!(count, bytes.len())),
            3..7 => self.writer.write_all(bytes),
            _ => {
                self.convert_writer(choices);
                return Ok(());
            }
        };
        outcome.map(|()| self.written.extend_from_slice(bytes)).map_err(|error| {
            assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
            error.downcast().unwrap()
        })
    }

    /// Passes the writer's bytes through `from_utf8`, and makes a writer of the first few.
    fn convert_writer(&mut self, choices: &mut Choices<'_>) {
        let bytes = mem::replace(&mut self.writer, Writer::new_in(self.cx)).into_bytes();
        let (mut bytes, error) = match collections::String::from_utf8(bytes) {
            Ok(string) => (string.into_bytes(), None),
            Err(error) => {
                let position = error.utf8_error();
                (error.into_bytes(), Some(position))
            }
        };
        assert_eq!(error, str::from_utf8(&self.written).err());
        let len = choices.size();
        bytes.truncate(len);
        self.written.truncate(len);
        self.writer = Writer::from(bytes);
    }
}

struct Session;

impl WithKind for Session {
    fn run(self, choices: &mut Choices<'_>, kind: impl Kind) {
        let (pool, account) = (Pool::new(), Account::new("model", choices.limit()));
        let cx = Root::builder("model", kind).account(&account).pool(&pool).build().unwrap();
        let (mut pairs, mut fault) = (Pairs::new(&cx), None);
        while !choices.is_done() && cx.held() < 4 << 20 {
            let mut outcome = Ok(());
            match choices.below(32) {
                0..16 => outcome = pairs.grow(choices),
                16..24 => pairs.edit(choices),
                24..30 => outcome = pairs.write(choices),
                30 => account.set_limit(choices.limit()),
                _ => fault = Some(account.fail_nth_request(1 + choices.below(4))),
            }
            assert!(pairs.string.as_bytes() == pairs.expected.as_bytes(), "the strings differ");
            assert!(pairs.writer.as_bytes() == pairs.written, "the written bytes differ");
            assert_eq!(account.used(), cx.held());
            if let Err(error) = outcome {
                let injected = fault.as_ref().is_some_and(|fault| fault.has_fired());
                let reason = error.reason();
                assert!(reason == Reason::Limit || (reason == Reason::Injected && injected));
                assert_eq!((error.requester(), error.refused_by()), ("model", Some("model")));
            }
        }
        drop(pairs);
        #[cfg(feature = "checks")]
        cx.verify();
        drop(cx);
        assert_eq!((account.used(), pool.stats().in_use()), (0, 0));
    }
}
