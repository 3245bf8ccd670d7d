//! Overwrites secrets in what a server sends back. The length stays, so lengths and ranges remain true.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone, Default)]
pub struct Secrets(Arc<Vec<Finder<'static>>>);

impl Secrets {
    /// Also learns each as JSON and URLs usually spell it.
    pub fn learn<'a>(&mut self, secrets: impl IntoIterator<Item = &'a str>) {
        for secret in secrets {
            if self.knows(secret) {
                continue;
            }
            let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
            for spelling in
                [secret.into(), json.replace('/', "\\/"), json, utf8_percent_encode(secret, RESERVED).to_string()]
            {
                if !self.knows(&spelling) {
                    Arc::make_mut(&mut self.0).push(Finder::new(&spelling).into_owned());
                }
            }
        }
    }

    fn knows(&self, secret: &str) -> bool {
        self.0.iter().any(|known| known.needle() == secret.as_bytes())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remove(&self, bytes: Bytes) -> Bytes {
        let mut clean: Option<BytesMut> = None;
        for secret in self.0.iter() {
            for start in secret.find_iter(&bytes) {
                clean.get_or_insert_with(|| bytes[..].into())[start..][..secret.needle().len()].fill(b'*');
            }
        }
        clean.map_or(bytes, BytesMut::freeze)
    }

    /// For header names, which arrive in lower case.
    pub fn appear_in_name(&self, name: &str) -> bool {
        self.0
            .iter()
            .map(Finder::needle)
            .any(|secret| name.as_bytes().windows(secret.len()).any(|part| part.eq_ignore_ascii_case(secret)))
    }

    /// How many bytes at the end could be the start of a secret.
    fn open_ending(&self, bytes: &[u8]) -> usize {
        let longest = |secret: &[u8]| {
            let tail = &bytes[bytes.len().saturating_sub(secret.len() - 1)..];
            memchr::memchr_iter(secret[0], tail)
                .find(|at| secret.starts_with(&tail[*at..]))
                .map_or(0, |at| tail.len() - at)
        };
        self.0.iter().map(|secret| longest(secret.needle())).max().unwrap_or(0)
    }
}

/// Holds back only bytes that could begin a secret, so that a stream is not delayed.
pub struct Redactor {
    secrets: Secrets,
    held: Bytes,
}

impl Redactor {
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, held: Bytes::new() }
    }

    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let joined = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut clean = self.secrets.remove(joined);
        self.held = clean.split_off(clean.len() - self.secrets.open_ending(&clean));
        clean
    }

    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redactor() -> Redactor {
        let mut secrets = Secrets::default();
        secrets.learn(["sk-sk/1"]);
        Redactor::new(secrets)
    }

    #[test]
    fn a_secret_is_removed_wherever_the_chunks_break() {
        let text = br"sk-sk-sk/1 sk-sk\/1 sk-sk%2F1 sk-";
        for size in 1..=text.len() {
            let mut redactor = redactor();
            let mut seen: Vec<u8> =
                text.chunks(size).flat_map(|chunk| redactor.push(Bytes::from_static(chunk))).collect();
            seen.extend(redactor.finish());
            assert_eq!(String::from_utf8(seen).unwrap(), "sk-******* ******** ********* sk-");
        }
    }

    #[test]
    fn other_bytes_are_not_held_back() {
        assert_eq!(redactor().push("data: sk-x\n\n".into()), "data: sk-x\n\n");
    }
}
