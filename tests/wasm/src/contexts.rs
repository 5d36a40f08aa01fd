//! Contexts of each kind, and the types that own one.

use std::alloc::Layout;

use memctx::{
    Account, AllocSet, Bump, Family, Generation, Kind, Limit, Owned, Pool, Reason, Root, Slab,
    VecExt,
    allocator_api2::{alloc::Allocator, boxed::Box, vec},
};

type Row = [u64; 8];

fn fills_its_limit_and_gives_all_back(kind: impl Kind) {
    const LIMIT: usize = 1 << 20;
    let account = Account::new("query", Limit::hard(LIMIT));
    let root = Root::builder("rows", kind).account(&account).build().unwrap();

    let mut rows = Vec::new();
    while let Ok(row) = Box::<Row, _>::try_new_in([rows.len() as u64; 8], &root) {
        rows.push(row);
    }
    assert!((LIMIT / 2..=LIMIT).contains(&(rows.len() * size_of::<Row>())), "{}", rows.len());
    assert!(rows.iter().zip(0..).all(|(row, number)| **row == [number; 8]));
    assert!(account.peak() <= LIMIT);
    assert_eq!(account.used(), root.held());
    assert_eq!(root.last_refusal().unwrap().reason(), Reason::Limit);

    drop(rows);
    drop(root);
    assert_eq!((account.used(), Pool::global().stats().in_use()), (0, 0));
}

#[unsafe(no_mangle)]
extern "C" fn an_alloc_set_fills_its_limit_and_gives_all_back() {
    fills_its_limit_and_gives_all_back(AllocSet::new());
}

#[unsafe(no_mangle)]
extern "C" fn a_bump_fills_its_limit_and_gives_all_back() {
    fills_its_limit_and_gives_all_back(Bump::new());
}

#[unsafe(no_mangle)]
extern "C" fn a_generation_fills_its_limit_and_gives_all_back() {
    fills_its_limit_and_gives_all_back(Generation::new());
}

#[unsafe(no_mangle)]
extern "C" fn a_slab_fills_its_limit_and_gives_all_back() {
    fills_its_limit_and_gives_all_back(Slab::new(Layout::new::<Row>()));
}

#[unsafe(no_mangle)]
extern "C" fn a_report_lists_a_child_and_its_bytes() {
    let root = Root::new("plan", AllocSet::new());
    let keys = root.child("keys", Bump::new()).unwrap();
    keys.alloc_slice_copy(&[7u8; 100_000]);

    let report = root.report();
    let [plan, keys] = report.entries() else { panic!("{report}") };
    assert!(keys.held >= 100_000);
    assert_eq!(plan.total, plan.held + keys.held);
    assert!(report.to_string().contains("keys"));
}

#[unsafe(no_mangle)]
extern "C" fn a_shared_context_is_reset_once_its_last_vector_is_gone() {
    let mut memory = Root::new("buffers", AllocSet::new()).into_shared();
    let mut numbers = vec::Vec::new_in(memory.clone());
    (0..100_000u32).for_each(|number| numbers.push(number));
    assert!(numbers.iter().copied().eq(0..100_000));
    assert!(memory.held() >= 400_000 && !memory.try_reset());

    drop(numbers);
    assert!(memory.try_reset() && memory.held() < 100_000);
}

#[unsafe(no_mangle)]
extern "C" fn owned_data_moves_with_its_context() {
    struct Words;
    impl Family for Words {
        type Of<'a, A: Allocator + Copy + 'a> = vec::Vec<&'a str, A>;
    }

    let root = Root::new("words", AllocSet::new());
    let mut words = Owned::<Words>::new(root, |cx| vec::Vec::new_in(cx));
    words.with_mut(|cx, words| words.try_push(cx.try_alloc_str("pear")?)).unwrap();
    Box::new(words).with(|_, words| assert_eq!(words[..], ["pear"]));
}

#[unsafe(no_mangle)]
extern "C" fn a_failed_branch_gives_its_memory_back_and_a_successful_one_keeps_its_text() {
    struct Text;
    impl Family for Text {
        type Of<'a, A: Allocator + Copy + 'a> = &'a str;
    }
    let root = Root::new("parser", Bump::new());
    let format = |width: usize| {
        root.try_branch::<Text, _>(|cx| {
            assert!(cx.allocate(Layout::array::<u8>(isize::MAX as usize).unwrap()).is_err());
            let text = cx.alloc_fmt(format_args!("{:>width$}", 7));
            if width < 10 { Ok(text) } else { Err(()) }
        })
    };
    assert_eq!((format(50_000), root.held()), (Err(()), 512));
    assert_eq!(format(3), Ok("  7"));
}
