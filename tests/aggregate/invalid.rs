//! A bad query or batch is refused with an error that names the fault, and nothing is changed.

use memctx::{
    Account, Limit,
    aggregate::{
        Error,
        columns::{Accumulator, Batch, Bitmap, Column, Custom, Function, GroupBy, Invalid, Type},
    },
};

use crate::batches::{BATCH_ROWS, borrowed, pull_states, push_partial, sorted_lines};

#[track_caller]
fn invalid<T: std::fmt::Debug>(result: Result<T, Error>) -> Invalid {
    match result {
        Err(Error::Invalid(invalid)) => invalid,
        other => panic!("{other:?} is not a refusal"),
    }
}

/// Why no kind of operator can be built for `query`.
#[track_caller]
fn refusal_of_query(query: GroupBy) -> Invalid {
    let parent = Account::new("query", Limit::NONE);
    let refusal = invalid(query.builder().parent(&parent).build());
    assert_eq!(invalid(query.builder().parent(&parent).build_partial()), refusal);
    assert_eq!(invalid(query.merge_states().builder().parent(&parent).build()), refusal);
    assert_eq!(parent.used(), 0);
    refusal
}

#[test]
fn a_query_cannot_name_a_column_that_it_lacks() {
    let query = || GroupBy::new([Type::I64]);
    let (input, filter) = (Function::sum(1), Function::sum(0).filter(1));
    for query in [query().key(1), query().aggregate(input), query().aggregate(filter)] {
        let refusal = refusal_of_query(query);
        assert!(matches!(refusal, Invalid::NoSuchColumn { column: 1, .. }), "{refusal}");
    }
}

#[test]
fn a_query_cannot_use_a_column_for_what_its_type_cannot_do() {
    let list = Type::List(Box::new(Type::I64));
    let query = |second: &Type| GroupBy::new([Type::I64, second.clone()]);
    for found in [&list, &Type::Opaque] {
        let refusal = refusal_of_query(query(found).key(1));
        assert!(matches!(refusal, Invalid::Unsupported { column: 1, purpose: "a key", .. }));
    }
    for (function, unfit) in [
        (Function::sum(1), Type::Bytes),
        (Function::compensated_sum(1), Type::Bool),
        (Function::mean(1), Type::Bytes),
        (Function::variance(1), Type::Opaque),
        (Function::min(1), list.clone()),
        (Function::list(1), list.clone()),
        (Function::count_distinct(1), Type::Opaque),
        (Function::concat(1, ""), Type::I64),
        (Function::sum(0).filter(1), Type::U8),
    ] {
        let refusal = refusal_of_query(query(&unfit).aggregate(function));
        let is_named =
            matches!(&refusal, Invalid::Unsupported { column: 1, found, .. } if *found == unfit);
        assert!(is_named, "{refusal}");
    }
}

/// A function whose states the operator cannot see, and which fails as soon as it is used.
struct Unusable;

impl Custom for Unusable {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::Opaque]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        Err(Error::Custom("it cannot start".into()))
    }
}

#[test]
fn opaque_states_can_be_given_out_but_not_spilled() -> Result<(), Error> {
    let query = GroupBy::new([Type::I64]).aggregate(Function::custom(Unusable, [0]));
    let refusal = invalid(query.builder().build());
    assert!(matches!(refusal, Invalid::Unsupported { found: Type::Opaque, .. }), "{refusal}");
    query.builder().build_partial().map(drop)
}

#[test]
fn the_error_of_a_custom_function_is_final_unlike_a_refusal() -> Result<(), Error> {
    let query = GroupBy::new([Type::I64]).aggregate(Function::custom(Unusable, [0]));
    let (mut partial, batch) = (query.builder().build_partial()?, [Column::new(&[1i64])]);
    assert!(matches!(partial.push(&batch, 0), Err(Error::Custom(_))));
    assert!(matches!(partial.push(&batch, 0), Err(Error::Failed)));
    assert!(matches!(partial.next_batch(1), Err(Error::Failed)));
    Ok(())
}

