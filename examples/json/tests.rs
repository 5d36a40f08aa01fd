use std::io::{self, Read};

use clap::Parser;

use super::{Input, Options, run};

/// The output, and the messages.
fn json(input: impl Read, arguments: &[&str]) -> (String, Vec<String>) {
    let options = Options::parse_from(["json"].iter().chain(arguments));
    let (mut output, mut messages) = (vec![], vec![]);
    let complain = &mut |message: &str| messages.push(message.to_owned());
    if let Err(error) = run(&options, Input(input, 0), &mut output, complain) {
        messages.push(error.to_string());
    }
    (String::from_utf8(output).unwrap(), messages)
}

fn failure(input: impl Read, arguments: &[&str]) -> String {
    let (output, messages) = json(input, arguments);
    assert_eq!((&*output, messages.len()), ("", 1), "{messages:?}");
    messages.concat()
}

const SAMPLE: &str = r#"{ "id": -12.5e1, "tags": ["é\n\u00e9\ud83d\ude00\"", "", [], {}],
    "more": [true, false, null, 0, 12345678901234567890] }"#;

#[test]
fn a_document_is_printed_without_its_white_space() {
    let expected = r#"{"id":-12.5e1,"tags":["é\né😀\"","",[],{}],"more":[true,false,null,0,12345678901234567890]}"#;
    let as_saved_on_windows = format!("\u{FEFF}{}\r\n", SAMPLE.replace('\n', "\r\n"));
    for input in [SAMPLE, &as_saved_on_windows] {
        assert_eq!(json(input.as_bytes(), &[]), (format!("{expected}\n"), vec![]));
    }
}

#[test]
fn damaged_documents_are_accepted_exactly_when_serde_json_accepts_them() {
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
    let (original, mut rng) = (Vec::from_iter(SAMPLE.chars()), fastrand::Rng::with_seed(1));
    for _ in 0..3000 {
        let mut damaged = original.clone();
        let (at, from) = (rng.usize(0..damaged.len()), rng.usize(0..damaged.len()));
        match rng.usize(0..3) {
            0 => damaged[at] = original[from],
            1 => _ = damaged.remove(at),
            _ => damaged.truncate(at),
        }
        let text = String::from_iter(damaged);
        let (output, messages) = json(text.as_bytes(), &[]);
        // serde_json also refuses a number beyond the range of a float, which is valid JSON.
        if !is_out_of_range(&text) {
            assert_eq!(messages.is_empty(), parse(&text).is_some(), "{text}: {messages:?}");
            assert_eq!(parse(&output), parse(&text));
        }
    }
}

fn is_out_of_range(text: &str) -> bool {
    let outcome = serde_json::from_str::<serde_json::Value>(text);
    outcome.is_err_and(|error| error.to_string().contains("out of range"))
}

#[test]
fn an_error_names_its_place_and_its_cause() {
    assert_eq!(failure("[1,\n \"é\" 2]".as_bytes(), &[]), "line 2, column 6: expected `,` or `]`");
    assert!(failure(&b"\xFF\xFE[\0]\0"[..], &[]).starts_with("the input is not UTF-8"));
}

#[test]
fn input_that_is_too_deep_is_refused_before_the_stack_overflows() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(json(nested(1000).as_bytes(), &["--max-depth=1000"]).1.is_empty());
    let message = failure(nested(1_000_000).as_bytes(), &[]);
    assert_eq!(message, "line 1, column 129: too deep: more than 128 levels of nesting");
}

#[test]
fn input_that_is_too_large_is_refused_whether_its_text_or_its_values_pass_the_limit() {
    assert!(failure(io::repeat(b' '), &["--memory=1MiB"]).starts_with("too large: out of memory"));
    let many = format!("[{}0]", "0,".repeat(50_000));
    let message = failure(many.as_bytes(), &["--memory=1MiB"]);
    assert!(message.contains("too large") && message.contains("limit of 1048576"), "{message}");
}

#[test]
fn a_line_that_fails_leaves_its_memory_to_the_next() {
    let (fits, unfinished) =
        (format!("[{}0]", "0,".repeat(2000)), format!("[{}", "0,".repeat(2000)));
    let input = format!("{}\n{fits}\n", format!("{unfinished}\n").repeat(20));
    let (output, messages) = json(input.as_bytes(), &["--memory=1MiB", "--lines"]);
    assert_eq!((output, messages.len()), (fits + "\n", 20));
    assert_eq!(messages[19], "line 20, column 4002: expected a value");
}
