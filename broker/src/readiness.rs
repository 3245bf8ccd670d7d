//! Whether the operator's settings can serve what a package asks for. Admission and each request ask alike.

use openchia_protocol::{
    endpoint::Endpoint,
    manifest::{Authority, Slot},
    rule::Rule,
    text::Name,
    units::Usd,
};

use crate::settings::{Route, Settings, Source};

#[derive(Debug, thiserror::Error)]
pub enum Unready {
    #[error("{0} is not one of the operator's hosts: add \"{0}\" to openchia.egress.allowed_hosts in config.yaml")]
    Host(Endpoint),
    #[error("the credential `{0}` is not set up: add it under openchia.egress.credentials in config.yaml")]
    Credential(Name),
    #[error("the credential `{0}` may not be sent to {1}: add \"{1}\" to its `hosts` in config.yaml")]
    CredentialHost(Name, Endpoint),
    #[error("the credential `{0}` pays for model calls, which a rule would not meter: use a slot under `models`")]
    MeteredCredential(Name),
    #[error(
        "the model slot `{0}` has no route: add openchia.models.{0} to config.yaml, or run `openchia init --config`"
    )]
    Route(Name),
    #[error(
        "the route `{0}` has no price, so a dollar cap cannot hold: add `price` to openchia.models.{0} in config.yaml"
    )]
    Price(Name),
}

pub(crate) fn check_host(settings: &Settings, rule: &Rule) -> Result<(), Unready> {
    let endpoint = rule.endpoint();
    if settings.egress.allowed_hosts.contains(&endpoint) { Ok(()) } else { Err(Unready::Host(endpoint)) }
}

pub(crate) fn check_credential(settings: &Settings, rule: &Rule) -> Result<(), Unready> {
    let Some(name) = &rule.credential else { return Ok(()) };
    let credential = settings.egress.credentials.get(name).ok_or_else(|| Unready::Credential(name.clone()))?;
    if !credential.hosts.contains(&rule.endpoint()) {
        return Err(Unready::CredentialHost(name.clone(), rule.endpoint()));
    }
    if settings.models.values().any(|route| route.credential.as_ref() == Some(name)) {
        return Err(Unready::MeteredCredential(name.clone()));
    }
    Ok(())
}

pub(crate) fn check_price(
    settings: &Settings,
    slot: &Slot,
    budget: Option<Usd>,
    route: (&Name, &Route),
) -> Result<(), Unready> {
    let capped = slot.max_usd.or(budget).or(settings.max_usd_per_day).is_some();
    if capped && route.1.price.is_none() { Err(Unready::Price(route.0.clone())) } else { Ok(()) }
}

/// Everything that stands between this authority and these settings.
pub fn check_authority(settings: &Settings, authority: &Authority, budget: Option<Usd>) -> Vec<Unready> {
    let rules = authority.rules.iter().flat_map(|rule| [check_host(settings, rule), check_credential(settings, rule)]);
    let slots = authority.models.iter().map(|(name, slot)| match settings.models.contains_key(name) {
        true => settings.routes_for(name).try_for_each(|route| check_price(settings, slot, budget, route)),
        false => Err(Unready::Route(name.clone())),
    });
    rules.chain(slots).filter_map(Result::err).collect()
}

impl Settings {
    /// The credentials that this authority's requests may carry.
    pub fn credentials_for<'a>(&'a self, authority: &'a Authority) -> impl Iterator<Item = &'a Name> {
        let rules = authority.rules.iter().filter(|rule| check_host(self, rule).is_ok()).map(|rule| &rule.credential);
        let routes = authority.models.keys().flat_map(|slot| self.routes_for(slot)).map(|(_, route)| &route.credential);
        let proxy = self.egress.proxy.iter().filter(|_| !authority.is_empty()).map(|proxy| &proxy.credential);
        rules.chain(routes).chain(proxy).flatten()
    }

    pub fn credential_files(&self) -> impl Iterator<Item = &std::path::Path> {
        self.egress.credentials.values().filter_map(|credential| match &credential.source {
            Source::File(path) => Some(path.as_path()),
            _ => None,
        })
    }
}
