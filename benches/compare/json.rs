//! The `json` example's parser, on each allocator.

#[allow(dead_code)] // The values are built and never read.
#[path = "../../examples/json/parser.rs"]
mod parser;

use std::{
    alloc::{GlobalAlloc, Layout},
    hint::black_box,
    mem,
    ptr::NonNull,
};

use memctx::{
    AllocSet, Bump, Context, Family, Kind, Root,
    allocator_api2::alloc::{AllocError, Allocator},
};
use mimalloc::MiMalloc;
use rand::Rng;
use serde_json::json;

use crate::{
    common::{
        contenders::nested_account,
        workloads::{Timer, rng},
    },
    process::{self, Fastest, duration, table_header},
};

const CONTENDERS: [&str; 7] = [
    "`Bump`",
    "`Bump`, in a branch",
    "`AllocSet`",
    "bumpalo, reset",
    "mimalloc",
    "`Bump`, new for each",
    "bumpalo, new for each",
];
/// The records in a document.
const SIZES: [usize; 2] = [4, 20_000];
const MAX_DEPTH: usize = 128;

pub fn report(_: &[String]) {
    let sizes = SIZES.map(|records| bytesize::ByteSize(document(records).len() as u64).to_string());
    table_header(&["Allocator", &sizes[0], &sizes[1], "Peak RSS, for the second"]);
    let [small, large] = SIZES.map(|records| {
        let command = |name| process::command(&["json", name, &records.to_string()]);
        process::best_of(7, &mut CONTENDERS.map(command))
    });
    for ((name, small), large) in CONTENDERS.into_iter().zip(small).zip(large) {
        let (small, large, rss) = (duration(small[0]), duration(large[0]), large[1]);
        println!("| {name} | {small} | {large} | {rss:.0} MiB |");
    }
}

/// An array of records such as a web API sends: short strings, numbers, and a little nesting.
fn document(records: usize) -> String {
    let mut rng = rng();
    let mut word = |most: usize| -> String {
        (0..rng.random_range(1..=most)).map(|_| rng.random_range('a'..='z')).collect()
    };
    let record = |id: usize| {
        let tags: Vec<String> = (0..id % 7).map(|_| word(8)).collect();
        let place = json!({ "city": word(12), "position": [id as f64 / 8.0, -0.5] });
        let note = format!("{}\n\"{}\"", word(60), word(20));
        let (name, open) = (word(16), id.is_multiple_of(2));
        json!({ "id": id, "name": name, "open": open, "tags": tags, "place": place, "note": note })
            .to_string()
    };
    format!("[{}]", (0..records).map(record).collect::<Vec<_>>().join(","))
}

/// mimalloc as the allocator of a collection.
#[derive(Clone, Copy)]
struct Mi;

fn with_size(chunk: *mut u8, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    Ok(NonNull::slice_from_raw_parts(NonNull::new(chunk).ok_or(AllocError)?, layout.size()))
}

// SAFETY: each call goes to mimalloc. A `Vec` asks for no empty chunk, and keeps its alignment.
unsafe impl Allocator for Mi {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as above.
        with_size(unsafe { MiMalloc.alloc(layout) }, layout)
    }

    #[inline]
    unsafe fn deallocate(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the trait's contract.
        unsafe { MiMalloc.dealloc(chunk.as_ptr(), layout) }
    }

    #[inline]
    unsafe fn grow(
        &self,
        chunk: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract, and as above.
        with_size(unsafe { MiMalloc.realloc(chunk.as_ptr(), old, new.size()) }, new)
    }
}

struct Document;

impl Family for Document {
    type Of<'a, A: Allocator + Copy + 'a> = parser::Value<A>;
}

/// An arena frees the values all at once, so they are not dropped.
fn parse_and_leave(text: &str, arena: impl Allocator + Copy) {
    mem::forget(black_box(parser::parse(text, MAX_DEPTH, arena).unwrap()));
}

fn in_scope<K: Kind>(kind: K, parse: impl Fn(&Context<K>)) -> impl FnMut() {
    let mut cx = Root::builder("json", kind).account(&nested_account()).build().unwrap();
    move || cx.scope(&parse)
}

/// The time to parse a document and free it, and the peak resident size.
pub fn child(args: &[String]) -> Vec<f64> {
    let text = &*document(args[1].parse().unwrap());
    let parent = Root::builder("parent", Bump::new()).account(&nested_account()).build().unwrap();
    let mut bump = bumpalo::Bump::new();
    let parse_and_free: &mut dyn FnMut() = match &*args[0] {
        "`Bump`" => &mut in_scope(Bump::new(), |cx| parse_and_leave(text, cx)),
        "`AllocSet`" => &mut in_scope(AllocSet::new(), |cx| parse_and_leave(text, cx)),
        "`Bump`, in a branch" => &mut in_scope(Bump::new(), |cx| {
            let kept = cx.try_branch::<Document, _>(|cx| parser::parse(text, MAX_DEPTH, cx));
            mem::forget(black_box(kept.unwrap()));
        }),
        "`Bump`, new for each" => {
            &mut || parse_and_leave(text, &*parent.child("json", Bump::new()).unwrap())
        }
        "bumpalo, reset" => &mut || {
            parse_and_leave(text, &bump);
            bump.reset();
        },
        "bumpalo, new for each" => &mut || parse_and_leave(text, &bumpalo::Bump::new()),
        _ => &mut || drop(black_box(parser::parse(text, MAX_DEPTH, Mi).unwrap())),
    };
    let (mut timer, repeats) = (Fastest::default(), (1usize << 20).div_ceil(text.len()));
    timer.time(repeats, || (0..repeats).for_each(|_| parse_and_free()));
    vec![timer.nanos, process::peak_rss_mib()]
}
