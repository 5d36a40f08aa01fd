use std::rc::Rc;

use memctx::allocator_api2::{alloc::Allocator, vec::Vec};
use memctx::{Context, Family, Owned, Root};

struct Bytes;
impl Family for Bytes {
    type Of<'a, A: Allocator + Copy + 'a> = Vec<u8, A>;
}

struct Counted;
impl Family for Counted {
    type Of<'a, A: Allocator + Copy + 'a> = Rc<u8>;
}

fn foreign_context_goes_in(root: Root, leaked: &'static Context) {
    Owned::<Bytes>::new(root, |_| Vec::new_in(leaked));
}

fn data_is_not_send(owned: Owned<Counted>) {
    std::thread::spawn(move || drop(owned));
}

fn main() {}
