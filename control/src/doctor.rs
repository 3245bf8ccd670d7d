//! Tries each launcher for real, and checks what runs depend on.

use std::{fs, path::Path};

use openchia_protocol::{
    evidence::{Executor, Launched, Runtime, Status},
    keywords, layout,
    limits::Ceiling,
};
use serde::Serialize;

use crate::{
    Error, OnFile, Result,
    config::{Config, Kubernetes},
    home::{Home, names_in},
    launch::{
        self,
        choice::{self, Choice, Site},
        worker::Worker,
    },
    package::{Admitted, Package},
    run::{self, Console, Request},
    store::{ledger::Ledger, runs_folder},
};

const APPARMOR_PROFILE: &str = include_str!("../../policies/openchia-worker.apparmor");

keywords!(Health, "a state of health" { Ok = "ok", Problem = "problem" });

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub status: Health,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub can_run: bool,
    /// What `auto` takes for a package without an image.
    pub auto: Option<Executor>,
    pub checks: Vec<Check>,
}

fn check(name: impl Into<String>, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => Check { name: name.into(), status: Health::Ok, detail, fix: None },
        Err(error) => Check { name: name.into(), status: Health::Problem, detail: error.cause, fix: error.next_step },
    }
}

/// A cluster is tried only if `choice` or the config names one, since a trial makes a pod in it.
pub async fn diagnose(home: &Home, choice: Choice) -> Diagnosis {
    choice::forget_failures(home);
    let config = match Config::load(home) {
        Ok(config) => config,
        // A trial would be signed, and the config can name the key.
        Err(error) => {
            let checks = vec![check("config", Err(error.next("correct that line, and run this again")))];
            return Diagnosis { can_run: false, auto: None, checks };
        }
    };
    let mut checks = Vec::new();
    let mut auto = None;
    let is_for_cluster = choice == Choice::Named(Executor::Kubernetes);
    for executor in choice::AUTO_ORDER.into_iter().filter(|_| !is_for_cluster) {
        let trial = trial(home, &config, executor).await;
        auto = auto.or(trial.is_ok().then_some(executor));
        checks.push(check(
            executor.as_str(),
            trial.map(|launched| describe(&launched)).map_err(|error| with_namespace_fix(home, error)),
        ));
    }

    let mut has_cluster = false;
    if is_for_cluster || config.host.kubernetes != Kubernetes::default() {
        checks.push(check("kubernetes permissions", permissions(&config).await));
        let trial = trial(home, &config, Executor::Kubernetes).await;
        has_cluster = trial.is_ok();
        checks.push(check("kubernetes", trial.map(|launched| describe(&launched))));
    }

    let state = if config.digest.is_some() { "is valid" } else { "is absent, so nothing can be reached" };
    checks.push(check("config", Ok(format!("{} {state}", home.config_file.display()))));
    if !config.broker.egress.ca_files.is_empty() {
        let roots = config
            .broker
            .egress
            .extra_roots()
            .map_err(|error| Error::input(error).next("name a PEM file of CA certificates"));
        checks.push(check("ca_files", roots.map(|roots| format!("{} more trusted roots", roots.len()))));
    }
    let credentials = openchia_broker::Credentials::default();
    for name in config.broker.egress.credentials.keys().filter(|name| Some(*name) != config.host.signing_key.as_ref()) {
        let present = credentials
            .check(&config.broker, name)
            .await
            .map_err(|error| Error::input(error).next("provide it, or remove it from the config"));
        checks.push(check(format!("credential {name}"), present.map(|()| "present".into())));
    }
    for (name, route) in &config.broker.models {
        let price = if route.price.is_some() { "priced" } else { "no price, so no dollar cap" };
        checks.push(check(
            format!("route {name}"),
            Ok(format!("{} at {}, {price}; `openchia models --test` calls it", route.model, route.endpoint())),
        ));
    }
    let store = store(home, &config).await;
    let can_run = (has_cluster || auto.is_some()) && store.is_ok();
    checks.push(check("store", store));
    Diagnosis { can_run, auto, checks }
}

async fn permissions(config: &Config) -> Result<String> {
    let (namespace, missing) = launch::missing_permissions(config).await?;
    if missing.is_empty() {
        return Ok(format!("all that it needs, in the namespace {namespace}"));
    }
    Err(Error::machine(format_args!("in the namespace {namespace}, this login may not: {}", missing.join(", ")))
        .next("bind it to the Role that `openchia kubernetes role` prints"))
}

