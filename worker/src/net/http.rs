//! Parses the program's HTTP here, inside the sandbox, and passes it on as typed streams.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header::HOST};
use http_body_util::BodyExt;
use hyper::{
    body::{Body, Frame},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use openchia_protocol::wire::{Aborted, Handle, Incoming, MAX_HEAD_BYTES, Opening, Outgoing, RequestHead};
use tokio::io::{AsyncRead, AsyncWrite};

pub async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, tls: bool, http2: bool, link: Handle) {
    let (socket, service) = (TokioIo::new(socket), service_fn(move |request| forward(request, tls, link.clone())));
    // A broken connection is the program's to notice, and the host records what it saw of it.
    let _ = match http2 {
        true => {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .auto_date_header(false)
                .max_header_list_size(MAX_HEAD_BYTES as u32)
                .serve_connection(socket, service)
                .await
        }
        false => {
            http1::Builder::new()
                .auto_date_header(false)
                .max_buf_size(2 * MAX_HEAD_BYTES)
                .serve_connection(socket, service)
                .await
        }
    };
}

async fn forward(
    request: Request<hyper::body::Incoming>,
    tls: bool,
    link: Handle,
) -> Result<Response<Streamed>, Aborted> {
    let (parts, body) = request.into_parts();
    let host = parts.headers.get(HOST).map(|host| String::from_utf8_lossy(host.as_bytes()));
    let headers = parts.headers.iter().filter(|(name, _)| *name != HOST);
    let head = RequestHead {
        tls,
        method: parts.method.to_string(),
        authority: parts.uri.authority().map_or_else(|| host.unwrap_or_default().into(), ToString::to_string),
        target: parts.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
        headers: headers.map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes()))).collect(),
        length: body.size_hint().exact().or(body.is_end_stream().then_some(0)),
    };
    let mut response = Response::new(Streamed { from: None, flushed: false });
    if head.bytes() > MAX_HEAD_BYTES {
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        return Ok(response);
    }

    let (to, mut from) = link.open(Opening::Request(head)).await;
    if body.is_end_stream() {
        to.finish();
    } else {
        tokio::spawn(upload(body, to));
    }
    let head = from.head().await?;
    *response.status_mut() = StatusCode::from_u16(head.status).unwrap_or(StatusCode::BAD_GATEWAY);
    for (name, value) in head.headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value)) {
            response.headers_mut().append(name, value);
        }
    }
    response.body_mut().from = Some(from);
    Ok(response)
}

async fn upload(mut body: hyper::body::Incoming, mut to: Outgoing) {
    while let Some(frame) = body.frame().await {
        match frame.map(Frame::into_data) {
            // A refused body is still read to its end, or the client would see a broken pipe and not the reason.
            Ok(Ok(bytes)) => drop(to.send(&bytes).await),
            Ok(Err(_trailers)) => {}
            Err(_) => return to.abort("the program did not finish its request"),
        }
    }
    to.finish();
}

struct Streamed {
    from: Option<Incoming>,
    flushed: bool,
}

impl Body for Streamed {
    type Data = Bytes;
    type Error = Aborted;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Aborted>>> {
        let Some(from) = &mut self.from else { return Poll::Ready(None) };
        let next = from.poll_next(context);
        // hyper drops what it has queued when a body fails, so it first gets a turn to write that out.
        if matches!(next, Poll::Ready(Err(_))) && !std::mem::replace(&mut self.flushed, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        next.map(|next| next.map(|bytes| bytes.map(Frame::data)).transpose())
    }
}
