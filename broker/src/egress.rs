//! Requests under a package's rules.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use openchia_protocol::{
    endpoint::Target,
    evidence::{Event, Upload, request_hash},
    rule::{Mismatch, Rule},
    units::Span,
    wire::{Incoming, RequestHead},
};
use tokio::sync::mpsc;

use crate::{
    Broker, Fatal, Sink,
    address::{self, PrivateAddress},
    client,
    denial::Failure,
    exchange::{Exchange, Stop, Unfiltered, next_piece},
    headers, lock, readiness,
    settings::Settings,
};

/// A body up to this size is recorded whole before it leaves. A larger one is streamed.
const BUFFERED_BYTES: u64 = 128 << 10;

pub async fn serve(mut exchange: Exchange<'_>, body: Incoming) -> Result<(), Fatal> {
    let result = perform(&mut exchange, body).await;
    exchange.close(result).await
}

/// A request that the package's rules and the operator's settings both allow.
struct Authorized<'a> {
    rule: &'a Rule,
    target: Target,
    settings: Arc<Settings>,
}

fn find_rule<'a>(broker: &'a Broker, head: &RequestHead) -> Result<(&'a Rule, Target), Failure> {
    if head.header("upgrade").is_some_and(|to| to != b"h2c") || head.method == "CONNECT" {
        return Err(Failure::denied("tunnels and WebSockets are not carried: use plain HTTPS requests"));
    }
    let is_plain_registry = || {
        let endpoint = head.authority.parse();
        broker.host.settings().is_ok_and(|now| endpoint.is_ok_and(|endpoint| now.egress.plain_http.contains(&endpoint)))
    };
    if !head.tls && !is_plain_registry() {
        return Err(Failure::denied("plain http is not carried: use https"));
    }
    let target = Target::parse(&head.authority, &head.target).map_err(Failure::denied)?;
    let endpoint = target.endpoint();
    let fits = broker.authority.rules.iter().map(|rule| (rule, rule.fit(&head.method, endpoint, target.path())));
    // The first rule that fits and has requests left, or else the nearest miss.
    let best = fits.rev().max_by_key(|(rule, fit)| match fit {
        Ok(()) => (true, broker.requests_made(&rule.name) < rule.max_requests, None),
        Err(mismatch) => (false, false, Some(*mismatch)),
    });
    Err(Failure::denied(match best {
        Some((rule, Ok(()))) => return Ok((rule, target)),
        None | Some((_, Err(Mismatch::Host))) => format!(
            "no rule names {endpoint}: add one to `egress_allowlist` in openchia.yaml, \
             and the host to openchia.egress.allowed_hosts in config.yaml"
        ),
        Some((Rule { name, .. }, Err(Mismatch::Path))) => {
            format!("the path is outside rule `{name}`: add it to that rule's `path_prefix` in openchia.yaml")
        }
        Some((Rule { name, .. }, Err(Mismatch::Method))) => {
            format!(
                "rule `{name}` does not allow {}: its `methods` in openchia.yaml can hold GET, HEAD and POST",
                head.method
            )
        }
        Some((Rule { name, .. }, Err(Mismatch::EncodedSlash))) => {
            format!("the path has an encoded `/`: set `allow_encoded_slash: true` on rule `{name}` in openchia.yaml")
        }
    }))
}

async fn authorize<'a>(exchange: &mut Exchange<'a>) -> Result<Authorized<'a>, Failure> {
    let (broker, head) = (exchange.broker, &exchange.head);
    let (rule, target) = find_rule(broker, head)?;
    exchange.rule = Some(rule.name.clone());
    if head.method != "POST" && head.length != Some(0) {
        return Err(Failure::denied(format_args!("a {} request must have no body", head.method)));
    }
    if target
        .url()
        .query_pairs()
        .any(|(name, _)| ["_method", "x-http-method-override"].contains(&&*name.to_lowercase()))
    {
        return Err(Failure::denied("the query asks the server to use another method"));
    }
    if head.length > Some(rule.max_request_bytes.0) {
        return Err(Failure::denied(request_too_large(rule)));
    }

    let settings = broker.host.settings().map_err(Failure::denied)?;
    readiness::check_host(&settings, rule)
        .and_then(|()| readiness::check_credential(&settings, rule))
        .map_err(Failure::denied)?;
    let host = &target.endpoint().host;
    if !settings.egress.private_hosts.contains(host) {
        // The resolver sees neither a literal address nor a name that goes to the proxy.
        let private = address::is_plainly_local(host)
            || (settings.egress.is_proxied(host)
                && address::resolve_public(&host.to_string()).await.is_err_and(|error| error.is::<PrivateAddress>()));
        if private {
            return Err(Failure::denied(PrivateAddress(host.to_string())));
        }
    }
    Ok(Authorized { rule, target, settings })
}

fn request_too_large(rule: &Rule) -> String {
    format!(
        "the request is over {}: raise `max_request_bytes` on rule `{}` in openchia.yaml",
        rule.max_request_bytes, rule.name
    )
}

fn spend_request(broker: &Broker, rule: &Rule) -> Result<(), Failure> {
    let mut made = lock(&broker.run.requests_made);
    let made = made.entry(broker.account.clone()).or_default().entry(rule.name.clone()).or_default();
    if *made >= rule.max_requests {
        let Rule { name, max_requests, .. } = rule;
        return Err(Failure::denied(format_args!(
            "rule `{name}` has made its {max_requests} requests: raise `max_requests` in openchia.yaml"
        )));
    }
    *made += 1;
    Ok(())
}

