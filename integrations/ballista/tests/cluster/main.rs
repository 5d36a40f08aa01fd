//! Real scheduler and executor processes on 127.0.0.1, driven through Ballista's own client.

mod answers;
mod binary;
mod failures;
mod library;
#[path = "../local/mod.rs"]
mod local;
mod support;

#[test]
#[ignore = "the other tests run this as a process of their cluster"]
fn stock_process() {
    local::stock::serve_if_asked();
}
