//! Who is answered: the token's holders, at a name of ours, and never another site's page.

use std::{net::IpAddr, path::Path, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderValue, Method, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use openchia::{
    Error, OnFile, Result,
    home::{random_bytes, write_once},
    service::{Problem, ProblemKind},
};
use openchia_protocol::{Digest, Hasher};

use super::api;

const MIN_TOKEN_CHARS: usize = 16;
const COOKIE: &str = "openchia_pages";

pub struct Guard {
    /// Digests are compared, so that the time taken tells nothing of the token.
    token: Digest,
    /// A cookie also goes to the host's other ports, so it is not the token, and opens only the pages.
    pub page_key: String,
    hosts: Vec<String>,
}

impl Guard {
    pub fn new(token_file: &Path, address: IpAddr, mut hosts: Vec<String>) -> Result<Self> {
        if !token_file.exists() {
            write_once(&std::path::absolute(token_file)?, hex::encode(random_bytes::<32>()).as_bytes(), 0o600)?;
        }
        let token = std::fs::read_to_string(token_file).on("read", token_file)?;
        let token = token.trim_start_matches('\u{feff}').trim();
        if token.len() < MIN_TOKEN_CHARS {
            return Err(Error::input(format_args!(
                "the token in {} is under {MIN_TOKEN_CHARS} characters",
                token_file.display()
            ))
            .next("delete the file, and a strong one is made"));
        }
        hosts.extend(["localhost".into(), "127.0.0.1".into(), "::1".into(), address.to_string()]);
        Ok(Self {
            token: Digest::of(token),
            page_key: Hasher::labelled("openchia pages").field(token).finish().hex(),
            hosts,
        })
    }

    /// The cookie to set, if the request brings the key to the pages in its address.
    fn admit(&self, request: &Request) -> Result<Option<String>, Problem> {
        let text = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let authority = text(header::HOST).unwrap_or_default();
        // A page whose own name has been pointed at loopback still sends that name.
        let is_ours = |found: Authority| {
            self.hosts.iter().any(|host| host.eq_ignore_ascii_case(found.host().trim_matches(['[', ']'])))
        };
        if !authority.parse().is_ok_and(is_ours) {
            return Err(Problem::new(
                ProblemKind::Forbidden,
                "this server is not known by that Host: add the name with --allow-host",
            ));
        }
        if text(header::ORIGIN).is_some_and(|origin| {
            origin.split_once("://").is_none_or(|(_, rest)| !rest.eq_ignore_ascii_case(authority))
        }) {
            return Err(Problem::new(ProblemKind::Forbidden, "requests from other sites' pages are refused"));
        }

        let bearer = text(header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let is_page = request.method() == Method::GET
            && (request.uri().path() == "/" || request.uri().path().starts_with("/runs/"));
        let has_key = |pairs: Option<&str>, separator, name: &str| {
            let mut values = pairs
                .unwrap_or_default()
                .split(separator)
                .filter_map(|pair: &str| pair.trim().strip_prefix(name)?.strip_prefix('='));
            is_page && values.any(|value| Digest::of(value) == Digest::of(&self.page_key))
        };
        if has_key(request.uri().query(), '&', "key") {
            Ok(Some(format!("{COOKIE}={}; HttpOnly; SameSite=Strict; Path=/", self.page_key)))
        } else if bearer.is_some_and(|(_, token)| Digest::of(token.trim()) == self.token)
            || has_key(text(header::COOKIE), ';', COOKIE)
        {
            Ok(None)
        } else {
            Err(Problem::new(
                ProblemKind::Unauthorized,
                "send `Authorization: Bearer TOKEN`, or open the address that `openchia serve` printed",
            ))
        }
    }
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.admit(&request) {
        Ok(None) => next.run(request).await,
        Ok(Some(cookie)) => ([(header::SET_COOKIE, cookie)], Redirect::to(request.uri().path())).into_response(),
        Err(problem) => api::answer(Err(problem)),
    };
    let always = [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(always.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