/// A whole run, whose evidence is thrown away.
async fn trial(home: &Home, config: &Config, executor: Executor) -> Result<Launched> {
    let home = home.for_steps();
    let words = [if executor.takes_an_image() { layout::WORKER } else { "/usr/bin/env" }, "true"];
    let mut package = Package::of_our_own(&home, "trial", "")?;
    package.manifest.command = words.iter().map(ToString::to_string).collect();
    let request = Request::new(Admitted::of_our_own(package, config), Site::new(Choice::Named(executor)));
    let sealed = run::run(&home, config, request, Console::unattended(), &launch::Supply::default()).await?;
    let _ = fs::remove_dir_all(&sealed.run.folder);
    let launched = sealed.summary.launched.filter(|_| sealed.ending.status == Status::Succeeded);
    launched.ok_or_else(|| {
        sealed
            .refusal
            .unwrap_or_else(|| Error::machine(sealed.ending.reason.unwrap_or("the trial program failed".into())))
    })
}

fn describe(launched: &Launched) -> String {
    let fact = |name: &str| launched.protections.get(name).map(|fact| fact.value.as_str());
    let mut parts = vec![
        format!("a trial run passed on {}", fact("kernel").unwrap_or_default()),
        format!("Landlock ABI {}", fact("landlock_abi").unwrap_or_default()),
    ];
    parts.extend(
        [Ceiling::Memory, Ceiling::Processes].map(|ceiling| format!("{ceiling}: {}", launched.enforcement[&ceiling])),
    );
    let missing: Vec<_> = launched
        .protections
        .iter()
        .filter(|(_, fact)| fact.value == "not delegated")
        .map(|(name, _)| name.trim_start_matches("cgroup_"))
        .collect();
    parts.extend((!missing.is_empty()).then(|| {
        format!(
            "no cgroup controller for {} (on cgroup v2, set `Delegate=cpu memory pids` for user@.service)",
            missing.join(", ")
        )
    }));
    parts.extend(fact("engine").or(fact("cluster")).map(Into::into));
    parts.extend(fact("node").map(|node| format!("node {node}")));
    if let Runtime::Image { reference, digest } = &launched.runtime {
        parts.push(format!("image {reference} ({})", digest.short()));
    }
    parts.join("; ")
}

/// Never the switch for the whole machine, and never a profile for a path that the user can write.
fn with_namespace_fix(home: &Home, error: Error) -> Error {
    if !error.cause.contains("user namespaces") {
        return error;
    }
    let restricted = fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        .is_ok_and(|value| value.trim() == "1");
    match Worker::carried(home, std::env::consts::ARCH) {
        Ok(Some(worker)) if restricted => error.next(apparmor_steps(&worker.file, &home.config_file)),
        _ => error.next("check that `sysctl user.max_user_namespaces` is above zero and that no container around openchia forbids them, or use the container executor"),
    }
}

fn apparmor_steps(worker: &Path, config_file: &Path) -> String {
    let installed =
        APPARMOR_PROFILE.split_whitespace().find(|word| word.starts_with("/usr/")).expect("the profile names its file");
    format!(
        "AppArmor restricts user namespaces here. Allow them for a root-owned copy of the worker alone:\n\
         sudo install -D -o root -g root -m 755 '{}' {installed}\n\
         sudo tee /etc/apparmor.d/openchia-worker <<'END'\n{APPARMOR_PROFILE}END\n\
         sudo apparmor_parser -r /etc/apparmor.d/openchia-worker\n\
         Then set `openchia: {{worker: {installed}}}` in {}, and copy it again after each upgrade.",
        worker.display(),
        config_file.display()
    )
}

async fn store(home: &Home, config: &Config) -> Result<String> {
    let key = Ledger::open(home, config).await?.public_key();
    tempfile::tempfile_in(&home.data).on("write to", &home.data)?;
    let space = nix::sys::statvfs::statvfs(&home.data).map_err(std::io::Error::from).on("measure", &home.data)?;
    let id = home.id()?;
    let free =
        openchia_protocol::units::Size(space.blocks_available() as u64 * space.fragment_size() as u64).approximate();
    let (runs, key) = (names_in(&runs_folder(home))?.len(), openchia_protocol::evidence::seal::key_id(&key).short());
    Ok(format!(
        "{} holds {runs} runs, has {free} free, signs with key {key}, and labels its containers and pods openchia.home={id}",
        home.data.display()
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_apparmor_fix_is_for_one_root_owned_file() {
        let steps = super::apparmor_steps("/home/a/worker".as_ref(), "/home/a/config.yaml".as_ref());
        assert!(steps.contains("-o root -g root -m 755 '/home/a/worker' /usr/local/libexec/openchia-worker"));
        assert!(steps.contains("profile openchia-worker /usr/local/libexec/openchia-worker "));
        assert!(!steps.contains("sysctl"));
    }
}
