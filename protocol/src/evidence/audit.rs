//! Checks that a journal's events are in order, and that what it allowed fits what it recorded as allowed.

use std::collections::{BTreeMap, HashMap};

use super::*;
use crate::{
    endpoint::{Endpoint, Path},
    manifest::Authority,
    text::Name,
    units::Usd,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("it is out of order")]
    Order,
    #[error("it is in format {0}, which this openchia does not know")]
    Format(u32),
    #[error("it grants authority that no approval of this package covers")]
    Unapproved,
    #[error("it allows a request that its rule or the operator's hosts do not")]
    Rule,
    #[error("it goes past a budget of `{0}`")]
    Budget(Name),
    #[error("it goes past the run's budget")]
    RunBudget,
    #[error("its estimate or its decision is not what the Episode's functions give")]
    Decision,
    #[error("it hands on what its type does not declare")]
    Handoff,
}

#[derive(Default)]
pub struct Audit {
    started: Option<Started>,
    allowed_hosts: Vec<Endpoint>,
    /// Each sandbox's place among the accounts. All starts of one Episode share one.
    sandboxes: HashMap<String, Option<Name>>,
    accounts: BTreeMap<Option<Name>, Account>,
    episodes: super::audit_episodes::Episodes,
    open: HashMap<u64, Open>,
    last_exchange: u64,
    total: Spend,
    ended: Option<Ending>,
}

struct Account {
    authority: Authority,
    requests: BTreeMap<Name, u64>,
    spend: BTreeMap<Name, Spend>,
}

struct Open {
    may_succeed: bool,
    slot: Option<Name>,
    reserved: Option<Charge>,
    sizes: Option<Sizes>,
}

/// The most that a rule allows each way.
struct Sizes {
    rule: Name,
    request: u64,
    response: u64,
}

impl Audit {
    /// The first and last events, once both have been seen.
    pub fn bounds(&self) -> Option<(&Started, &Ending)> {
        self.started.as_ref().zip(self.ended.as_ref())
    }

    pub fn check(&mut self, record: &Record) -> Result<(), Misfit> {
        let Some(started) = &self.started else { return self.begin(&record.event) };
        match (&record.event, &record.sandbox) {
            (_, name) if self.ended.is_some() || name.as_ref().is_some_and(|name| self.episodes.is_over(name)) => {
                return Err(Misfit::Order);
            }
            (Event::Reconfigured(config), None) => self.allowed_hosts.clone_from(&config.allowed_hosts),
            (Event::Ended(ending), None) if self.open.is_empty() || ending.status == Status::Interrupted => {
                self.ended = Some(ending.clone());
            }
            (Event::Launched(launched), Some(name)) if !self.sandboxes.contains_key(name) => {
                let approved = started.approval.as_ref().is_some_and(|approval| approval.package == started.package);
                if (!approved || started.replay_of().is_some()) && !launched.authority.is_empty() {
                    return Err(Misfit::Unapproved);
                }
                let episode = self.episodes.local_id(name).cloned();
                let account = self.accounts.entry(episode.clone()).or_insert_with(|| {
                    let Carried { requests, spend, .. } =
                        started.carried().map(|it| it.of(episode.as_ref())).unwrap_or_default();
                    Account { authority: launched.authority.clone(), requests, spend }
                });
                if account.authority != launched.authority {
                    return Err(Misfit::Unapproved);
                }
                self.sandboxes.insert(name.clone(), episode);
            }
            (
                event @ (Event::Began(_)
                | Event::Unit(_)
                | Event::Artifact(_)
                | Event::Rejected(_)
                | Event::Returned(_)
                | Event::Paused(_)),
                Some(name),
            ) => {
                return self.episodes.check(name, event, started.carried().is_some());
            }
            // A child that is taken over from an earlier run has no sandbox.
            (Event::Output(_) | Event::Changes(_), Some(name)) if self.episodes.local_id(name).is_some() => {}
            (Event::Output(_) | Event::Changes(_), None) if started.workspace.is_some() => {}
            (Event::Request(request), Some(name))
                if request.allowed && request.kind != Kind::Local && self.episodes.was_told_to_stop(name) =>
            {
                return Err(Misfit::Rule);
            }
            (Event::Request(request), _)
                if request.replayed.is_some() && (request.allowed || started.predecessor.is_none()) =>
            {
                return Err(Misfit::Rule);
            }
            (event, Some(name)) => return self.check_in_sandbox(name, event, started.budget_usd),
            _ => return Err(Misfit::Order),
        }
        Ok(())
    }

    fn begin(&mut self, event: &Event) -> Result<(), Misfit> {
        let Event::Started(started) = event else { return Err(Misfit::Order) };
        if started.format != FORMAT {
            return Err(Misfit::Format(started.format));
        }
        self.allowed_hosts.clone_from(&started.config.allowed_hosts);
        self.total = started.carried().map(Carried::total).unwrap_or_default();
        self.started = Some(Started::clone(started));
        Ok(())
    }

