//! What was found out about a sandbox before it started, and whether that is enough.

use std::collections::BTreeMap;

use openchia_protocol::{
    evidence::{Enforcement, Fact, Source},
    limits::Ceiling,
    wire::Confinement,
};

use crate::{Error, Result, config::Config};

const MAX_VALUE_CHARS: usize = 200;

#[derive(Debug)]
pub struct Inspection {
    pub protections: BTreeMap<String, Fact>,
    pub enforcement: BTreeMap<Ceiling, Enforcement>,
}

impl Default for Inspection {
    fn default() -> Self {
        let enforcement = [
            (Ceiling::Memory, Enforcement::Sampled),
            (Ceiling::Processes, Enforcement::Sampled),
            // An affinity mask, and the size of each tmpfs.
            (Ceiling::Cpus, Enforcement::Kernel),
            (Ceiling::Scratch, Enforcement::Kernel),
            (Ceiling::Time, Enforcement::Sampled),
            (Ceiling::Output, Enforcement::Sampled),
        ];
        Self { protections: BTreeMap::new(), enforcement: enforcement.into() }
    }
}

/// The value of a line such as `Seccomp: 2`.
pub fn status_field<'a>(status: &'a str, key: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap_or_default().trim()
}

impl Inspection {
    pub fn note(&mut self, source: Source, name: &str, value: impl ToString) {
        self.protections
            .insert(name.into(), Fact { value: value.to_string().chars().take(MAX_VALUE_CHARS).collect(), source });
    }

    /// Notes a protection, or refuses for want of it.
    pub fn require(&mut self, source: Source, name: &str, value: impl ToString, holds: bool) -> Result<()> {
        self.note(source, name, value);
        if holds {
            return Ok(());
        }
        Err(Error::machine(format_args!(
            "a protection is not in force: `{name}` should be {}",
            self.protections[name].value
        ))
        .next("`openchia doctor` shows what each executor can give here"))
    }

    pub fn held_by_kernel(&mut self, ceiling: Ceiling, holds: bool) {
        if holds {
            self.enforcement.insert(ceiling, Enforcement::Kernel);
        }
    }

    /// What the worker found to be its container's limit of memory or of processes.
    pub fn cgroup(&mut self, ceiling: Ceiling, most: Option<u64>) {
        let name = if ceiling == Ceiling::Memory { "cgroup_memory.max" } else { "cgroup_pids.max" };
        self.held_by_kernel(ceiling, most.is_some());
        self.note(Source::Reported, name, most.map_or("not delegated".into(), |most| most.to_string()));
    }

    /// Checks the `/proc/PID/status` of the process that will become the program.
    pub fn check_status(&mut self, source: Source, status: &str, cpus: u32) -> Result<()> {
        let field = |key| status_field(status, key);
        let is_empty = |key| u64::from_str_radix(field(key), 16) == Ok(0);
        self.require(
            source,
            "capabilities",
            "none",
            ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"].into_iter().all(is_empty),
        )?;
        self.require(source, "no_new_privileges", "set", field("NoNewPrivs") == "1")?;
        self.require(source, "seccomp", "allowlist", field("Seccomp") == "2")?;
        let uids: Vec<_> = field("Uid").split_whitespace().collect();
        self.require(
            source,
            "user",
            format_args!("not root (uid {})", uids.first().unwrap_or(&"?")),
            !uids.is_empty() && !uids.contains(&"0"),
        )?;
        let allowed: u32 =
            field("Cpus_allowed").chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
        self.require(source, "cpu_affinity", format_args!("at most {cpus} CPUs"), (1..=cpus).contains(&allowed))
    }

    /// What every launcher must reach, whatever else it found.
    pub fn check_floor(&mut self, reported: &Confinement, config: &Config) -> Result<()> {
        self.note(Source::Reported, "kernel", format_args!("Linux {} {}", reported.kernel, reported.architecture));
        self.note(Source::Reported, "landlock_abi", reported.landlock_abi);
        let floor = config.host.landlock_floor();
        if reported.landlock_abi < floor {
            return Err(Error::machine(format_args!(
                "Linux {} has Landlock ABI {}, and {floor} is required",
                reported.kernel, reported.landlock_abi
            ))
            .next("use a newer kernel; openchia.min_landlock_abi in config.yaml can only raise the floor"));
        }
        if config.host.require_cgroups
            && [Ceiling::Memory, Ceiling::Processes]
                .iter()
                .any(|ceiling| self.enforcement[ceiling] != Enforcement::Kernel)
        {
            return Err(Error::machine(
                "no cgroup holds the memory and process ceilings, and openchia.require_cgroups is set",
            )
            .next("use systemd with the memory and pids controllers delegated, or a container engine that has them; a pod has no limit of processes"));
        }
        Ok(())
    }
}