async fn perform(exchange: &mut Exchange<'_>, mut body: Incoming) -> Result<(), Stop> {
    let broker = exchange.broker;
    let buffered = match exchange.head.length {
        Some(length) if length <= BUFFERED_BYTES => {
            let read = exchange.read_body(&mut body, length as usize).await?;
            Some(read.ok_or_else(|| Failure::malformed("the body is longer than its Content-Length"))?)
        }
        _ => None,
    };
    // Whatever can take long comes first, so that the decision is fresh when the request leaves.
    let (authorized, clients, credential) = loop {
        let authorized = authorize(exchange).await?;
        let clients =
            broker.run.clients.get(&authorized.settings, &broker.run.credentials).await.map_err(Failure::transport)?;
        let credential = match &authorized.rule.credential {
            Some(name) => {
                let header = broker.run.credentials.header(&authorized.settings, name, None);
                Some(exchange.unless_abandoned(header).await?.map_err(Failure::denied)?)
            }
            None => None,
        };
        if broker.host.settings().is_ok_and(|now| Arc::ptr_eq(&now, &authorized.settings)) {
            break (authorized, clients, credential);
        }
    };
    let Authorized { rule, target, settings } = authorized;
    spend_request(broker, rule)?;
    exchange.credential.clone_from(&rule.credential);
    let (id, head) = exchange.record(true)?;
    let is_post = exchange.head.method == "POST";
    if is_post {
        broker.host.sync().await?;
    }

    let mut request =
        reqwest::Request::new(exchange.head.method.parse().expect("a rule's method"), target.url().clone());
    if !exchange.head.tls {
        request.url_mut().set_scheme("http").expect("one web scheme can replace the other");
    }
    let headers = request.headers_mut();
    *headers = headers::for_server(&exchange.head.headers);
    // A part of a compressed body cannot be decoded, and its length would mislead.
    if headers.contains_key(header::RANGE) || exchange.head.method == "HEAD" {
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    headers.extend(
        exchange.head.length.filter(|_| is_post).map(|length| (header::CONTENT_LENGTH, HeaderValue::from(length))),
    );
    if let Some((name, value)) = credential {
        headers.insert(name, value);
    }

    let patience = settings.egress.timeout;
    let sent = match buffered {
        Some(bytes) => {
            *request.body_mut() = is_post.then(|| bytes.into());
            exchange.unless_stalled(patience, clients.rules.execute(request)).await?
        }
        None => {
            let mut sink = broker.host.sink();
            let sent = upload(exchange, &clients.rules, request, (body, &mut *sink), rule, patience).await;
            let body = sink.finish()?;
            broker.host.record(Event::Upload(Upload {
                exchange: id,
                body,
                request_hash: request_hash(head, Some(body)),
            }))?;
            sent?
        }
    };
    let response = sent.map_err(|error| match client::causes(&error).find(|cause| cause.is::<PrivateAddress>()) {
        Some(private) => Failure::denied(private),
        None => Failure::transport(format_args!("{} did not answer: {}", target.endpoint(), client::describe(&error))),
    })?;
    if let (StatusCode::UNAUTHORIZED, Some(name)) = (response.status(), &rule.credential) {
        broker.run.credentials.expire(&settings, name).await;
    }
    let Rule { name, max_response_bytes: most, .. } = rule;
    let too_large = || {
        Failure::oversize(format_args!(
            "the response is over {most}: raise `max_response_bytes` on rule `{name}` in openchia.yaml"
        ))
    };
    exchange.relay(response, (most.0, too_large), patience, &mut Unfiltered).await
}

/// Sends the body as it arrives, keeping each piece before it leaves.
async fn upload(
    exchange: &mut Exchange<'_>,
    client: &reqwest::Client,
    mut request: reqwest::Request,
    (mut from, sink): (Incoming, &mut dyn Sink),
    rule: &Rule,
    patience: Span,
) -> Result<reqwest::Result<reqwest::Response>, Stop> {
    let (pieces, mut queue) = mpsc::channel::<Option<Bytes>>(1);
    // Only an explicit `None` is a clean end, so a server never takes a cut body for a whole one.
    let stream = futures_util::stream::poll_fn(move |context| {
        queue
            .poll_recv(context)
            .map(|piece| piece.ok_or_else(|| io::Error::other("the upload was cut short")).transpose())
    });
    *request.body_mut() = Some(reqwest::Body::wrap_stream(stream));
    let mut response = std::pin::pin!(client.execute(request));

    let pump = async {
        let mut sent = 0;
        loop {
            let piece = next_piece(&mut from).await?;
            if let Some(bytes) = &piece {
                sent += bytes.len() as u64;
                if sent > rule.max_request_bytes.0 {
                    return Err(Stop::from(Failure { status: 413, ..Failure::oversize(request_too_large(rule)) }));
                }
                sink.write(bytes)?;
            }
            let last = piece.is_none();
            let queued = exchange.unless_stalled(patience, pieces.send(piece)).await?;
            if last || queued.is_err() {
                return Ok(());
            }
        }
    };
    let mut pump = Box::pin(pump);
    tokio::select! {
        pumped = &mut pump => pumped?,
        early = &mut response => {
            // A server that accepts early still wants the rest. One that refuses does not.
            if early.as_ref().is_ok_and(|early| early.status().is_success()) {
                pump.await?;
            }
            return Ok(early);
        }
    }
    drop(pump);
    Ok(exchange.unless_stalled(patience, response).await?)
}
