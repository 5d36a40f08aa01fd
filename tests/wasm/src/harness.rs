//! Keeps a panic's message where `run.mjs` can read it after the trap, since the target has no
//! standard error. Exports whose names start with `harness_` are not tests.

use std::{panic, sync::OnceLock};

static MESSAGE: OnceLock<String> = OnceLock::new();

fn message() -> &'static str {
    MESSAGE.get().map_or("", String::as_str)
}

#[unsafe(no_mangle)]
extern "C" fn harness_start() {
    panic::set_hook(Box::new(|panic| _ = MESSAGE.set(panic.to_string())));
}

#[unsafe(no_mangle)]
extern "C" fn harness_message() -> *const u8 {
    message().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn harness_message_len() -> usize {
    message().len()
}
