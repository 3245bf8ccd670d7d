//! What the fuzz targets check of code that is private to this crate.

use bytes::Bytes;
use openchia_protocol::wire::RequestHead;

use super::{Api, Operation, meter::Meter, request::ModelRequest};
use crate::{exchange::Filter, settings::Route};

/// What is forwarded passes the gate again, and has the cap that was reserved for.
pub fn model_request(bytes: &[u8]) {
    let [api, body @ ..] = bytes else { return };
    let (operation, head) = (Operation::of(Api::ALL[usize::from(*api) % Api::ALL.len()]), RequestHead::default());
    let route: Route =
        serde_json::from_str(r#"{"api_mode": [], "base_url": "https://a.example", "model": "m"}"#).unwrap();
    let name = "route".parse().unwrap();
    let Ok(mut request) = ModelRequest::parse(operation, &head, body) else { return };
    let Ok(demand) = request.demand(&name, &route) else { return };
    let sent = request.body_for(&route, demand.output_cap);
    let again = ModelRequest::parse(operation, &head, &sent).unwrap().demand(&name, &route).unwrap();
    assert_eq!((again.output_cap, again.choices), (demand.output_cap, demand.choices));
}

/// Where a stream is cut into pieces changes neither what the program gets nor what is charged.
pub fn event_stream(bytes: &[u8]) {
    let [api, size, stream @ ..] = bytes else { return };
    let read = |size: usize| {
        let mut meter = Meter::new(Api::ALL[usize::from(*api) % Api::ALL.len()], true, api & 4 == 0);
        let mut passed = stream
            .chunks(size)
            .map(|piece| meter.pass(Bytes::copy_from_slice(piece)).ok())
            .collect::<Option<Vec<_>>>()?;
        passed.push(meter.finish().ok()?);
        Some((passed.concat(), meter.usage()))
    };
    assert_eq!(read(usize::from(*size) + 1), read(usize::MAX));
}
