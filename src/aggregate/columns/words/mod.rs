//! States of a fixed size. Those of one group lie side by side in a row of words, which start as zeroes.

mod kernels;
mod lanes;
mod layout;
mod lookahead;
mod packing;
mod ranks;
pub(super) mod readers;
mod streaks;
mod tile;

pub(super) use self::{
    kernels::StateOp,
    layout::WordLayout,
    packing::{pack, packed_size, unpack},
    readers::{Counter, IntegerSum, Reader},
    streaks::streak_len,
    tile::LONG_STREAK,
};
