//! One model call, from the slot through each route that is tried.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use http::{HeaderName, StatusCode, header};
use openchia_protocol::{
    evidence::{Attempt, Basis, Charge, Event, Kind, Settlement},
    manifest::Slot,
    text::Name,
    units::Usd,
    wire::Incoming,
};
use tokio::sync::SemaphorePermit;

use super::{
    MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, Operation,
    budget::{Decision, Demand},
    meter::Meter,
    request::{ModelRequest, headers_for},
};
use crate::{
    Broker, Fatal, client,
    denial::Failure,
    exchange::{Exchange, Stop, Unfiltered},
    lock,
    readiness::{self, Unready},
    settings::{Route, Settings},
};

/// Other processes settle the daily account without telling us, so a waiting call looks again this often.
const RECHECK: Duration = Duration::from_millis(100);
const MAX_COOLING: Duration = Duration::from_secs(3600);

/// Routes that asked, with `Retry-After`, to be left alone until some time.
#[derive(Default)]
pub struct Cooling(Mutex<HashMap<Name, SystemTime>>);

impl Cooling {
    fn note(&self, route: &Name, response: &reqwest::Response) {
        let Some(value) = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()) else {
            return;
        };
        let now = SystemTime::now();
        let pause = value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let pause = pause.or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(now).ok());
        lock(&self.0).extend(pause.map(|pause| (route.clone(), now + pause.min(MAX_COOLING))));
    }

    /// If every route is cooling, the one that is ready soonest answers for itself.
    fn usable(&self, routes: Vec<Name>) -> Vec<Name> {
        let (until, now) = (lock(&self.0), SystemTime::now());
        let (cooling, ready): (Vec<_>, Vec<_>) = routes.into_iter().partition(|route| until.get(route) > Some(&now));
        if ready.is_empty() {
            cooling.into_iter().min_by_key(|route| until[route]).into_iter().collect()
        } else {
            ready
        }
    }
}

pub async fn serve(mut exchange: Exchange<'_>, operation: Operation, body: Incoming) -> Result<(), Fatal> {
    (exchange.kind, exchange.api) = (Kind::Model, Some(operation.api));
    let result = async { Call::read(&mut exchange, operation, body).await?.perform().await }.await;
    exchange.close(result).await
}

struct Call<'a, 'b> {
    exchange: &'b mut Exchange<'a>,
    broker: &'a Broker,
    slot: (&'a Name, &'a Slot),
    request: ModelRequest,
    buffer: Option<SemaphorePermit<'a>>,
    attempts: u32,
}

/// An attempt whose worst case is held.
struct Hold<'a> {
    reservation: Reservation<'a>,
    exchange: u64,
    daily: bool,
}

struct Reservation<'a> {
    broker: &'a Broker,
    slot: &'a Name,
    reserved: Charge,
    /// The worst case, until more is known.
    charged: Charge,
}

/// A batch's runs share their books, so a journal that fails must not leave room held.
impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.broker.run.books.settle(&self.broker.account, self.slot, self.reserved, self.charged);
    }
}

impl<'a, 'b> Call<'a, 'b> {
    async fn read(exchange: &'b mut Exchange<'a>, operation: Operation, mut body: Incoming) -> Result<Self, Stop> {
        let broker = exchange.broker;
        let no_slot = |model: &str| {
            let slots: Vec<_> = broker.authority.models.keys().map(ToString::to_string).collect();
            Failure::denied(format_args!(
                "{model} is not one of the package's slots {slots:?}: add it, or an alias, under `models` in openchia.yaml"
            ))
        };
        if broker.authority.models.is_empty() {
            return Err(no_slot("the model").into());
        }
        let room = exchange.head.length.map_or(MAX_REQUEST_BYTES, |length| MAX_REQUEST_BYTES.min(length as usize));
        let mut buffer = broker.run.buffers.acquire_many(room as u32).await.expect("it is never closed");
        let bytes = exchange.read_body(&mut body, room).await?;
        let bytes = bytes.ok_or_else(|| Failure::request_too_large("a model request may have 32MiB at most"))?;
        let buffer = buffer.split(bytes.len());
        let request = ModelRequest::parse(operation, &exchange.head, &bytes)?;
        let slot = broker
            .authority
            .slot_for(&request.model)
            .ok_or_else(|| no_slot(&format!("the model `{}`", request.model)))?;
        exchange.rule = Some(slot.0.clone());
        Ok(Self { exchange, broker, slot, request, buffer, attempts: 0 })
    }

