//! Reservations in a tree of accounts with limits and floors, against totals computed the slow way.

use memctx::{Account, Limit, Reservation};

use super::Choices;

struct Entry {
    account: Account,
    parent: Option<usize>,
    floor: usize,
    /// The highest total that the model has seen.
    peak: usize,
}

struct Model {
    /// Parents come before their children.
    accounts: Vec<Entry>,
    reservations: Vec<(usize, Reservation)>,
}

impl Model {
    /// Each account's total, had `extra` also been charged and `less` released.
    fn totals(&self, extra: (usize, usize), less: (usize, usize)) -> Vec<usize> {
        let mut totals = vec![0; self.accounts.len()];
        self.reservations.iter().for_each(|(index, held)| totals[*index] += held.size());
        totals[extra.0] += extra.1;
        totals[less.0] -= less.1;
        for (index, entry) in self.accounts.iter().enumerate().rev() {
            if let Some(parent) = entry.parent {
                totals[parent] += totals[index].max(entry.floor);
            }
        }
        totals
    }

    /// The deepest account whose total the change would raise past its hard limit.
    fn refuser(&self, extra: (usize, usize), less: (usize, usize)) -> Option<&str> {
        let totals = self.accounts.iter().map(|entry| &entry.account).zip(self.totals(extra, less));
        let passes = |(account, total): &(&Account, usize)| {
            *total > account.used()
                && account.limit().hard_bytes().is_some_and(|hard| *total > hard)
        };
        totals.rev().find(passes).map(|(account, _)| account.name())
    }

    fn add_account(&mut self, choices: &mut Choices<'_>, parent: usize) {
        let (name, limit) = (self.accounts.len().to_string(), limit(choices));
        let floor = if choices.one_in(3) { choices.below(200) } else { 0 };
        let expected = self.refuser((parent, floor), (0, 0)).map(str::to_owned);
        match self.accounts[parent].account.guaranteed_child(name, limit, floor) {
            Ok(account) => {
                assert_eq!(expected, None);
                self.accounts.push(Entry { account, parent: Some(parent), floor, peak: 0 });
            }
            Err(error) => assert_eq!(error.refused_by(), expected.as_deref()),
        }
    }

    fn set_floor(&mut self, choices: &mut Choices<'_>, index: usize) {
        let floor = if choices.one_in(3) { 0 } else { choices.below(256) };
        let old = std::mem::replace(&mut self.accounts[index].floor, floor);
        let expected = self.refuser((0, 0), (0, 0)).map(str::to_owned);
        let entry = &mut self.accounts[index];
        let error = entry.account.set_floor(floor).err();
        assert_eq!(error.as_ref().and_then(|error| error.refused_by()), expected.as_deref());
        if error.is_some() {
            entry.floor = old;
        }
        assert_eq!(entry.account.floor(), entry.floor);
    }

    fn change_reservation(&mut self, choices: &mut Choices<'_>, target: usize) {
        let Some(last) = self.reservations.len().checked_sub(1) else { return };
        let which = choices.below(last + 1);
        let (owner, size) = (self.reservations[which].0, self.reservations[which].1.size());
        let (bytes, part) = (choices.below(256), choices.below(size + 1));
        match choices.below(8) {
            0..3 => {
                let expected = self.refuser((owner, bytes), (0, 0)).map(str::to_owned);
                assert_eq!(bytes <= self.accounts[owner].account.available(), expected.is_none());
                let error = self.reservations[which].1.try_grow(bytes).err();
                assert_eq!(
                    error.as_ref().and_then(|error| error.refused_by()),
                    expected.as_deref()
                );
            }
            3 => self.reservations[which].1.force_grow(bytes),
            4 => self.reservations[which].1.shrink(part),
            5 => {
                let split = self.reservations[which].1.split(part);
                self.reservations.push((owner, split));
            }
            6 => {
                let fits = self.refuser((target, size), (owner, size)).is_none();
                let moved =
                    self.reservations[which].1.move_to(&self.accounts[target].account).is_ok();
                assert_eq!(moved, fits);
                if moved {
                    self.reservations[which].0 = target;
                }
            }
            _ => drop(self.reservations.swap_remove(which)),
        }
    }

    fn audit(&mut self) {
        let totals = self.totals((0, 0), (0, 0));
        let mut overdrawn = Vec::new();
        for (entry, total) in self.accounts.iter_mut().zip(totals) {
            entry.peak = entry.peak.max(total);
            assert_eq!((entry.account.used(), entry.account.peak()), (total, entry.peak));
            let own = entry.account.limit().hard_bytes().is_some_and(|hard| total > hard);
            overdrawn.push(own || entry.parent.is_some_and(|parent| overdrawn[parent]));
            assert_eq!(entry.account.check().is_err(), overdrawn[overdrawn.len() - 1]);
        }
    }
}

fn limit(choices: &mut Choices<'_>) -> Limit {
    let hard = if choices.one_in(3) { Limit::NONE } else { Limit::hard(8 * choices.below(256)) };
    if choices.one_in(3) { hard.with_soft(4 * choices.below(256)) } else { hard }
}

pub fn run(bytes: &[u8]) {
    let choices = &mut Choices::new(bytes);
    let top = Account::new("0", limit(choices));
    let accounts = vec![Entry { account: top.clone(), parent: None, floor: 0, peak: 0 }];
    let (mut model, mut flags) = (Model { accounts, reservations: Vec::new() }, Vec::new());
    while !choices.is_done() {
        let index = choices.below(model.accounts.len());
        let account = model.accounts[index].account.clone();
        match choices.below(16) {
            0 | 1 if model.accounts.len() < 24 => model.add_account(choices, index),
            2 => account.set_limit(limit(choices)),
            3 if flags.len() < 24 => flags.push(account.spill_flag()),
            4 | 5 if model.reservations.len() < 32 => {
                model.reservations.push((index, account.reservation()));
            }
            6 => model.set_floor(choices, index),
            _ => model.change_reservation(choices, index),
        }
        model.audit();
    }
    assert_eq!(top.report().entries().len(), model.accounts.len());
    drop((model, flags));
    assert_eq!((top.used(), top.report().entries().len()), (0, 1));
}
