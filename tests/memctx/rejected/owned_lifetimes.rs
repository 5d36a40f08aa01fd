use memctx::allocator_api2::{alloc::Allocator, vec::Vec};
use memctx::{Context, Family, Owned, Root};

struct Words;
impl Family for Words {
    type Of<'a, A: Allocator + Copy + 'a> = Vec<&'a str, A>;
}

fn part_outlives_the_whole(words: Owned<Words>) -> usize {
    let first: &str = words.with(|_, words| words[0]);
    drop(words);
    first.len()
}

fn short_borrow_goes_in(mut words: Owned<Words>, word: &str) {
    words.with_mut(|_, words| words.push(word));
}

fn data_is_swapped(mut a: Owned<Words>, mut b: Owned<Words>) {
    a.with_mut(|_, a| b.with_mut(|_, b| std::mem::swap(a, b)));
}

fn arena_escapes_its_construction(root: Root) {
    let mut escaped: Option<&Context> = None;
    Owned::<Words>::new(root, |cx| {
        escaped = Some(*cx);
        Vec::new_in(cx)
    });
}

fn main() {}
