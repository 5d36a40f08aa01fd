use std::{rc::Rc, thread};

use memctx::{Child, Root};

fn child(child: Child<'static>) {
    thread::spawn(move || drop(child));
}

fn cleanup_that_is_not_send(root: Root) {
    root.alloc_owned(Rc::new(1));
}

fn main() {}
