use proptest::{
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed},
};
use serde_json::{Map, Value, json};

use super::*;
use crate::approval::SshKey;

const HOSTS: [&str; 3] = ["a.example", "b.example", "c.example:8443"];

fn list(items: Vec<String>) -> BoxedStrategy<Value> {
    let count = items.len();
    subsequence(items, 0..=count).prop_map(Value::from).boxed()
}

/// An object in which each key may be absent.
fn object(fields: Vec<(&'static str, BoxedStrategy<Value>)>) -> BoxedStrategy<Value> {
    let fields: Vec<_> = fields.into_iter().map(|(key, value)| (Just(key), option::of(value))).collect();
    let present = |fields: Vec<(&str, Option<Value>)>| {
        fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect::<Map<_, _>>().into()
    };
    fields.prop_map(present).boxed()
}

fn limits() -> BoxedStrategy<Value> {
    let number = |least: u64| (least..least + 4).prop_map(Value::from).boxed();
    let large = || number(1 << 30);
    let fields = [("memory", large()), ("scratch", large()), ("output", large())];
    object(fields.into_iter().chain(["cpus", "processes", "time"].map(|key| (key, number(1)))).collect())
}

fn layer() -> impl Strategy<Value = Layer> {
    let (flag, number) = (|| any::<bool>().prop_map(Value::from).boxed(), || (1..5).prop_map(Value::from).boxed());
    let each = |format: fn(&str) -> String| list(HOSTS.map(format).into());
    let (hosts, paths, urls) =
        (|| each(str::to_owned), || each(|host| format!("/{host}")), || each(|host| format!("https://{host}")));
    let one = |make: fn(&str) -> Value| select(&HOSTS[..]).prop_map(make).boxed();
    let route = || one(|host| json!({"api_mode": "responses", "base_url": format!("https://{host}"), "model": "m"}));
    let keys = (0..3).map(|seed| SshKey::of(&ed25519_dalek::SigningKey::from_bytes(&[seed; 32]).verifying_key()));
    let egress = vec![
        ("allowed_hosts", hosts()),
        ("private_hosts", list(vec!["localhost".into(), "a.example".into()])),
        ("ca_files", paths()),
        ("timeout", number()),
        ("proxy", one(|host| json!({"url": format!("https://{host}")}))),
    ];
    let mut fields = vec![
        ("limits", limits()),
        ("runtimes", paths()),
        ("trusted_keys", paths()),
        ("approvers", list(keys.map(|key| key.to_string()).collect())),
        ("worker", one(|host| host.into())),
        ("registries", object(vec![("images", hosts()), ("downloads", hosts()), ("pypi", urls()), ("npm", urls())])),
        ("egress", object(egress)),
        ("models", object(vec![("first", route()), ("second", route())])),
    ];
    let flags = [
        "require_approval",
        "require_cgroups",
        "require_checks",
        "pin_runtime",
        "digests_only",
        "allow_unreviewed",
        "allow_agent_fetches",
    ];
    fields.extend(flags.map(|key| (key, flag())));
    fields
        .extend(["approvals_required", "min_landlock_abi", "max_usd_per_day", "max_pause"].map(|key| (key, number())));
    object(fields).prop_map(|value| serde_json::from_value(value).unwrap())
}

fn within<T: PartialEq>(effective: Option<&Vec<T>>, allowed: &Option<Vec<T>>) -> bool {
    allowed
        .as_ref()
        .is_none_or(|allowed| effective.is_some_and(|items| items.iter().all(|item| allowed.contains(item))))
}

/// The names of the keys in which the effective settings allow what this layer does not.
fn widened(layer: &Layer, host: &HostSettings, broker: &Settings, package: &SomeLimits) -> Vec<&'static str> {
    let demanded = |asked: Option<bool>, got: bool| asked != Some(true) || got;
    let (egress, registries) = (&broker.egress, &host.registries);
    let holds = [
        ("limits", SomeLimits::from(package.settle(&host.limits)).above(&layer.limits).is_empty()),
        ("require_approval", demanded(layer.require_approval, host.require_approval)),
        ("require_cgroups", demanded(layer.require_cgroups, host.require_cgroups)),
        ("require_checks", demanded(layer.require_checks, host.require_checks)),
        ("pin_runtime", demanded(layer.pin_runtime, host.pin_runtime)),
        ("digests_only", demanded(layer.digests_only, host.digests_only)),
        ("allow_unreviewed", demanded(layer.allow_unreviewed.map(|allowed| !allowed), host.forbids_unreviewed)),
        (
            "approvals_required",
            layer.approvals_required.is_none_or(|count| host.approvals_required >= count.get() as usize),
        ),
        ("min_landlock_abi", host.landlock_floor() >= layer.min_landlock_abi.unwrap_or(0).max(2)),
        (
            "max_usd_per_day",
            layer.max_usd_per_day.is_none_or(|most| broker.max_usd_per_day.is_some_and(|cap| cap <= most)),
        ),
        (
            "allow_agent_fetches",
            demanded(layer.allow_agent_fetches.map(|allowed| !allowed), !host.allows_agent_fetches),
        ),
        ("max_pause", layer.max_pause.is_none_or(|most| host.pause_ceiling() <= most)),
        ("timeout", layer.egress.timeout.is_none_or(|most| egress.timeout <= most)),
        ("approvers", within(host.approvers.as_ref(), &layer.approvers)),
        ("runtimes", within(Some(&host.runtimes), &layer.runtimes)),
        ("trusted_keys", within(Some(&host.trusted_keys), &layer.trusted_keys)),
        ("images", within(registries.images.as_ref(), &layer.registries.images)),
        ("pypi", within(registries.pypi.as_ref(), &layer.registries.pypi)),
        ("npm", within(registries.npm.as_ref(), &layer.registries.npm)),
        ("downloads", within(Some(&registries.downloads), &layer.registries.downloads)),
        ("allowed_hosts", within(Some(&egress.allowed_hosts), &layer.egress.allowed_hosts)),
        ("private_hosts", within(Some(&egress.private_hosts), &layer.egress.private_hosts)),
        ("ca_files", within(Some(&egress.ca_files), &layer.egress.ca_files)),
    ];
    holds.into_iter().filter(|(_, holds)| !holds).map(|(key, _)| key).collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(6), failure_persistence: None, cases: 500, ..Config::default() })]

    #[test]
    fn no_layer_widens_the_one_above(system in layer().no_shrink(), user in layer().no_shrink(), package in limits()) {
        let package = serde_json::from_value(package).unwrap();
        let (host, broker) = effective(Some(system.clone()), user.clone(), None);
        for layer in [&system, &user] {
            prop_assert_eq!(widened(layer, &host, &broker, &package), Vec::<&str>::new());
        }
        prop_assert_eq!(&host.worker, &system.worker);

        let routes = |routes: &BTreeMap<Name, Route>| routes.values().map(Route::endpoint).collect::<Vec<_>>();
        match &system.models {
            Some(own) => prop_assert_eq!(routes(&broker.models), routes(own)),
            None => prop_assert!(within(Some(&routes(&broker.models)), &system.egress.allowed_hosts)),
        }
        let proxies = broker.egress.proxy.iter().map(|proxy| endpoint_of(&proxy.url)).collect();
        match &system.egress.proxy {
            Some(_) => prop_assert_eq!(&broker.egress.proxy, &system.egress.proxy),
            None => prop_assert!(within(Some(&proxies), &system.egress.allowed_hosts)),
        }
    }

    #[test]
    fn a_config_alone_gets_what_it_says(user in layer().no_shrink()) {
        let mut settings = Vec::new();
        effective(None, user, Some(&mut settings));
        let overruled = settings.iter().filter(|setting| setting.overruled.is_some());
        prop_assert!(overruled.into_iter().all(|setting| setting.key == "min_landlock_abi"));
    }
}
