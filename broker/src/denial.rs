//! Answers that the broker gives in a server's place.

use std::fmt::Display;

use openchia_protocol::evidence::Outcome;
use serde_json::json;

use crate::model::Api;

#[derive(Clone, Debug)]
pub struct Failure {
    pub outcome: Outcome,
    pub status: u16,
    pub reason: String,
}

impl Failure {
    fn new(outcome: Outcome, status: u16, reason: impl Display) -> Self {
        Self { outcome, status, reason: reason.to_string() }
    }

    pub fn denied(reason: impl Display) -> Self {
        Self::new(Outcome::Denied, 403, reason)
    }

    pub fn malformed(reason: impl Display) -> Self {
        Self::new(Outcome::Denied, 400, reason)
    }

    pub fn request_too_large(reason: impl Display) -> Self {
        Self::new(Outcome::Denied, 413, reason)
    }

    pub fn oversize(reason: impl Display) -> Self {
        Self::new(Outcome::Oversize, 502, reason)
    }

    pub fn transport(reason: impl Display) -> Self {
        Self::new(Outcome::TransportError, 502, reason)
    }

    pub fn timeout(silence: impl Display) -> Self {
        Self::new(Outcome::TransportError, 504, format_args!("the server was silent for {silence}"))
    }

    /// 499 is never sent: nobody is there to hear it.
    pub fn abandoned() -> Self {
        Self::new(Outcome::TransportError, Self::ABANDONED, "the program closed the request")
    }

    pub const ABANDONED: u16 = 499;
    /// A replayed failure, whose recorded answer the program has had in full.
    pub const ALREADY_TOLD: u16 = 0;

    /// In the error shape of the API that was called, so that its SDK shows the reason.
    pub fn body(&self, api: Option<Api>) -> Vec<u8> {
        let message = format!("openchia: {}", self.reason);
        let kind = match self.status {
            400 => "invalid_request_error",
            403 => "permission_error",
            413 => "request_too_large",
            _ => "api_error",
        };
        let body = match api {
            Some(Api::AnthropicMessages) => json!({"type": "error", "error": {"type": kind, "message": message}}),
            _ => json!({"error": {"message": message, "type": kind, "param": null, "code": self.outcome}}),
        };
        format!("{body}\n").into_bytes()
    }
}
