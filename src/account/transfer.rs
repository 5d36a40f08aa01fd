//! Moving a charge between two accounts, so that their common ancestors see only the difference.
//!
//! What the source would release above is *borrowed* first: it is taken out of each cover on the way,
//! while the totals stay as they are. That pays for the target. Only then is the source released, so a
//! move that is refused has only to put the covers back.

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

/// The most loans that a transfer records without allocating. A larger value costs stack space. The exact value is arbitrary.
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

/// Takes up to `most` bytes out of the cover of `node`, and leaves it its floor and its metered bytes.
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

/// Charges the accounts from `target` up to `common`, out of `funds`: bytes that `common` is charged
/// and no account below it. If they are too few, `common` is charged the rest.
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

/// Releases the accounts from `source` up to `common`. Returns what that frees beyond the loans.
fn release_source(source: &AccountNode, common: &AccountNode, bytes: usize, loans: &Loans<'_>) -> usize {
    let mut loans = loans.iter().peekable();
    let (mut amount, mut spent) = (bytes, bytes);
    for node in source.chain_below(common) {
        if !node.lower(amount).is_covered {
            continue;
        }
        amount = node.withdraw_surplus();
        if let Some(&(_, loan)) = loans.next_if(|(lender, _)| ptr::eq(*lender, node)) {
            (amount, spent) = (amount + loan, loan);
        } else if amount < spent && node.charge_above(spent - amount, Mode::Overdraft).is_ok() {
            // Another thread has given the account its first floor during the move, and counted bytes
            // towards it that the target has now. They exist twice, so they are charged twice.
            amount = spent;
        }
    }
    amount - spent
}
