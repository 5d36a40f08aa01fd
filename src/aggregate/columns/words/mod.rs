//! States of a fixed size, such as counts, sums and minimums of numbers.
//!
//! All such states of one group lie side by side in a *row of words*, where a word is a `u64`. A
//! table keeps its rows end to end in one vector, so the row of group `g` starts at `g * width`.
//! Every state starts as zeroes. Throughout this folder, `at` is the index of a state in its row.
//!
//! [`WordLayout::update`] adds a slice of input, one *tile* of up to 256 rows at a time. The
//! commonest states are *lanes*, several of which are updated in one loop over the tile. Each other
//! state has a loop of its own, called a *fold*. If the tile has long *streaks* of rows with the
//! same group, each streak is added as a whole.
//!
//! Each file imports only those listed before it.
//!
//! | File | Holds |
//! |---|---|
//! | [`tile`] | The size of a tile, and the groups that its rows go to |
//! | [`ranks`] | The form in which a minimum or a maximum is kept |
//! | [`kernels`] | The operations on states, with their folds and merges |
//! | [`streaks`] | Finding streaks, and adding them to lanes |
//! | [`lanes`] | The loops that update several states at once |
//! | [`lookahead`] | The addresses that those loops prefetch |
//! | [`readers`] | From rows of words to arrays of output |
//! | [`packing`] | From a row of words to the bytes in a record, and back |
//! | [`layout`] | [`WordLayout`], which places the states and drives the loops |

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
