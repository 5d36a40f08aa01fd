//! The contract of Arrow's `MemoryPool`.

use arrow_buffer::{Buffer, MemoryPool, MutableBuffer};
use memctx::{Account, Limit};
use memctx_datafusion::ArrowPool;

use crate::MIB;
use crate::buffer::assert_charged_until_the_last_slice_drops;

#[test]
fn a_claimed_buffer_is_charged_once_until_its_last_slice_drops() {
    let pool = ArrowPool::new(Account::new("batches", Limit::NONE));
    let buffer = Buffer::from_vec(vec![1_u8; 8 * MIB]);
    for offset in 0..1000 {
        buffer.slice(offset).claim(&pool);
    }
    assert_eq!(pool.used(), 8 * MIB);
    assert_charged_until_the_last_slice_drops(buffer, pool.account());
}

#[test]
fn a_claim_passes_the_limit_and_leaves_less_than_nothing_available() {
    let server = Account::new("server", Limit::hard(1000));
    let pool = ArrowPool::new(server.child("batches", Limit::hard(5000)));
    let _sibling = server.reserve(400).unwrap();
    assert_eq!((pool.capacity(), pool.used(), pool.available()), (1000, 0, 600));

    let mut claim = pool.reserve(900);
    assert_eq!((claim.size(), pool.used(), pool.available()), (900, 900, -300));
    assert!(pool.account().check().is_err());

    claim.resize(600);
    assert_eq!((claim.size(), pool.available()), (600, 0));
    assert!(pool.account().check().is_ok());
}

#[test]
fn without_a_limit_what_is_available_does_not_wrap() {
    let pool = ArrowPool::new(Account::new("batches", Limit::NONE));
    assert_eq!(pool.capacity(), usize::MAX);
    assert!(pool.available() > isize::MAX / 4);
}

#[test]
fn the_charge_follows_a_buffer_as_it_is_resized_and_claimed_elsewhere() {
    let [scan, sort] = ["scan", "sort"].map(|name| ArrowPool::new(Account::new(name, Limit::NONE)));
    let mut builder = MutableBuffer::with_capacity(1024);
    builder.claim(&scan);
    builder.extend_from_slice(&[7_u8; 4096]);
    assert_eq!(scan.used(), builder.capacity());

    builder.truncate(128);
    builder.shrink_to_fit();
    assert_eq!(scan.used(), 128);

    let buffer = Buffer::from(builder);
    buffer.claim(&sort);
    assert_eq!((scan.used(), sort.used()), (0, 128));
}

#[test]
fn a_buffer_that_is_refilled_is_charged_in_full_if_it_is_claimed_after_freezing() {
    let account = Account::new("batches", Limit::NONE);
    let mut buffer = arrow_buffer::MutableBuffer::from_len_zeroed(8 << 20);
    buffer.clear();
    buffer.extend_zeros(8 << 20);
    let frozen = Buffer::from(buffer);
    frozen.claim(&ArrowPool::new(account.clone()));
    assert_eq!(account.used(), 8 << 20);
}
