//! A pattern for users' own targets: one limited context, reset for each input.
#![no_main]

use std::cell::RefCell;

use memctx::{Account, AllocSet, Context, Limit, OutOfMemory, Root, allocator_api2::vec::Vec};

thread_local! {
    static MEMORY: RefCell<Root> = {
        let account = Account::new("input", Limit::hard(1 << 20));
        RefCell::new(Root::builder("decode", AllocSet::new()).account(&account).build().unwrap())
    };
}

/// The code under test: run-length decoding, which a short input can make very large.
fn decode<'a>(cx: &'a Context, input: &[u8]) -> Result<Vec<u8, &'a Context>, OutOfMemory> {
    let mut output = Vec::new_in(cx);
    for &[byte, low, high] in input.as_chunks().0 {
        let run = usize::from(u16::from_le_bytes([low, high]));
        output.try_reserve(run)?;
        output.resize(output.len() + run, byte);
    }
    Ok(output)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    MEMORY.with_borrow_mut(|root| {
        root.scope(|cx| match decode(cx, input) {
            Ok(output) => assert!(output.len() < 1 << 20),
            Err(error) => assert_eq!(error.refused_by(), Some("input")),
        })
    });
});