    async fn perform(mut self) -> Result<(), Stop> {
        let (slot, api) = (self.slot.0, self.request.operation.api);
        let settings = self.broker.host.settings().map_err(Failure::denied)?;
        let own = settings.models.get(slot).ok_or_else(|| Failure::denied(Unready::Route(slot.clone())))?;
        if !own.api_mode.contains(&api) {
            let speaks: Vec<_> = own.api_mode.iter().map(ToString::to_string).collect();
            let speaks = speaks.join(" and ");
            return Err(Failure::denied(format_args!(
                "the slot `{slot}` was called through {api}, but its route speaks {speaks}: use that API, or change `api_mode` in config.yaml"
            ))
            .into());
        }
        let routes = settings.routes_for(slot).filter(|(_, route)| route.api_mode.contains(&api));
        let mut routes =
            self.broker.run.cooling.usable(routes.map(|(name, _)| name.clone()).collect()).into_iter().peekable();
        while let Some(route) = routes.next() {
            if self.attempt(&route, routes.peek().is_some()).await? {
                break;
            }
        }
        Ok(())
    }

    /// False if the route failed before its first byte and another is to be tried.
    async fn attempt(&mut self, name: &Name, has_fallback: bool) -> Result<bool, Stop> {
        let (settings, hold, sending) = match self.reserve(name).await {
            // An earlier route failed only for now, so an unusable fallback must not make that final.
            Err(Stop::Failed(failure)) if self.attempts > 0 && failure.status != Failure::ABANDONED => {
                let reason = format!("the route failed, and its fallback `{name}` cannot be used: {}", failure.reason);
                return if has_fallback { Ok(false) } else { Err(Failure::transport(reason).into()) };
            }
            other => other?,
        };
        let route = &settings.models[name];
        self.broker.host.sync().await?;
        let mut response = match self.exchange.unless_stalled(route.timeout, sending).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                let failure =
                    Failure::transport(format_args!("the route `{name}` did not answer: {}", client::describe(&error)));
                // Once connected, the provider may have done the work.
                self.settle(
                    hold,
                    if error.is_connect() { Basis::Unbilled } else { Basis::Reservation },
                    None,
                    route,
                    Some(&failure.reason),
                )?;
                return if has_fallback { Ok(false) } else { Err(failure.into()) };
            }
            Err(failure) => {
                self.settle(hold, Basis::Reservation, None, route, Some(&failure.reason))?;
                return if has_fallback && failure.status != Failure::ABANDONED {
                    Ok(false)
                } else {
                    Err(failure.into())
                };
            }
        };

        let status = response.status();
        let limit = (MAX_RESPONSE_BYTES, || Failure::oversize("the provider's answer is over 128MiB"));
        if !status.is_success() {
            self.settle(
                hold,
                Basis::Unbilled,
                None,
                route,
                Some(&format!("the provider answered {}", status.as_u16())),
            )?;
            if let (StatusCode::UNAUTHORIZED, Some(credential)) = (status, &route.credential) {
                self.broker.run.credentials.expire(&settings, credential).await;
            }
            if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
                self.broker.run.cooling.note(name, &response);
                if has_fallback {
                    return Ok(false);
                }
            }
            return self.exchange.relay(response, limit, route.timeout, &mut Unfiltered).await.map(|()| true);
        }

        self.request.forget_body();
        self.buffer = None;
        let streams = response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if streams {
            // An event may be dropped, and a broken stream must not look whole.
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
        let mut meter = Meter::new(self.request.operation.api, streams, self.request.hide_usage);
        let relayed = async {
            self.exchange.relay(response, limit, route.timeout, &mut meter).await?;
            self.exchange.deliver(&meter.finish()?).await
        };
        let relayed = match relayed.await {
            // SDKs hang up at the last event.
            Err(Stop::Failed(failure)) if meter.closed && failure.status == Failure::ABANDONED => Ok(()),
            other => other,
        };
        let failure = if let Err(Stop::Failed(failure)) = &relayed { Some(failure.reason.as_str()) } else { None };
        let basis = if self.request.operation.is_free() { Basis::Unbilled } else { Basis::Reservation };
        self.settle(hold, basis, Some(&meter), route, failure)?;
        relayed.map(|()| true)
    }

    /// Waits until the attempt's worst case fits, under the settings of that moment, and records it.
    async fn reserve(
        &mut self,
        name: &Name,
    ) -> Result<(Arc<Settings>, Hold<'a>, impl Future<Output = reqwest::Result<reqwest::Response>> + use<>), Stop> {
        let (broker, operation) = (self.broker, self.request.operation);
        let run = &broker.run;
        'afresh: loop {
            let settings = broker.host.settings().map_err(Failure::denied)?;
            let route = settings.models.get(name).ok_or_else(|| Failure::denied(Unready::Route(name.clone())))?;
            readiness::check_price(&settings, self.slot.1, run.books.budget, (name, route)).map_err(Failure::denied)?;
            let mut demand = self.request.demand(name, route)?;
            demand.is_new_call &= self.attempts == 0;
            let client = run.clients.get(&settings, &run.credentials).await.map_err(Failure::transport)?.routes;
            let credential = match &route.credential {
                Some(credential) => {
                    let header = run.credentials.header(&settings, credential, bare_header(route));
                    Some(self.exchange.unless_abandoned(header).await?.map_err(Failure::denied)?)
                }
                None => None,
            };

            let (output_cap, reserved) = loop {
                let settled = run.books.settled.notified();
                if !broker.host.settings().is_ok_and(|now| Arc::ptr_eq(&now, &settings)) {
                    continue 'afresh;
                }
                match self.decide(&demand, settings.max_usd_per_day)? {
                    Decision::Granted { output_cap, reserved } => break (output_cap, reserved),
                    Decision::Exhausted(budget) => {
                        return Err(Failure::denied(format_args!(
                            "the slot `{}` has no room for this call in {budget}",
                            self.slot.0
                        ))
                        .into());
                    }
                    Decision::Wait => tokio::select! {
                        () = self.exchange.reply.cancelled() => return Err(Failure::abandoned().into()),
                        _ = tokio::time::timeout(RECHECK, settled) => {}
                    },
                }
            };

            let reservation = Reservation { broker, slot: self.slot.0, reserved, charged: reserved };
            self.attempts += 1;
            self.exchange.credential.clone_from(&route.credential);
            let (exchange, _) = self.exchange.record(true)?;
            let (mut headers, dropped_betas) = headers_for(operation.api, &self.exchange.head, route);
            headers.extend(credential);
            broker.host.record(Event::Attempt(Attempt {
                exchange,
                route: name.clone(),
                host: route.endpoint().to_string(),
                api: operation.api.to_string(),
                credential: route.credential.clone(),
                model_asked: self.request.model.clone(),
                model: route.model.clone(),
                reserved,
                output_cap_asked: self.request.output_cap,
                output_cap,
                dropped_betas,
            }))?;
            let request = client
                .post(operation.url(route, &self.exchange.head))
                .headers(headers)
                .body(self.request.body_for(route, output_cap));
            let hold = Hold { reservation, exchange, daily: settings.max_usd_per_day.is_some() };
            return Ok((settings, hold, async { request.send().await }));
        }
    }

    fn decide(&self, demand: &Demand, daily_cap: Option<Usd>) -> io::Result<Decision> {
        let Broker { run, host, account, .. } = self.broker;
        let Some(cap) = daily_cap else { return Ok(run.books.reserve(account, self.slot, demand, None)) };
        let mut decision = Decision::Wait;
        host.with_day(&mut |day| decision = run.books.reserve(account, self.slot, demand, Some((day, cap))))?;
        Ok(decision)
    }

    /// `basis` holds unless the meter has a reported usage.
    fn settle(
        &mut self,
        Hold { mut reservation, exchange, daily }: Hold<'_>,
        basis: Basis,
        meter: Option<&Meter>,
        route: &Route,
        failure: Option<&str>,
    ) -> io::Result<()> {
        let host = &self.broker.host;
        let usage = meter.and_then(Meter::usage);
        let (basis, charged) = match (usage, basis) {
            (Some(usage), _) => {
                (Basis::Reported, Charge { tokens: usage.total(), usd: route.price.map(|price| price.of(&usage)) })
            }
            (None, Basis::Unbilled) => (basis, Charge { tokens: 0, usd: route.price.map(|_| Usd(0)) }),
            (None, _) => (basis, reservation.reserved),
        };
        let (model_served, failure) =
            (meter.and_then(|meter| meter.model.clone()), failure.map(|reason| self.exchange.fit_to_record(reason)));
        host.record(Event::Settlement(Settlement { exchange, charged, basis, usage, model_served, failure }))?;
        if daily {
            host.with_day(&mut |day| day.settle_usd(reservation.reserved, charged))?;
        }
        reservation.charged = charged;
        Ok(())
    }
}

/// The header in which this route's provider expects a bare key.
pub(super) fn bare_header(route: &Route) -> Option<HeaderName> {
    match route.base_url.host_str()? {
        "api.anthropic.com" => Some(HeaderName::from_static("x-api-key")),
        host if host.ends_with(".openai.azure.com") => Some(HeaderName::from_static("api-key")),
        _ => None,
    }
}