/// Why a batch is refused by a query over integers and text.
///
/// The batch is pushed between two good ones, to both kinds of operator, and must leave no trace.
#[track_caller]
fn refusal_of_batch(bad: &[Column<'_>]) -> Invalid {
    let query = GroupBy::new([Type::I64, Type::Bytes]).key(1).aggregate(Function::sum(0));
    let query = query.aggregate(Function::count_distinct(0));
    let good = [Column::new(&[1i64, 2]), Column::strs(&["a", "a"])];

    let mut whole = query.builder().build().unwrap();
    whole.push(&good).unwrap();
    let refusal = invalid(whole.push(bad));
    whole.push(&good).unwrap();
    assert_eq!(whole.stats().rows(), 4);
    assert_eq!(sorted_lines(whole.finish()).unwrap(), ["'a', 6, 2"]);

    let mut partial = query.builder().build_partial().unwrap();
    let mut last = query.merge_states().builder().build().unwrap();
    let mut merge = |states: &Batch| last.push(&borrowed(states.columns()));
    push_partial(&mut partial, &good, &mut merge).unwrap();
    assert_eq!(invalid(partial.push(bad, 0)), refusal);
    push_partial(&mut partial, &good, &mut merge).unwrap();
    partial.flush();
    pull_states(&mut partial, &mut merge).unwrap();
    assert_eq!(sorted_lines(last.finish()).unwrap(), ["'a', 6, 2"]);
    refusal
}

/// As [`refusal_of_batch`], for a batch whose integers are good.
#[track_caller]
fn refusal_of_text(text: Column<'_>) -> Invalid {
    refusal_of_batch(&[Column::new(&vec![9i64; text.len()]), text])
}

#[test]
fn a_batch_needs_the_columns_of_the_query() {
    let (integers, text) = (Column::new(&[9i64, 9]), Column::strs(&["b", "b"]));
    assert!(matches!(refusal_of_batch(&[]), Invalid::ColumnCount { expected: 2, found: 0, .. }));
    assert!(matches!(
        refusal_of_batch(&[integers, text, text]),
        Invalid::ColumnCount { expected: 2, found: 3, .. }
    ));
    assert!(matches!(
        refusal_of_batch(&[integers, text.slice(0..1)]),
        Invalid::Length { column: 1, expected: 2, found: 1, .. }
    ));
    assert!(matches!(
        refusal_of_batch(&[Column::new(&[9u64, 9]), text]),
        Invalid::Type { column: 0, expected: Type::I64, found: Type::U64, .. }
    ));
    assert!(matches!(
        refusal_of_text(Column::dictionary(&[0u8], &integers)),
        Invalid::Type { column: 1, expected: Type::Bytes, found: Type::I64, .. }
    ));
}

#[test]
fn a_bitmap_needs_a_bit_for_each_row() {
    for offset in [7, 9, usize::MAX] {
        let text = Column::strs(&["b", "b"]).with_validity(Bitmap::new(&[0xff], offset));
        for text in [text, Column::dictionary(&[0u8, 1], &text)] {
            assert!(matches!(refusal_of_text(text), Invalid::Bitmap { column: 1, .. }));
        }
    }
}

/// A view of a string that lies in a buffer.
fn view(len: u32, buffer: u32, offset: u32) -> [u8; 16] {
    [len, 0, buffer, offset].map(u32::to_le_bytes).as_flattened().try_into().unwrap()
}

#[test]
fn offsets_and_views_must_stay_within_their_data() {
    let data = &[b'b'; 20][..];
    let refuses = |text: Column<'_>| {
        assert!(matches!(refusal_of_text(text), Invalid::Offsets { column: 1, .. }));
    };
    for offsets in [[0, 9, 8], [0, 9, 21], [-1, 0, 9], [0, 99, 9]] {
        refuses(Column::bytes(&offsets, data));
        refuses(Column::large_bytes(&offsets.map(i64::from), data));
        refuses(Column::dictionary(&[0u8, 1], &Column::bytes(&offsets, data)));
    }
    for bad in [view(21, 0, 0), view(13, 1, 0), view(13, 0, 8), view(u32::MAX, 0, u32::MAX)] {
        refuses(Column::views(&[view(20, 0, 0), bad], &[data]));
    }
}

#[test]
fn a_code_must_be_in_its_dictionary() {
    let words = Column::strs(&["b", "c"]);
    let mut bad_at_the_end = vec![0u16; BATCH_ROWS];
    bad_at_the_end.push(2);
    for text in [
        Column::dictionary(&bad_at_the_end, &words),
        Column::dictionary(&[0i8, -1], &words),
        Column::dictionary(&[1u128 << 64], &words),
        Column::dictionary(&[0.0], &words),
    ] {
        assert!(matches!(refusal_of_text(text), Invalid::Codes { column: 1, .. }));
    }
}

#[test]
fn the_code_or_view_of_a_null_may_be_anything() -> Result<(), Error> {
    let query = GroupBy::new([Type::Bytes]).key(0).aggregate(Function::list(0));
    let mut aggregator = query.aggregate(Function::count_distinct(0)).builder().build()?;
    let (words, views) = (Column::strs(&["b"]), [view(99, 99, 99)]);
    for text in [Column::dictionary(&[-1i32], &words), Column::views(&views, &[])] {
        aggregator.push(&[text.with_validity(Bitmap::new(&[0], 0))])?;
    }
    assert_eq!(sorted_lines(aggregator.finish())?, ["NULL, [NULL, NULL], 0"]);
    Ok(())
}

#[test]
fn states_are_checked_as_any_other_batch() -> Result<(), Error> {
    let query = GroupBy::new([Type::I64]).aggregate(Function::list(0));
    let (mut last, items) = (query.merge_states().builder().build()?, Column::new(&[1i64, 2]));
    assert!(matches!(invalid(last.push(&[items])), Invalid::Type { column: 0, .. }));
    let too_long = Column::lists(&[0, 3], &items);
    assert!(matches!(invalid(last.push(&[too_long])), Invalid::Offsets { column: 0, .. }));
    last.push(&[Column::lists(&[0, 2], &items)])?;
    assert_eq!(sorted_lines(last.finish())?, ["[1, 2]"]);
    Ok(())
}
