//! Lays the user's config under the system's, so that it can only take away.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf};

use openchia_broker::settings::{Egress, Proxy, Route, Settings, endpoint_of};
use openchia_protocol::{
    endpoint::Endpoint,
    keywords,
    limits::{Ceiling, SomeLimits},
    policy,
    text::Name,
};
use serde::Serialize;

use super::{FLOOR, HostSettings, Kubernetes, Registries, layer::Layer};

keywords!(Origin, "an origin" { BuiltIn = "built-in", System = "system", User = "user" });

/// One effective value.
#[derive(Debug, Serialize)]
pub struct Setting {
    pub key: String,
    pub value: String,
    pub origin: Origin,
    /// What the user's config says, where that would have widened a layer above it.
    pub overruled: Option<String>,
}

struct Narrower<'a>(Option<&'a mut Vec<Setting>>);

fn joined(items: impl IntoIterator<Item: Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

impl Narrower<'_> {
    /// The texts are of the system's value, the user's and the effective one.
    fn note(&mut self, key: impl Display, default: impl Display, texts: impl FnOnce() -> [Option<String>; 3]) {
        let Some(settings) = &mut self.0 else { return };
        let [system, user, value] = texts();
        let origin = match &value {
            None => Origin::BuiltIn,
            Some(_) if value == user && value != system => Origin::User,
            Some(_) if system.is_some() => Origin::System,
            Some(_) => Origin::BuiltIn,
        };
        let overruled = user.filter(|user| Some(user) != value.as_ref());
        settings.push(Setting { key: key.to_string(), value: value.unwrap_or(default.to_string()), origin, overruled });
    }

    fn value<T: Clone + Display>(
        &mut self,
        key: &str,
        default: impl Display,
        (system, user): (Option<T>, Option<T>),
        narrower: fn(T, T) -> T,
    ) -> Option<T> {
        let value = system.iter().chain(&user).cloned().reduce(narrower);
        self.note(key, default, || [&system, &user, &value].map(|value| value.as_ref().map(T::to_string)));
        value
    }

    /// Either layer can turn it on, and neither can turn it off.
    fn demand(&mut self, key: &str, layers: (Option<bool>, Option<bool>)) -> bool {
        self.value(key, false, layers, bool::max).unwrap_or(false)
    }

    fn shown_list<T: Clone + PartialEq>(
        &mut self,
        key: &str,
        default: impl Display,
        (system, user): (Option<Vec<T>>, Option<Vec<T>>),
        show: fn(&T) -> String,
    ) -> Option<Vec<T>> {
        let value = match (&system, &user) {
            (Some(system), Some(user)) => Some(user.iter().filter(|item| system.contains(item)).cloned().collect()),
            _ => system.clone().or(user.clone()),
        };
        self.note(key, default, || [&system, &user, &value].map(|list| Some(joined(list.as_ref()?.iter().map(show)))));
        value
    }

    fn list<T: Clone + PartialEq + Display>(
        &mut self,
        key: &str,
        default: impl Display,
        layers: (Option<Vec<T>>, Option<Vec<T>>),
    ) -> Option<Vec<T>> {
        self.shown_list(key, default, layers, T::to_string)
    }

    fn paths(&mut self, key: &str, layers: (Option<Vec<PathBuf>>, Option<Vec<PathBuf>>)) -> Vec<PathBuf> {
        self.shown_list(key, "[]", layers, |path| path.display().to_string()).unwrap_or_default()
    }

    /// The system's stands. The user's counts only in its absence, and only if `allowed`.
    fn choice<T: Clone>(
        &mut self,
        key: impl Display,
        (system, user): (Option<T>, Option<T>),
        allowed: impl Fn(&T) -> bool,
        show: fn(&T) -> String,
    ) -> Option<T> {
        let value = system.clone().or(user.clone().filter(allowed));
        self.note(key, "none", || [&system, &user, &value].map(|value| value.as_ref().map(show)));
        value
    }

    fn map<T: Clone>(
        &mut self,
        key: &str,
        (system, user): (BTreeMap<Name, T>, BTreeMap<Name, T>),
        allowed: impl Fn(&T) -> bool,
        show: fn(&T) -> String,
    ) -> BTreeMap<Name, T> {
        let names = system.keys().chain(user.keys().filter(|name| !system.contains_key(*name)));
        let chosen = names.filter_map(|name| {
            let layers = (system.get(name).cloned(), user.get(name).cloned());
            Some((name.clone(), self.choice(format_args!("{key}.{name}"), layers, &allowed, show)?))
        });
        chosen.collect()
    }

    /// Each key that the system sets stands.
    fn kubernetes(&mut self, system: Kubernetes, user: Kubernetes) -> Kubernetes {
        macro_rules! key {
            ($key:ident, $default:expr, $show:expr) => {{
                let layers =
                    [system.$key, user.$key].map(|value| (value != Kubernetes::default().$key).then_some(value));
                let value = layers[0].clone().or(layers[1].clone());
                let texts = || [&layers[0], &layers[1], &value].map(|value| value.clone().map($show));
                self.note(concat!("kubernetes.", stringify!($key)), $default, texts);
                value.unwrap_or_default()
            }};
        }
        fn one(value: Option<impl Display>) -> String {
            value.iter().map(ToString::to_string).collect()
        }
        Kubernetes {
            context: key!(context, "the kubeconfig's current one", one),
            namespace: key!(namespace, "the context's", one),
            node_selector: key!(node_selector, "[]", |it| joined(
                it.iter().map(|(key, value)| format!("{key}={value}"))
            )),
            tolerations: key!(tolerations, "[]", |it| joined(it.iter().map(|it| it.key.as_deref().unwrap_or("any")))),
            image_pull_secrets: key!(image_pull_secrets, "[]", joined),
            runtime_class: key!(runtime_class, "none", one),
            seccomp_profile: key!(seccomp_profile, "none", one),
            cpu_request_percent: key!(cpu_request_percent, Kubernetes::default().cpu_request_percent(), one),
            start_timeout: key!(start_timeout, Kubernetes::default().start_timeout(), one),
        }
    }

    fn limits(&mut self, system: SomeLimits, user: SomeLimits) -> SomeLimits {
        let value = system.lowest(&user);
        for ceiling in Ceiling::ALL.iter().copied() {
            let texts = || [system, user, value].map(|limits| limits.describe(ceiling));
            self.note(format_args!("limits.{ceiling}"), "what a package is approved for", texts);
        }
        value
    }
}

