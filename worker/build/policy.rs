//! Reads `policies/syscalls.policy` for one architecture.

use std::collections::BTreeMap;

#[path = "../../protocol/src/policy.rs"]
mod format;

const POLICY: &str = include_str!("../../policies/syscalls.policy");

pub const EPERM: u32 = 1;
pub const ENOSYS: u32 = 38;

#[derive(Clone, Copy, Debug)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    /// The `AUDIT_ARCH` value that the kernel shows a filter.
    pub fn audit(self) -> u32 {
        match self {
            Self::X86_64 => 0xc000_003e,
            Self::Aarch64 => 0xc000_00b7,
        }
    }

    pub fn number(self, name: &str) -> Option<u32> {
        let x86_64 = name.parse::<syscalls::x86_64::Sysno>().ok().map(|call| call.id() as u32);
        let aarch64 = name.parse::<syscalls::aarch64::Sysno>().ok().map(|call| call.id() as u32);
        assert!(x86_64.or(aarch64).is_some(), "the syscall policy names an unknown call, {name}");
        match self {
            Self::X86_64 => x86_64,
            Self::Aarch64 => aarch64,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Allowed unless one of these matches.
    Allow(Vec<Refusal>),
    Fail(u32),
}

/// A test of the low 32 bits of an argument, which is all that the kernel reads of those named.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub errno: u32,
    pub argument: u32,
    pub test: Test,
    pub values: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Test {
    Is,
    Not,
    Has,
}

pub struct Policy {
    pub architecture: Architecture,
    verdicts: BTreeMap<u32, Verdict>,
}

impl Policy {
    pub fn load(architecture: Architecture) -> Self {
        let mut verdicts = BTreeMap::new();
        for (key, verdict) in
            [("allow", Verdict::Allow(Vec::new())), ("deny", Verdict::Fail(EPERM)), ("absent", Verdict::Fail(ENOSYS))]
        {
            for number in format::words(POLICY, key).filter_map(|name| architecture.number(name)) {
                assert!(verdicts.insert(number, verdict.clone()).is_none(), "the policy names call {number} twice");
            }
        }
        for (_, words) in format::entries(POLICY).filter(|(key, _)| !["allow", "deny", "absent"].contains(key)) {
            let words: Vec<_> = words.collect();
            let verdict = architecture.number(words[0]).and_then(|number| verdicts.get_mut(&number));
            let Some(Verdict::Allow(refusals)) = verdict else { panic!("{} is refused but never allowed", words[0]) };
            refusals.push(Refusal::parse(&words[1..]).unwrap_or_else(|| panic!("cannot read the refusal {words:?}")));
        }
        Self { architecture, verdicts }
    }

    pub fn verdict(&self, number: u32) -> &Verdict {
        self.verdicts.get(&number).unwrap_or(&Verdict::Fail(ENOSYS))
    }

    pub fn highest_number(&self) -> u32 {
        self.verdicts.keys().copied().max().unwrap_or(0)
    }
}

impl Refusal {
    fn parse(words: &[&str]) -> Option<Self> {
        let [errno, argument, test, values] = words else { return None };
        let errnos = BTreeMap::from([("EPERM", EPERM), ("EPROTONOSUPPORT", 93), ("EAFNOSUPPORT", 97)]);
        let tests = BTreeMap::from([("is", Test::Is), ("not", Test::Not), ("has", Test::Has)]);
        let number = |text: &str| text.strip_prefix("0x").map_or(text.parse(), |hex| u32::from_str_radix(hex, 16)).ok();
        Some(Self {
            errno: *errnos.get(errno)?,
            argument: argument.strip_prefix("arg")?.parse().ok()?,
            test: *tests.get(test)?,
            values: values.split(',').map(number).collect::<Option<_>>()?,
        })
    }
}
