//! Arrow buffers over a context's memory.

use std::thread;

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer, i256};
use datafusion::arrow::array::Int64Array;
use datafusion::arrow::compute::sum;
use memctx::allocator_api2::vec::Vec as VecIn;
use memctx::{Account, AllocSet, Limit, Root, Shared};
use memctx_datafusion::into_buffer;

use crate::MIB;

fn context(account: &Account) -> Shared<AllocSet> {
    let root = Root::builder("columns", AllocSet::new()).account(account);
    root.build().unwrap().into_shared()
}

/// Cuts a buffer of ones into 1,000 slices, and drops them on four threads.
pub fn assert_charged_until_the_last_slice_drops(buffer: Buffer, account: &Account) {
    let (charged, length) = (account.used(), buffer.len() / 1000);
    let mut slices: Vec<_> =
        (0..1000).map(|n| buffer.slice_with_length(n * length, length)).collect();
    drop(buffer);
    let last = slices.pop().unwrap();

    thread::scope(|scope| {
        while !slices.is_empty() {
            let share = slices.split_off(slices.len().saturating_sub(250));
            scope.spawn(move || {
                for slice in share {
                    assert_eq!((slice[0], slice[length - 1]), (1, 1));
                    drop(slice);
                    assert_eq!(account.used(), charged);
                }
            });
        }
    });
    assert_eq!(account.used(), charged);
    thread::spawn(|| drop(last)).join().unwrap();
    assert_eq!(account.used(), 0);
}

#[test]
fn a_buffer_is_charged_until_its_last_slice_drops() {
    let account = Account::new("scan", Limit::NONE);
    let mut values = VecIn::new_in(context(&account));
    values.resize(8 * MIB, 1_u8);

    let buffer = into_buffer(values);
    assert!((8 * MIB..8 * MIB + 8192).contains(&account.used()));
    assert_charged_until_the_last_slice_drops(buffer, &account);
}

#[test]
fn arrow_computes_on_the_vectors_own_memory() {
    let mut values = VecIn::new_in(context(&Account::new("scan", Limit::NONE)));
    values.extend(1..=1000_i64);
    let address = values.as_ptr();

    let array = Int64Array::new(into_buffer(values).into(), None);
    assert_eq!(array.values().as_ptr(), address);
    assert_eq!(sum(&array), Some(500_500));
}

#[test]
fn buffers_of_any_length_are_aligned_for_their_type() {
    fn round_trip<T: ArrowNativeType>(shared: &Shared<AllocSet>, value: T) {
        for length in [0, 1, 3, 100_000] {
            let mut values = VecIn::with_capacity_in(length * 2, shared.clone());
            values.resize(length, value);
            // This conversion panics if the buffer is misaligned.
            let typed = ScalarBuffer::<T>::from(into_buffer(values));
            assert_eq!(typed, vec![value; length]);
        }
    }
    let shared = context(&Account::new("scan", Limit::NONE));
    round_trip(&shared, 1_u8);
    round_trip(&shared, 2.5_f64);
    round_trip(&shared, -3_i128);
    round_trip(&shared, i256::MAX);
}

#[test]
fn a_buffer_keeps_its_context_from_being_reset_and_arrow_from_reallocating_it() {
    let account = Account::new("scan", Limit::hard(MIB));
    let mut shared = context(&account);
    let mut values = VecIn::new_in(shared.overdraft());
    values.resize(2 * MIB, 1_u8);

    let buffer = into_buffer(values).into_mutable().unwrap_err();
    let buffer = buffer.into_vec::<u8>().unwrap_err();
    assert!(!shared.try_reset());
    assert!(account.check().is_err());

    drop(buffer);
    assert!(account.check().is_ok());
    assert!(shared.try_reset());
}
