//! What all runs together have spent today, by UTC, and what their calls in flight have reserved.

use std::{collections::BTreeMap, fs, io};

use jiff::{Timestamp, civil::Date, tz::Offset};
use openchia_broker::model::budget::Account;
use openchia_protocol::units::Usd;
use serde::{Deserialize, Serialize};

use crate::{
    home::{Home, Versioned, if_present, open_log, write_whole},
    store::live::is_live,
};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Day {
    date: Date,
    spent: Usd,
    held_by_run: BTreeMap<String, Usd>,
}

pub fn update(home: &Home, run: &str, change: &mut dyn FnMut(&mut Account)) -> io::Result<()> {
    let (file, guard) = (home.data.join("spending.json"), open_log(&home.data.join("spending.lock"))?);
    guard.lock()?;
    let before: Day =
        if_present(fs::read(&file))?.map(|bytes| Versioned::decode(&bytes)).transpose()?.unwrap_or_default();
    let mut day = before.clone();
    let today = Offset::UTC.to_datetime(Timestamp::now()).date();
    if day.date < today {
        (day.date, day.spent) = (today, Usd(0));
    }
    // Nobody will settle for a run that died, so its reservations stand.
    for (_, held) in
        day.held_by_run.extract_if(.., |holder, _| holder != run && is_live(home, holder).is_ok_and(|live| !live))
    {
        day.spent.0 += held.0;
    }

    let own = day.held_by_run.remove(run).unwrap_or_default().0;
    let others: u64 = day.held_by_run.values().map(|held| held.0).sum();
    let mut account = Account { spent: day.spent.0, held: own + others };
    change(&mut account);
    day.spent = Usd(account.spent);
    day.held_by_run.extend((account.held > others).then(|| (run.into(), Usd(account.held - others))));
    if day == before { Ok(()) } else { write_whole(&file, &Versioned::encode(day), 0o600).map_err(io::Error::other) }
}
