//! Gives up everything that the program must not inherit.

use std::{
    fs,
    path::{Path, PathBuf},
};

use caps::CapSet;
use landlock::{
    ABI, Access, AccessFs, LandlockStatus, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope,
    path_beneath_rules,
};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
    },
    unistd::Pid,
};
use openchia_protocol::{layout, policy, wire::Plan};

use crate::{
    step::{Refusal, Step},
    view,
};

const FILTER: &[seccompiler::sock_filter] = include!(concat!(env!("OUT_DIR"), "/filter.rs"));
/// The newest that the landlock crate knows. An older kernel gets all that it has of it.
const LANDLOCK: ABI = ABI::V10;
const MAX_DESCRIPTORS: u64 = 16_384;

pub struct Confined {
    pub landlock_abi: u32,
    /// For the program to apply again: from an inner layer it can neither trace nor signal the worker.
    pub ruleset: RulesetCreated,
}

/// Confines the worker itself, and so everything that it starts.
pub fn confine(plan: &Plan, own_user_namespace: bool) -> Result<Confined, Refusal> {
    limit_resources(plan, own_user_namespace).step("set resource limits")?;
    // Before the filter, which denies this call.
    limit_cpus(plan.cpus).step("limit the CPUs")?;
    drop_capabilities(own_user_namespace).step("drop capabilities")?;
    // Closes /proc/1/fd, and with it the pipe, to the program.
    prctl::set_dumpable(false).step("hide the worker")?;

    let ruleset = ruleset(plan).step("build the Landlock rules")?;
    let status = ruleset.try_clone().step("apply Landlock")?.restrict_self().step("apply Landlock")?;
    let LandlockStatus::Available { effective_abi, kernel_abi } = status.landlock else {
        return Err("this kernel does not have it enabled").step("apply Landlock");
    };
    // Last, since the steps above make calls that it denies. It also sets no-new-privileges.
    seccompiler::apply_filter(FILTER).step("load the syscall filter")?;
    Ok(Confined { landlock_abi: kernel_abi.unwrap_or(effective_abi as i32) as u32, ruleset })
}

fn limit_resources(plan: &Plan, own_user_namespace: bool) -> nix::Result<()> {
    let at_most = |resource, most: u64| {
        let most = most.min(getrlimit(resource)?.1);
        setrlimit(resource, most, most)
    };
    at_most(Resource::RLIMIT_NOFILE, MAX_DESCRIPTORS)?;
    // At 1 the kernel also refuses to pipe a dump to the host's crash handler.
    at_most(Resource::RLIMIT_CORE, 1)?;
    // The count is by user namespace, so under an engine it would take in other containers.
    if own_user_namespace {
        // One for the worker, and one over, so that the sampler sees the ceiling being passed.
        at_most(Resource::RLIMIT_NPROC, u64::from(plan.processes) + 2)?;
    }
    Ok(())
}

/// Starts from the CPU that the scheduler chose, which spreads sandboxes over a large machine.
fn limit_cpus(cpus: u32) -> nix::Result<()> {
    let (available, first) = (sched_getaffinity(Pid::from_raw(0))?, sched_getcpu()?);
    let candidates = (first..CpuSet::count()).chain(0..first).filter(|cpu| available.is_set(*cpu) == Ok(true));
    let mut chosen = CpuSet::new();
    candidates.take(cpus as usize).try_for_each(|cpu| chosen.set(cpu))?;
    sched_setaffinity(Pid::from_raw(0), &chosen)
}

fn drop_capabilities(own_user_namespace: bool) -> Result<(), caps::errors::CapsError> {
    // Emptying the bounding set takes a capability, which an engine has already withheld.
    if own_user_namespace {
        caps::clear(None, CapSet::Bounding)?;
    }
    [CapSet::Ambient, CapSet::Inheritable, CapSet::Permitted].into_iter().try_for_each(|set| caps::clear(None, set))
}

fn ruleset(plan: &Plan) -> Result<RulesetCreated, Box<dyn std::error::Error>> {
    let hidden = |path: &PathBuf| policy::words(view::POLICY, "hide").any(|hidden| path == Path::new(hidden));
    let tops = fs::read_dir("/")?.collect::<std::io::Result<Vec<_>>>()?.into_iter();
    let tops = tops.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    let mut readable: Vec<_> = tops.map(|entry| entry.path()).filter(|path| !hidden(path)).collect();
    readable.push(layout::PYTHON_MODULES.into());
    readable.extend(
        plan.host_paths.iter().map(PathBuf::from).filter(|path| path.ancestors().any(|above| hidden(&above.into()))),
    );
    let is_read_only = plan.copy.as_ref().is_some_and(|copy| !copy.is_writable);
    let writable = layout::SCRATCH.into_iter().filter(|folder| !is_read_only || *folder != layout::WORKSPACE);
    let devices = policy::words(view::POLICY, "device").chain(["pts"]).map(|name| Path::new("/dev").join(name));

    Ok(Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(["/"], AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules(devices, AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(LANDLOCK)))?)
}
