//! The ceilings on one sandbox.

use std::{fmt, num::NonZeroU32, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    keywords, policy,
    text::Invalid,
    units::{Size, Span},
};

pub const POLICY: &str = include_str!("../../policies/limits.policy");

keywords!(Ceiling, "a limit" {
    Memory = "memory",
    Cpus = "cpus",
    Processes = "processes",
    Time = "time",
    Scratch = "scratch",
    Output = "output",
});

/// A whole number above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Count(NonZeroU32);

impl Count {
    pub fn get(self) -> u32 {
        self.0.get()
    }
}

impl FromStr for Count {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let count = text.parse().ok().map(Self).filter(|count| count.get() <= 1 << 20);
        count.ok_or_else(|| Invalid::new(text, "a count", "write a whole number from 1 to 1048576"))
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::text::parse_scalar(deserializer)
    }
}

/// One ceiling that is higher than another source allows.
#[derive(Debug)]
pub struct Excess {
    pub ceiling: Ceiling,
    pub asked: String,
    pub allowed: String,
}

macro_rules! limits {
    ($($field:ident: $type:ty = $ceiling:ident),+) => {
        /// Every ceiling, settled.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub struct Limits { $(pub $field: $type),+ }

        /// The ceilings that a manifest or a config names.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct SomeLimits { $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>),+ }

        impl Limits {
            pub fn describe(&self, ceiling: Ceiling) -> String {
                match ceiling { $(Ceiling::$ceiling => self.$field.to_string()),+ }
            }
        }

        impl From<Limits> for SomeLimits {
            fn from(limits: Limits) -> Self {
                Self { $($field: Some(limits.$field)),+ }
            }
        }

        impl SomeLimits {
            pub fn defaults() -> Self {
                Self { $($field: policy::words(POLICY, stringify!($field)).next().and_then(|word| word.parse().ok())),+ }
            }

            pub fn set(&mut self, ceiling: Ceiling, value: &str) -> Result<(), Invalid> {
                match ceiling { $(Ceiling::$ceiling => self.$field = Some(value.parse()?)),+ }
                Ok(())
            }

            pub fn above(&self, most: &Self) -> Vec<Excess> {
                let mut found = Vec::new();
                $(if let (Some(asked), Some(allowed)) = (self.$field, most.$field) && asked > allowed {
                    found.push(Excess { ceiling: Ceiling::$ceiling, asked: asked.to_string(), allowed: allowed.to_string() });
                })+
                found
            }

            pub fn or(&self, other: &Self) -> Self {
                Self { $($field: self.$field.or(other.$field)),+ }
            }

            /// The lower of the two, wherever either has a value.
            pub fn lowest(&self, other: &Self) -> Self {
                Self { $($field: self.$field.into_iter().chain(other.$field).min()),+ }
            }

            pub fn describe(&self, ceiling: Ceiling) -> Option<String> {
                match ceiling { $(Ceiling::$ceiling => self.$field.map(|value| value.to_string())),+ }
            }

            /// Fills in the defaults, and lowers each value to `most`.
            pub fn settle(&self, most: &Self) -> Limits {
                let defaults = Self::defaults();
                Limits { $($field: {
                    let asked = self.$field.or(defaults.$field).expect("the policy has every default");
                    most.$field.map_or(asked, |most| most.min(asked))
                }),+ }
            }
        }
    };
}

limits!(
    memory: Size = Memory,
    cpus: Count = Cpus,
    processes: Count = Processes,
    time: Span = Time,
    scratch: Size = Scratch,
    output: Size = Output
);

impl SomeLimits {
    /// Catches `memory: 512`, and `scratch: 0`, which a tmpfs would read as no limit.
    pub fn check(&self) -> Result<(), Invalid> {
        let floors = [(self.memory, Size(16 << 20), "enough memory"), (self.scratch, Size(64 << 10), "enough scratch")];
        for (size, floor, expected) in floors {
            if let Some(size) = size.filter(|size| *size < floor) {
                let fix = format!("the least is {floor}, and a bare number counts bytes");
                return Err(Invalid::new(&size.to_string(), expected, fix));
            }
        }
        Ok(())
    }
}

/// Reads limits and checks them while the parser still knows the line.
pub fn checked<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<SomeLimits, D::Error> {
    let limits: SomeLimits = crate::text::or_default(deserializer)?;
    limits.check().map_err(serde::de::Error::custom)?;
    Ok(limits)
}
