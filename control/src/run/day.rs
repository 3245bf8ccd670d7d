//! What all runs together have spent today, by UTC, and what their calls in flight have reserved.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use jiff::{Timestamp, civil::Date, tz::Offset};
use nix::unistd::{User, geteuid};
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

/// Where the count is kept for all of this user's homes. No variable has a say in it.
fn shared_folder() -> io::Result<PathBuf> {
    let user = User::from_uid(geteuid())?
        .ok_or_else(|| io::Error::other("this user has no home folder to count spending in"))?;
    Ok(user.dir.join(".local/state/openchia"))
}

pub fn update(home: &Home, is_shared: bool, run: &str, change: &mut dyn FnMut(&mut Account)) -> io::Result<()> {
    let folder = if is_shared { shared_folder()? } else { home.data.clone() };
    let (file, guard) = (folder.join("spending.json"), open_log(&folder.join("spending.lock"))?);
    guard.lock()?;
    let before: Day =
        if_present(fs::read(&file))?.map(|bytes| Versioned::decode(&bytes)).transpose()?.unwrap_or_default();
    let mut day = before.clone();
    let today = Offset::UTC.to_datetime(Timestamp::now()).date();
    if day.date < today {
        (day.date, day.spent) = (today, Usd(0));
    }
    // Nobody will settle for a run that died, so its reservations stand. So do those of another home's runs.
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
