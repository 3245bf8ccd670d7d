//! Reserve the worst case, then settle. No call starts unless its worst case fits every budget.

use std::{collections::HashMap, fmt, sync::Mutex};

use openchia_protocol::{
    evidence::{Charge, Spend},
    manifest::Slot,
    text::Name,
    units::Usd,
};
use serde::Serialize;
use tokio::sync::Notify;

use super::price::cost;
use crate::lock;

/// Tokens, or billionths of a dollar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account {
    pub spent: u64,
    /// Reserved by calls in flight.
    pub held: u64,
}

impl Account {
    fn hold(&mut self, amount: u64) {
        self.held = self.held.saturating_add(amount);
    }

    fn settle(&mut self, held: u64, spent: u64) {
        *self = Self { held: self.held.saturating_sub(held), spent: self.spent.saturating_add(spent) };
    }

    pub(super) fn settle_usd(&mut self, reserved: Charge, charged: Charge) {
        self.settle(nanos(reserved), nanos(charged));
    }

    fn left(&self, cap: u64) -> u64 {
        cap.saturating_sub(self.spent).saturating_sub(self.held)
    }
}

fn nanos(charge: Charge) -> u64 {
    charge.usd.unwrap_or_default().0
}

/// The worst case of one attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// Whether it counts against `max_calls`. A fallback's attempt does not count again.
    pub is_new_call: bool,
    /// It only counts tokens.
    pub is_free: bool,
    pub input_tokens: u64,
    pub output_cap: u64,
    /// Below this cap no useful answer fits.
    pub least_output_cap: u64,
    pub choices: u64,
    /// For a million tokens of input and of output.
    pub rates: Option<(u64, u64)>,
}

/// Counting tokens costs nothing, and still must not go on for ever.
const FREE_CALLS_PER_CALL: u64 = 10;

/// A token budget is a money budget in which every token costs one.
const TOKEN_RATES: (u64, u64) = (1_000_000, 1_000_000);

impl Demand {
    fn cost(&self, cap: u64, rates: (u64, u64)) -> u64 {
        cost(&[(self.input_tokens, rates.0), (cap.saturating_mul(self.choices), rates.1)])
    }

