//! Moving a charge between two accounts, so that their common ancestors see only the difference.
//!
//! A transfer has three phases:
//!
//! 1. The bytes that the source would release upwards are *borrowed*: they are removed from each
//!    cover between the source and the common ancestor, while the totals stay as they are.
//! 2. The target is charged, and the borrowed bytes are the funds that pay for it.
//! 3. The source is released. Since that comes last, a refused transfer has only to restore the
//!    covers.

use std::ptr;

use smallvec::SmallVec;

use super::{
    Denial, Mode,
    charge::{Plan, commit, conclude},
    fault,
    node::AccountNode,
};
use crate::sync::Ordering::SeqCst;

/// Moves a charge of `bytes` from `source` to `target`. On failure it stays with `source`.
pub(super) fn transfer<'a>(
    source: &'a AccountNode,
    target: &'a AccountNode,
    bytes: usize,
) -> Result<(), Denial<'a>> {
    let Some(common) = common_ancestor(source, target) else {
        target.charge(bytes, Mode::Strict, || Ok(()))?;
        source.release(bytes);
        return Ok(());
    };

    let (mut loans, mut borrowed) = (Loans::new(), bytes);
    for node in source.chain_below(common).filter(|node| node.total().is_covered) {
        borrowed = borrow(node, borrowed);
        loans.push((node, borrowed));
    }
    let mut funds = borrowed;
    let outcome = charge_target(target, common, bytes, &mut funds);
    if outcome.is_ok() {
        common.release(funds + release_source(source, common, bytes, &loans));
    } else {
        loans.iter().for_each(|&(node, loan)| node.deposit(loan));
        loans.iter().for_each(|(node, _)| node.pass_on_surplus());
        common.release(funds - borrowed);
    }
    source.serve_waiters();
    outcome
}

/// The most loans that a transfer records without allocating. A larger value costs stack space. The
/// exact value is arbitrary.
const INLINE_LOANS: usize = 4;

/// The accounts with a cover between the source and the common ancestor, and what each lent.
type Loans<'a> = SmallVec<[(&'a AccountNode, usize); INLINE_LOANS]>;

fn common_ancestor<'a>(mut a: &'a AccountNode, mut b: &'a AccountNode) -> Option<&'a AccountNode> {
    while !ptr::eq(a, b) {
        let deeper = if a.depth >= b.depth { &mut a } else { &mut b };
        *deeper = deeper.above()?;
    }
    Some(a)
}

/// Removes up to `most` bytes from the cover of `node`, and returns how many. The cover keeps
/// enough for the floor and the metered bytes.
fn borrow(node: &AccountNode, most: usize) -> usize {
    loop {
        let (cover, least) = (node.cover.load(SeqCst), || node.least_cover());
        let wanted = cover.saturating_sub(least()).min(most);
        let taken = node.withdraw(cover, cover - wanted, least);
        if taken > 0 || wanted == 0 {
            return taken;
        }
    }
}

/// Charges the accounts from `target` up to, but not including, `common`. It pays with `funds`,
/// which are bytes charged to `common` but to no account below it. If the funds are too small,
/// `common` is charged the rest.
fn charge_target<'a>(
    target: &'a AccountNode,
    common: &'a AccountNode,
    bytes: usize,
    funds: &mut usize,
) -> Result<(), Denial<'a>> {
    if ptr::eq(target, common) && *funds == bytes {
        *funds = 0;
        return Ok(());
    }
    fault::count_request(target, bytes, Mode::Strict)?;
    let (mut plan, mut has_recalled) = (Plan::new(), false);
    loop {
        plan.clear();
        let needed = match target.plan(bytes, Mode::Strict, Some(common), &mut plan) {
            Ok(needed) => needed,
            Err(_) if !std::mem::replace(&mut has_recalled, true) && common.recall_leases() => {
                continue;
            }
            Err(denial) => return Err(denial.of_charge(target, bytes)),
        };
        if needed > *funds {
            common.charge(needed - *funds, Mode::Strict, || Ok(()))?;
            *funds = needed;
        }
        let (is_done, returned) = commit(&mut plan, needed, Mode::Strict, Some(common));
        *funds = *funds - needed + returned;
        if is_done {
            conclude(&plan);
            return Ok(());
        }
    }
}

/// Releases the accounts from `source` up to, but not including, `common`. Returns the bytes that
/// this frees beyond the loans, which the caller must release from `common`.
fn release_source(
    source: &AccountNode,
    common: &AccountNode,
    bytes: usize,
    loans: &Loans<'_>,
) -> usize {
    let mut loans = loans.iter().peekable();
    // `amount` is what the next account up must release. `spent` is the part of it that has already
    // been handed over as the target's funds: the last loan, or all `bytes` while no cover has been
    // passed.
    let (mut amount, mut spent) = (bytes, bytes);
    for node in source.chain_below(common) {
        if !node.lower(amount).is_covered {
            continue;
        }
        amount = node.withdraw_surplus();
        if let Some(&(_, loan)) = loans.next_if(|(lender, _)| ptr::eq(*lender, node)) {
            (amount, spent) = (amount + loan, loan);
        } else if amount < spent && node.charge_above(spent - amount, Mode::Overdraft).is_ok() {
            // Another thread gave this account its first floor during the transfer, and counted
            // towards that floor bytes that now belong to the target. Both sides need those bytes,
            // so they are charged a second time.
            amount = spent;
        }
    }
    amount - spent
}