    fn check_in_sandbox(&mut self, name: &str, event: &Event, budget: Option<Usd>) -> Result<(), Misfit> {
        let sandbox =
            self.sandboxes.get(name).and_then(|episode| self.accounts.get_mut(episode)).ok_or(Misfit::Order)?;
        match event {
            Event::Request(request) if request.exchange == self.last_exchange + 1 => {
                self.last_exchange = request.exchange;
                self.open.insert(request.exchange, sandbox.admit(request, &self.allowed_hosts)?);
            }
            Event::Upload(upload) => {
                let open = self.open.get(&upload.exchange).ok_or(Misfit::Order)?;
                if let Some(sizes) = open.sizes.as_ref().filter(|sizes| upload.body.bytes > sizes.request) {
                    return Err(Misfit::Budget(sizes.rule.clone()));
                }
            }
            Event::Attempt(attempt) => {
                let Some(Open { slot: Some(slot), reserved: reserved @ None, .. }) =
                    self.open.get_mut(&attempt.exchange)
                else {
                    return Err(Misfit::Order);
                };
                *reserved = Some(attempt.reserved);
                self.total.reserve(attempt.reserved);
                sandbox.reserve(slot, attempt.reserved)?;
                if !fits_usd(attempt.reserved, &self.total, budget) {
                    return Err(Misfit::RunBudget);
                }
            }
            Event::Settlement(settlement) => {
                let open = self.open.get_mut(&settlement.exchange).ok_or(Misfit::Order)?;
                let (slot, reserved) = open.slot.clone().zip(open.reserved.take()).ok_or(Misfit::Order)?;
                self.total.settle(reserved, settlement);
                sandbox.spend.entry(slot).or_default().settle(reserved, settlement);
            }
            Event::Response(response) => {
                let open = self.open.remove(&response.exchange).ok_or(Misfit::Order)?;
                if !open.may_succeed && response.outcome == Outcome::Ok {
                    return Err(Misfit::Rule);
                }
                // A failure's body is openchia's own explanation.
                if let Some(Sizes { rule, response: most, .. }) = open.sizes
                    && response.outcome == Outcome::Ok
                    && response.body.bytes > most
                {
                    return Err(Misfit::Budget(rule));
                }
            }
            Event::Changes(_)
            | Event::Result(_)
            | Event::Log { .. }
            | Event::Output(_)
            | Event::Skipped { .. }
            | Event::Exited(_) => {}
            _ => return Err(Misfit::Order),
        }
        Ok(())
    }
}

/// A free attempt always fits, and one without a price fits no cap.
fn fits_usd(reserved: Charge, spend: &Spend, cap: Option<Usd>) -> bool {
    reserved.tokens == 0 || cap.is_none() || (reserved.usd.is_some() && spend.usd <= cap)
}

impl Account {
    fn admit(&mut self, request: &Request, allowed_hosts: &[Endpoint]) -> Result<Open, Misfit> {
        let mut open = Open {
            may_succeed: request.allowed || request.replayed.is_some(),
            slot: None,
            reserved: None,
            sizes: None,
        };
        if !request.allowed || request.kind == Kind::Local {
            return Ok(open);
        }
        let name = request.rule.as_ref().ok_or(Misfit::Rule)?;
        let within_budget = if request.kind == Kind::Model {
            let slot = self.authority.models.get(name).ok_or(Misfit::Rule)?;
            let spend = self.spend.entry(name.clone()).or_default();
            spend.calls += u64::from(request.is_metered());
            open.slot = Some(name.clone());
            spend.calls <= slot.max_calls
        } else {
            let rule = self.authority.rules.iter().find(|rule| rule.name == *name).ok_or(Misfit::Rule)?;
            let endpoint: Endpoint = request.host.parse().map_err(|_| Misfit::Rule)?;
            let path = Path::parse(&request.path).map_err(|_| Misfit::Rule)?;
            rule.fit(&request.method, &endpoint, &path).map_err(|_| Misfit::Rule)?;
            if !allowed_hosts.contains(&endpoint) || request.credential != rule.credential {
                return Err(Misfit::Rule);
            }
            let count = self.requests.entry(name.clone()).or_default();
            *count += 1;
            open.sizes = Some(Sizes {
                rule: name.clone(),
                request: rule.max_request_bytes.0,
                response: rule.max_response_bytes.0,
            });
            *count <= rule.max_requests && request.body.is_none_or(|body| body.bytes <= rule.max_request_bytes.0)
        };
        if within_budget { Ok(open) } else { Err(Misfit::Budget(name.clone())) }
    }

    fn reserve(&mut self, name: &Name, reserved: Charge) -> Result<(), Misfit> {
        let slot = self.authority.models.get(name).ok_or(Misfit::Rule)?;
        let spend = self.spend.entry(name.clone()).or_default();
        spend.reserve(reserved);
        let fits = (reserved.tokens == 0 || spend.tokens <= slot.max_tokens) && fits_usd(reserved, spend, slot.max_usd);
        if fits { Ok(()) } else { Err(Misfit::Budget(name.clone())) }
    }
}
