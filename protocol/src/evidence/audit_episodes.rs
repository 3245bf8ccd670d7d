//! Recomputes every estimate and decision of a journal's Episodes, and checks each handoff against its type.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Began, Event, Misfit, Returned, Unit};
use crate::{
    episode::{End, HandoffType, Tally, UnitOutcome},
    text::Name,
};

#[derive(Default)]
pub(super) struct Episodes {
    live: HashMap<String, Live>,
    /// Children that have returned, with their parent and whether they succeeded, until they are its unit.
    returned: HashMap<String, (Option<String>, bool)>,
    names: BTreeSet<String>,
    /// All starts of one Episode have one contract.
    identities: BTreeMap<Name, crate::Digest>,
}

struct Live {
    local_id: Name,
    parent: Option<String>,
    returns: HandoffType,
    tally: Tally,
}

impl Episodes {
    pub fn local_id(&self, sandbox: &str) -> Option<&Name> {
        self.live.get(sandbox).map(|live| &live.local_id)
    }

    pub fn is_over(&self, sandbox: &str) -> bool {
        self.names.contains(sandbox) && !self.live.contains_key(sandbox)
    }

    pub fn was_told_to_stop(&self, sandbox: &str) -> bool {
        self.live.get(sandbox).is_some_and(|live| live.tally.end.is_some())
    }

    pub fn check(&mut self, sandbox: &str, event: &Event, may_reuse: bool) -> Result<(), Misfit> {
        match event {
            Event::Began(began) => self.begin(sandbox, began),
            Event::Unit(unit) => self.unit(sandbox, unit),
            Event::Returned(returned) => self.finish(sandbox, returned, may_reuse),
            _ => self.live.contains_key(sandbox).then_some(()).ok_or(Misfit::Order),
        }
    }

    fn begin(&mut self, sandbox: &str, began: &Began) -> Result<(), Misfit> {
        let has_place = began.parent.as_ref().map_or(self.names.is_empty(), |parent| self.live.contains_key(parent));
        if !has_place || !self.names.insert(sandbox.into()) {
            return Err(Misfit::Order);
        }
        if began.method.check().is_err()
            || *self.identities.entry(began.local_id.clone()).or_insert(began.identity) != began.identity
        {
            return Err(Misfit::Decision);
        }
        let Began { local_id, parent, returns, method, .. } = began.clone();
        self.live.insert(sandbox.into(), Live { local_id, parent, returns, tally: Tally::new(method) });
        began.receives.admits(&began.handoff).then_some(()).ok_or(Misfit::Handoff)
    }

    fn unit(&mut self, sandbox: &str, unit: &Unit) -> Result<(), Misfit> {
        let tally = &mut self.live.get_mut(sandbox).ok_or(Misfit::Order)?.tally;
        let is_due = match &unit.child {
            // One that was under way may still come in after the stop.
            Some(child) => {
                self.returned.remove(child) == Some((Some(sandbox.into()), unit.outcome == UnitOutcome::Observed))
            }
            None => tally.end.is_none(),
        };
        if !is_due
            || tally.units >= tally.method.max_units
            || unit.ids.keys().any(|column| !tally.method.columns.contains(column))
        {
            return Err(Misfit::Order);
        }
        (tally.add(unit.outcome, &unit.ids) == unit.judgement).then_some(()).ok_or(Misfit::Decision)
    }

    fn finish(&mut self, sandbox: &str, returned: &Returned, may_reuse: bool) -> Result<(), Misfit> {
        let Live { parent, returns, tally, .. } = self.live.remove(sandbox).ok_or(Misfit::Order)?;
        let claimed = Some(returned.end).filter(|end| matches!(end, End::YieldStop | End::BoundHit));
        let follows = match returned.reused {
            Some(_) => may_reuse && tally.units == 0,
            None => claimed == tally.end && returned.units == tally.units && returned.distinct == tally.distinct(),
        };
        if !follows {
            return Err(Misfit::Decision);
        }
        self.returned.insert(sandbox.into(), (parent, returned.handoff.is_some()));
        returned.handoff.iter().all(|handoff| returns.admits(handoff)).then_some(()).ok_or(Misfit::Handoff)
    }
}