    /// The highest cap whose worst case fits in `room`.
    fn fit(&self, room: u64, rates: (u64, u64)) -> Option<u64> {
        let for_output =
            (u128::from(room) * 1_000_000).checked_sub(u128::from(self.input_tokens) * u128::from(rates.0))?;
        let cap = for_output.checked_div(u128::from(self.choices) * u128::from(rates.1)).unwrap_or(u128::MAX);
        Some(cap.min(self.output_cap.into()) as u64).filter(|cap| *cap >= self.least_output_cap)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Granted {
        output_cap: u64,
        reserved: Charge,
    },
    /// It would fit but for calls in flight.
    Wait,
    Exhausted(Budget),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Budget {
    Calls(u64),
    Tokens(u64),
    SlotUsd(Usd),
    RunUsd(Usd),
    DayUsd(Usd),
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Calls(most) => write!(f, "its budget of {most} calls: raise `max_calls` in openchia.yaml"),
            Self::Tokens(most) => write!(f, "its budget of {most} tokens: raise `max_tokens` in openchia.yaml"),
            Self::SlotUsd(most) => write!(f, "its budget of ${most}: raise `max_usd` in openchia.yaml"),
            Self::RunUsd(most) => write!(f, "the run's budget of ${most}: raise --budget"),
            Self::DayUsd(most) => {
                write!(f, "the daily budget of ${most}: raise openchia.max_usd_per_day in config.yaml")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct SlotAccounts {
    calls: u64,
    free_calls: u64,
    tokens: Account,
    usd: Account,
}

#[derive(Default)]
struct Accounts {
    run: Account,
    slots: HashMap<(String, Name), SlotAccounts>,
}

impl Accounts {
    fn of(&mut self, account: &str, slot: &Name) -> (&mut Account, &mut SlotAccounts) {
        (&mut self.run, self.slots.entry((account.into(), slot.clone())).or_default())
    }
}

#[derive(Serialize)]
pub(crate) struct Left {
    calls: u64,
    tokens: u64,
    usd: Option<Usd>,
}

/// The accounts under one budget.
pub(crate) struct Books {
    pub budget: Option<Usd>,
    pub settled: Notify,
    accounts: Mutex<Accounts>,
}

impl Books {
    pub fn new(budget: Option<Usd>) -> Self {
        Self { budget, settled: Notify::new(), accounts: Mutex::default() }
    }

    pub fn reserve(
        &self,
        account: &str,
        (name, slot): (&Name, &Slot),
        demand: &Demand,
        day: Option<(&mut Account, Usd)>,
    ) -> Decision {
        let mut accounts = lock(&self.accounts);
        let (run, own) = accounts.of(account, name);
        let is_out_of_free_calls = demand.is_free && own.free_calls / FREE_CALLS_PER_CALL >= slot.max_calls;
        if is_out_of_free_calls || (demand.is_new_call && own.calls >= slot.max_calls) {
            return Decision::Exhausted(Budget::Calls(slot.max_calls));
        }
        let in_usd =
            |account: Account, cap: Usd, budget: fn(Usd) -> Budget| (account, cap.0, demand.rates, budget(cap));
        let limits = [
            Some((own.tokens, slot.max_tokens, Some(TOKEN_RATES), Budget::Tokens(slot.max_tokens))),
            slot.max_usd.map(|cap| in_usd(own.usd, cap, Budget::SlotUsd)),
            self.budget.map(|cap| in_usd(*run, cap, Budget::RunUsd)),
            day.as_ref().map(|(account, cap)| in_usd(**account, *cap, Budget::DayUsd)),
        ];

        let (mut alone, mut now) = (demand.output_cap, Some(demand.output_cap));
        for (account, cap, rates, budget) in limits.into_iter().flatten() {
            // A provider that overran its cap can have taken an account past the budget.
            let fit = |taken: u64| demand.fit(cap.checked_sub(taken)?, rates?);
            let Some(fits_alone) = fit(account.spent) else { return Decision::Exhausted(budget) };
            alone = alone.min(fits_alone);
            now = now.min(fit(account.spent.saturating_add(account.held)));
        }
        if now != Some(alone) {
            return Decision::Wait;
        }

        let reserved = Charge {
            tokens: demand.cost(alone, TOKEN_RATES),
            usd: demand.rates.map(|rates| Usd(demand.cost(alone, rates))),
        };
        own.calls += u64::from(demand.is_new_call);
        own.free_calls += u64::from(demand.is_free);
        own.tokens.hold(reserved.tokens);
        [&mut own.usd, run]
            .into_iter()
            .chain(day.map(|(account, _)| account))
            .for_each(|account| account.hold(nanos(reserved)));
        Decision::Granted { output_cap: alone, reserved }
    }

    pub fn settle(&self, account: &str, slot: &Name, reserved: Charge, charged: Charge) {
        let mut accounts = lock(&self.accounts);
        let (run, own) = accounts.of(account, slot);
        own.tokens.settle(reserved.tokens, charged.tokens);
        own.usd.settle_usd(reserved, charged);
        run.settle_usd(reserved, charged);
        self.settled.notify_waiters();
    }

    pub fn carry(&self, account: &str, slot: &Name, spend: &Spend) {
        let mut accounts = lock(&self.accounts);
        let (_, own) = accounts.of(account, slot);
        own.calls += spend.calls;
        own.tokens.settle(0, spend.tokens);
        own.usd.settle(0, spend.usd.unwrap_or_default().0);
    }

    pub fn charge(&self, spent: Usd) {
        lock(&self.accounts).run.settle(0, spent.0);
    }

    pub fn left(&self, account: &str, name: &Name, slot: &Slot) -> Left {
        let own = *lock(&self.accounts).of(account, name).1;
        let usd = slot.max_usd.map(|cap| Usd(own.usd.left(cap.0)));
        Left { calls: slot.max_calls.saturating_sub(own.calls), tokens: own.tokens.left(slot.max_tokens), usd }
    }

    pub fn left_for_run(&self) -> Option<Usd> {
        self.budget.map(|cap| Usd(lock(&self.accounts).run.left(cap.0)))
    }
}

#[cfg(test)]
mod tests;
