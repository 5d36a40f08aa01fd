use std::{rc::Rc, thread};

use memctx::{Child, Context, Root};

fn context(context: &Context) {
    thread::scope(|scope| {
        scope.spawn(|| *context.alloc(1));
    });
}

fn child(child: Child<'static>) {
    thread::spawn(move || drop(child));
}

fn cleanup_that_is_not_send(root: Root) {
    root.alloc_owned(Rc::new(1));
}

fn main() {}