pub fn effective(system: Option<Layer>, user: Layer, trace: Option<&mut Vec<Setting>>) -> (HostSettings, Settings) {
    let (mut narrow, is_managed, system) = (Narrower(trace), system.is_some(), system.unwrap_or_default());
    macro_rules! both {
        ($($field:ident).+) => { (system.$($field).+, user.$($field).+) };
    }
    // A route or a proxy needs no entry in `allowed_hosts`, and so would be a way around the system's.
    let reachable = system.egress.allowed_hosts.clone();
    let is_reachable = |endpoint: Endpoint| reachable.as_ref().is_none_or(|hosts| hosts.contains(&endpoint));
    let landlock = policy::words(FLOOR, "landlock_abi").collect::<String>();
    let clients = "what the user's own client is set up for";

    let host = HostSettings {
        day_is_shared: system.max_usd_per_day.is_some(),
        limits: narrow.limits(system.limits, user.limits),
        max_pause: narrow.value("max_pause", super::DEFAULT_PAUSE, both!(max_pause), Ord::min),
        runtimes: narrow.paths("runtimes", both!(runtimes)),
        require_approval: narrow.demand("require_approval", both!(require_approval)),
        require_cgroups: narrow.demand("require_cgroups", both!(require_cgroups)),
        require_checks: narrow.demand("require_checks", both!(require_checks)),
        pin_runtime: narrow.demand("pin_runtime", both!(pin_runtime)),
        digests_only: narrow.demand("digests_only", both!(digests_only)),
        forbids_unreviewed: narrow.value("allow_unreviewed", true, both!(allow_unreviewed), bool::min) == Some(false),
        allows_agent_fetches: narrow.value("allow_agent_fetches", false, both!(allow_agent_fetches), bool::min)
            == Some(true),
        forbids_fetching: false,
        approvers: narrow.list("approvers", "whoever can write to the home", both!(approvers)),
        approvals_required: narrow
            .value("approvals_required", 1, both!(approvals_required), Ord::max)
            .map_or(1, |count| count.get() as usize),
        min_landlock_abi: {
            let floor = landlock.parse().expect("the policy has a number");
            let (system, user) = both!(min_landlock_abi);
            let value = system.max(user).filter(|abi| *abi >= floor);
            narrow.note("min_landlock_abi", floor, || [system, user, value].map(|abi| Some(abi?.to_string())));
            value.unwrap_or(floor)
        },
        // Another worker could report protections that it does not apply.
        worker: narrow.choice("worker", both!(worker), |_| !is_managed, |path| path.display().to_string()),
        worker_builder: narrow.choice("worker_builder", both!(worker_builder), |_| !is_managed, String::clone),
        signing_key: narrow.choice("signing_key", both!(signing_key), |_| true, Name::to_string),
        trusted_keys: narrow.paths("trusted_keys", both!(trusted_keys)),
        kubernetes: narrow.kubernetes(system.kubernetes, user.kubernetes),
        registries: Registries {
            images: narrow.list("registries.images", "the large public ones", both!(registries.images)),
            pypi: narrow.list("registries.pypi", clients, both!(registries.pypi)),
            npm: narrow.list("registries.npm", clients, both!(registries.npm)),
            downloads: narrow.list("registries.downloads", "[]", both!(registries.downloads)).unwrap_or_default(),
            credentials: narrow.list("registries.credentials", "[]", both!(registries.credentials)).unwrap_or_default(),
        },
    };

    let (usual, has_own_routes) = (Egress::default(), system.models.is_some());
    let egress = Egress {
        allowed_hosts: narrow.list("egress.allowed_hosts", "[]", both!(egress.allowed_hosts)).unwrap_or_default(),
        private_hosts: narrow.list("egress.private_hosts", "[]", both!(egress.private_hosts)).unwrap_or_default(),
        ca_files: narrow.paths("egress.ca_files", both!(egress.ca_files)),
        credentials: narrow.map(
            "egress.credentials",
            both!(egress.credentials),
            |_| true,
            |credential| format!("for {}", joined(&credential.hosts)),
        ),
        proxy: narrow.choice(
            "egress.proxy",
            both!(egress.proxy),
            |proxy: &Proxy| is_reachable(endpoint_of(&proxy.url)),
            |proxy| proxy.url.to_string(),
        ),
        timeout: narrow
            .value("egress.timeout", usual.timeout, both!(egress.timeout), Ord::min)
            .unwrap_or(usual.timeout),
        ..usual
    };
    let models = narrow.map(
        "models",
        (system.models.unwrap_or_default(), user.models.unwrap_or_default()),
        |route: &Route| !has_own_routes && is_reachable(route.endpoint()),
        |route| format!("{} at {}", route.model, route.endpoint()),
    );
    let max_usd_per_day = narrow.value("max_usd_per_day", "no cap", both!(max_usd_per_day), Ord::min);
    (host, Settings { egress, models, max_usd_per_day })
}

#[cfg(test)]
mod tests;
