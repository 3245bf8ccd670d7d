//! Sizes, spans of time and money.

use std::{fmt, str::FromStr, time::Duration};

use crate::{serde_as_text, text::Invalid};

/// A number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    /// Rounded, for people.
    pub fn approximate(self) -> String {
        bytesize::ByteSize(self.0).display().iec().to_string()
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 <= 1 << 50 => Ok(Self(size.0)),
            _ => Err(Invalid::new(text, "a size", "write it like 512MiB or 2GB, or as a number of bytes")),
        }
    }
}

/// Exact, so that it reads back as the same number.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1_000_000_000, "GB"), (1 << 20, "MiB"), (1_000_000, "MB"), (1 << 10, "KiB")];
        let exact = units.into_iter().find(|(unit, _)| self.0 > 0 && self.0.is_multiple_of(*unit));
        let (unit, name) = exact.unwrap_or((1, "B"));
        write!(f, "{}{name}", self.0 / unit)
    }
}

serde_as_text!(Size, {"type": ["string", "number"]});

/// A length of time above zero and within a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let duration = match text.parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
        };
        duration.map(Self).filter(|span| !span.0.is_zero() && *span <= Self::seconds(366 * 86_400)).ok_or_else(|| {
            Invalid::new(text, "a length of time", "write it like 90s, 15m or 2h, above zero and within a year")
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

serde_as_text!(Span, {"type": ["string", "number"]});

/// Billionths of a US dollar. Written as an exact decimal number of dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usd(pub u64);

impl FromStr for Usd {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = text.strip_prefix('$').unwrap_or(text);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let plain = fraction.len() <= 9
            && number.contains(|c: char| c.is_ascii_digit())
            && whole.chars().chain(fraction.chars()).all(|c| c.is_ascii_digit());
        let nanos = format!("{whole}{fraction:0<9}").parse().ok().filter(|_| plain);
        nanos.map(Self).ok_or_else(|| {
            Invalid::new(text, "an amount of dollars", "write it like 0.50, with a point and at most nine decimals")
        })
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:09}", self.0 % 1_000_000_000);
        write!(f, "{}.{:0<2}", self.0 / 1_000_000_000, fraction.trim_end_matches('0'))
    }
}

serde_as_text!(Usd, {"type": ["string", "number"]});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["512MiB", "512 MiB", "512mib", "0.5GiB", "536870912"] {
            assert_eq!(text.parse(), Ok(Size(512 << 20)), "{text}");
        }
        assert_eq!("512MB".parse(), Ok(Size(512_000_000)));
        assert!("-1".parse::<Size>().is_err() && "lots".parse::<Size>().is_err());
    }

    #[test]
    fn spans_are_finite_and_positive() {
        for text in ["90s", "90", "1m 30s", "1M30S", "1.5m"] {
            assert_eq!(text.parse(), Ok(Span::seconds(90)), "{text}");
        }
        for text in ["0", "inf", "-5", "10 years"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn money_is_exact() {
        assert_eq!("$0.1".parse(), Ok(Usd(100_000_000)));
        assert_eq!(Usd(1_500_000_001).to_string(), "1.500000001");
        assert_eq!(Usd(2_000_000_000).to_string(), "2.00");
        for text in ["0,50", "-1", "1e3", ".", "0.0000000001", "99999999999999"] {
            assert!(text.parse::<Usd>().is_err(), "{text}");
        }
    }
}
