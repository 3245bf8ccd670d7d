//! Which headers cross the broker, in each direction.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use openchia_protocol::wire::Headers;

use crate::redact::Secrets;

const HOP_BY_HOP: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
];

const NEVER_SENT: &[&str] = &[
    // The broker frames and decodes bodies itself.
    "host",
    "content-length",
    "expect",
    "accept-encoding",
    // The program speaks as the operator's credential or as nobody.
    "authorization",
    "proxy-authorization",
    "cookie",
    "cookie2",
    "x-api-key",
    "api-key",
    "x-goog-api-key",
    "private-token",
    // A server that honours these would see another method, host or path than the one that was checked.
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "forwarded",
    "x-host",
    "x-real-ip",
    "x-original-url",
    "x-original-uri",
    "x-original-method",
    "x-rewrite-url",
];

/// A cookie is a credential, and the others would lead the client to ports where nothing listens.
const NEVER_RETURNED: &[&str] = &["set-cookie", "set-cookie2", "proxy-authenticate", "alt-svc"];

/// The further hop-by-hop headers that a `Connection` header names.
fn named_by<'a>(connection: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    let names = connection.flat_map(|value| value.split(|byte| *byte == b','));
    names.map(|name| String::from_utf8_lossy(name.trim_ascii()).to_lowercase()).collect()
}

pub fn for_server(headers: &Headers) -> HeaderMap {
    let connection = headers.iter().filter(|(name, _)| name.eq_ignore_ascii_case("connection"));
    let named = named_by(connection.map(|(_, value)| &value[..]));
    let passes = |name: &String| {
        // CGI-style servers read `_` as `-`.
        let name = name.to_ascii_lowercase().replace('_', "-");
        !HOP_BY_HOP.contains(&&*name)
            && !NEVER_SENT.contains(&&*name)
            && !name.starts_with("x-forwarded-")
            && !named.contains(&name)
    };
    let typed = |(name, value): &(String, Bytes)| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::from_maybe_shared(value.clone()).ok()?))
    };
    headers.iter().filter(|(name, _)| passes(name)).filter_map(typed).collect()
}

pub fn for_program(headers: &HeaderMap, secrets: &Secrets) -> Headers {
    let named = named_by(headers.get_all("connection").iter().map(HeaderValue::as_bytes));
    let passes = |name: &str| {
        !HOP_BY_HOP.contains(&name)
            && !NEVER_RETURNED.contains(&name)
            && !named.iter().any(|hop| hop == name)
            && !secrets.appear_in_name(name)
    };
    let passing = headers.iter().filter(|(name, _)| passes(name.as_str()));
    passing.map(|(name, value)| (name.to_string(), secrets.remove(Bytes::copy_from_slice(value.as_bytes())))).collect()
}
