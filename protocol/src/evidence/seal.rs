//! An in-toto Statement in a DSSE envelope, signed with Ed25519.

use base64::{Engine, prelude::BASE64_STANDARD};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{FORMAT, Head, Status};
use crate::Digest;

pub const FILE_NAME: &str = "seal.json";
pub const JOURNAL_FILE_NAME: &str = "journal.jsonl";
pub const MAX_BYTES: u64 = 64 << 10;

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";

/// What the key vouches for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    pub format: u32,
    pub run: String,
    pub package: Digest,
    pub status: Status,
    pub exit_code: u8,
    /// Set for a replay, whose statement also has a predicate type of its own.
    pub replay_of: Option<String>,
    pub chain: Head,
    /// The digest of the whole journal file, which is also the statement's subject.
    pub journal: Digest,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Statement<P> {
    #[serde(rename = "_type")]
    kind: String,
    subject: serde_json::Value,
    predicate_type: String,
    predicate: P,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Envelope {
    payload_type: String,
    payload: String,
    signatures: [EnvelopeSignature; 1],
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EnvelopeSignature {
    keyid: String,
    sig: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SealError {
    #[error("the seal is not a DSSE envelope with one signature: {0}")]
    Malformed(String),
    #[error("the seal was changed, or was signed by a key that is not trusted here")]
    Untrusted,
    #[error("the seal is of a kind or version that this openchia does not know")]
    Unknown,
}

impl Predicate for Claim {
    fn subject(&self) -> (&str, Digest) {
        (JOURNAL_FILE_NAME, self.journal)
    }

    fn format(&self) -> u32 {
        self.format
    }

    fn predicate_type(&self) -> &'static str {
        if self.replay_of.is_some() { "urn:openchia:replay:v1" } else { "urn:openchia:run:v1" }
    }
}

pub fn key_id(key: &VerifyingKey) -> Digest {
    Digest::of(key.as_bytes())
}

/// DSSE's pre-authentication encoding: the bytes that are signed.
fn signed_bytes(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len()).as_bytes(), payload].concat()
}

/// What a key can vouch for.
pub trait Predicate: Serialize + DeserializeOwned {
    fn predicate_type(&self) -> &'static str;
    /// The name and digest of what it is about.
    fn subject(&self) -> (&str, Digest);
    fn format(&self) -> u32;
}

pub fn sign(predicate: &impl Predicate, key: &SigningKey) -> Vec<u8> {
    let (name, digest) = predicate.subject();
    let statement = Statement {
        kind: STATEMENT_TYPE.into(),
        subject: serde_json::json!([{"name": name, "digest": {"sha256": digest.hex()}}]),
        predicate_type: predicate.predicate_type().into(),
        predicate,
    };
    let payload = serde_json::to_vec(&statement).expect("a statement is plain data");
    let signature = key.sign(&signed_bytes(PAYLOAD_TYPE, &payload));
    let envelope = Envelope {
        payload_type: PAYLOAD_TYPE.into(),
        payload: BASE64_STANDARD.encode(payload),
        signatures: [EnvelopeSignature {
            keyid: key_id(&key.verifying_key()).hex(),
            sig: BASE64_STANDARD.encode(signature.to_bytes()),
        }],
    };
    serde_json::to_vec(&envelope).expect("an envelope is plain data")
}

/// The claim, and which of the trusted keys made it.
pub fn open<P: Predicate>(seal: &[u8], trusted: &[VerifyingKey]) -> Result<(P, VerifyingKey), SealError> {
    fn malformed(cause: impl ToString) -> SealError {
        SealError::Malformed(cause.to_string())
    }
    let Envelope { payload_type, payload, signatures: [signed] } = serde_json::from_slice(seal).map_err(malformed)?;
    let payload = BASE64_STANDARD.decode(payload).map_err(malformed)?;
    let signature =
        Signature::from_slice(&BASE64_STANDARD.decode(signed.sig).map_err(malformed)?).map_err(malformed)?;
    let message = signed_bytes(&payload_type, &payload);
    // The key id is not signed, so it must agree with the key but never vouches for it.
    let made_it =
        |key: &&VerifyingKey| key_id(key).hex() == signed.keyid && key.verify_strict(&message, &signature).is_ok();
    let key = trusted.iter().find(made_it).ok_or(SealError::Untrusted)?;
    let statement: Statement<P> = serde_json::from_slice(&payload).map_err(|_| SealError::Unknown)?;
    let kinds = (payload_type.as_str(), statement.kind.as_str(), statement.predicate_type.as_str());
    if kinds != (PAYLOAD_TYPE, STATEMENT_TYPE, statement.predicate.predicate_type())
        || statement.predicate.format() != FORMAT
    {
        return Err(SealError::Unknown);
    }
    Ok((statement.predicate, *key))
}
