//! The one parser of hosts and paths, for rules and for requests.

use std::{fmt, net::IpAddr, str::FromStr};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{serde_as_text, text::Invalid};

pub const MAX_TARGET_BYTES: usize = 16 << 10;

/// An exact host name in lower case, or an IP address in its usual spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(url::Host);

impl Host {
    pub fn of(url: &Url) -> Option<Self> {
        url.host().map(|host| Self(host.to_owned()))
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            url::Host::Domain(_) => None,
            url::Host::Ipv4(address) => Some(address.into()),
            url::Host::Ipv6(address) => Some(address.into()),
        }
    }

    pub fn name(&self) -> Option<&str> {
        if let url::Host::Domain(name) = &self.0 { Some(name) } else { None }
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let label = |label: &str| {
            !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let exact = |host: &url::Host| match host {
            url::Host::Domain(name) => {
                name.eq_ignore_ascii_case(text) && name.len() <= 253 && name.split('.').all(label)
            }
            // Octal, hex and short forms mean different addresses to different readers.
            url::Host::Ipv4(address) => address.to_string() == text,
            url::Host::Ipv6(_) => true,
        };
        url::Host::parse(text).ok().filter(exact).map(Self).ok_or_else(|| {
            let fix =
                "write one exact ASCII name such as api.example.com, with no scheme, port, path, wildcard or final dot";
            Invalid::new(text, "a host", fix)
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Host);

/// `host[:port]`, where no port means 443.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl Endpoint {
    pub fn of(url: &Url) -> Option<Self> {
        Some(Self { host: Host::of(url)?, port: url.port_or_known_default()? })
    }
}

impl FromStr for Endpoint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit())) {
            None => Ok(Self { host: text.parse()?, port: 443 }),
            Some((host, port)) => {
                let port = port.parse().ok().filter(|port| *port != 0);
                let port = port.ok_or_else(|| Invalid::new(text, "a host and port", "a port is 1 to 65535"))?;
                Ok(Self { host: host.parse()?, port })
            }
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.port == 443 { self.host.fmt(f) } else { write!(f, "{}:{}", self.host, self.port) }
    }
}

serde_as_text!(Endpoint);

/// Why two servers could read a path in two ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ambiguity {
    #[error("it does not start with `/`")]
    Relative,
    #[error("it has a `.` or `..` segment")]
    DotSegment,
    #[error("it has an empty segment (`//`)")]
    EmptySegment,
    #[error("it has a backslash, a space, a `#` or a control character")]
    Character,
    #[error("its percent-encoding is broken, doubled or not UTF-8")]
    Encoding,
    #[error("it is longer than {MAX_TARGET_BYTES} bytes")]
    Length,
}

/// A path that every server reads in one way, as decoded segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    text: String,
    segments: Vec<String>,
}

impl Path {
    pub fn parse(text: &str) -> Result<Self, Ambiguity> {
        let rest = text.strip_prefix('/').ok_or(Ambiguity::Relative)?;
        if text.contains("//") {
            return Err(Ambiguity::EmptySegment);
        }
        if text.contains([' ', '#', '?']) {
            return Err(Ambiguity::Character);
        }
        let segments = rest.split_terminator('/').map(decode_segment).collect::<Result<_, _>>()?;
        Ok(Self { text: text.into(), segments })
    }

    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.segments.starts_with(&prefix.segments)
    }

    pub fn has_encoded_slash(&self) -> bool {
        self.segments.iter().any(|segment| segment.contains('/'))
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

fn decode_segment(segment: &str) -> Result<String, Ambiguity> {
    let escaped = |after: &str| after.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit));
    if !segment.split('%').skip(1).all(escaped) {
        return Err(Ambiguity::Encoding);
    }
    let decoded = percent_decode_str(segment).decode_utf8().map_err(|_| Ambiguity::Encoding)?;
    if decoded.contains(|c: char| c.is_control() || c == '\\') {
        return Err(Ambiguity::Character);
    }
    // Some servers decode twice.
    if decoded.contains('%') && ["%2e", "%2f", "%5c", "%25"].iter().any(|code| decoded.to_lowercase().contains(code)) {
        return Err(Ambiguity::Encoding);
    }
    // Java servers drop `;parameters`, and Windows ones trailing spaces, before they resolve dots.
    let is_dots = |part: &str| matches!(part.split(';').next().map(str::trim), Some("." | ".."));
    if decoded.split('/').any(is_dots) {
        return Err(Ambiguity::DotSegment);
    }
    Ok(decoded.into_owned())
}

impl FromStr for Path {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains(['*', '?']) {
            let fix = "drop the wildcard or query, since a prefix covers everything below it";
            return Err(Invalid::new(text, "a path prefix", fix));
        }
        Self::parse(text).map_err(|why| Invalid::new(text, "a path prefix", why.to_string()))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

serde_as_text!(Path);

/// Where a request goes. This one value drives the decision, the dial, SNI and `Host`.
#[derive(Clone, Debug)]
pub struct Target {
    endpoint: Endpoint,
    path: Path,
    url: Url,
}

#[derive(Debug, thiserror::Error)]
pub enum BadTarget {
    #[error(transparent)]
    Host(#[from] Invalid),
    #[error("the path could be read in two ways: {0}")]
    Path(#[from] Ambiguity),
}

impl Target {
    pub fn parse(authority: &str, path_and_query: &str) -> Result<Self, BadTarget> {
        let endpoint: Endpoint = authority.parse()?;
        if path_and_query.len() > MAX_TARGET_BYTES {
            return Err(Ambiguity::Length.into());
        }
        if path_and_query.contains(|c: char| c.is_control() || c == '#' || c == ' ') {
            return Err(Ambiguity::Character.into());
        }
        // Checked before the URL parser can tidy anything away.
        let path = Path::parse(path_and_query.split('?').next().unwrap_or_default())?;
        let url = Url::parse(&format!("https://{endpoint}{path_and_query}")).map_err(|_| Ambiguity::Encoding)?;
        Ok(Self { endpoint, path, url })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn url(&self) -> &Url {
        &self.url
    }
}
