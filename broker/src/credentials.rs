//! Fetches secrets, and remembers each so that it can be removed from whatever comes back.

use std::{collections::HashMap, env, fs::File, io::Read, process::Stdio, sync::Mutex, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderName, HeaderValue, header::AUTHORIZATION};
use openchia_protocol::text::Name;
use secrecy::{ExposeSecret, SecretString};
use tokio::{process::Command, time::Instant};

use crate::{
    lock,
    redact::Secrets,
    settings::{Settings, Source},
};

const MAX_BYTES: usize = 16 << 10;
/// Long enough for a person to unlock a keychain.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Credentials {
    /// What each command printed, and until when it counts. Held while a command runs, so that it runs once.
    printed: tokio::sync::Mutex<HashMap<Vec<String>, (SecretString, Instant)>>,
    seen: Mutex<Secrets>,
}

/// Never holds any part of the secret.
#[derive(Debug, thiserror::Error)]
#[error("the credential `{name}` is not available: {cause}")]
pub struct Unavailable {
    name: Name,
    cause: String,
}

impl Credentials {
    pub async fn check(&self, settings: &Settings, name: &Name) -> Result<(), Unavailable> {
        self.header(settings, name, None).await.map(drop)
    }

    /// The secret as it is stored, for one that is never sent.
    pub async fn read(&self, settings: &Settings, name: &Name) -> Result<SecretString, Unavailable> {
        let unavailable = |cause: String| Unavailable { name: name.clone(), cause };
        let credential =
            settings.egress.credentials.get(name).ok_or_else(|| unavailable("it is not in config.yaml".into()))?;
        self.fetch(&credential.source).await.map_err(unavailable)
    }

    /// `bare_header` is where the host wants the bare token, if the operator did not choose a header.
    pub(crate) async fn header(
        &self,
        settings: &Settings,
        name: &Name,
        bare_header: Option<HeaderName>,
    ) -> Result<(HeaderName, HeaderValue), Unavailable> {
        let unavailable = |cause: String| Unavailable { name: name.clone(), cause };
        let secret = self.read(settings, name).await?;
        let credential = &settings.egress.credentials[name];
        let secret = secret.expose_secret().trim_start_matches('\u{feff}').trim();
        if secret.is_empty() || secret.len() > MAX_BYTES || secret.contains(char::is_control) {
            return Err(unavailable(format!("it must be one line of 1 to {MAX_BYTES} bytes, holding only the token")));
        }
        let (token, scheme) = match &credential.username {
            Some(username) => (BASE64_STANDARD.encode(format!("{username}:{secret}")), "Basic"),
            None => (secret.to_owned(), "Bearer"),
        };
        lock(&self.seen).learn([secret, &token]);

        let bare_header =
            bare_header.filter(|_| credential.header.is_none() && credential.scheme.is_none() && scheme == "Bearer");
        let scheme = if bare_header.is_some() { "" } else { credential.scheme.as_deref().unwrap_or(scheme) };
        let mut value = HeaderValue::try_from(format!("{scheme} {token}").trim_start())
            .map_err(|_| unavailable("its `scheme` cannot stand in a header".into()))?;
        value.set_sensitive(true);
        Ok((bare_header.or(credential.header.clone()).unwrap_or(AUTHORIZATION), value))
    }

    pub(crate) fn secrets(&self) -> Secrets {
        lock(&self.seen).clone()
    }

    /// After a server has turned a credential down, its command runs again.
    pub(crate) async fn expire(&self, settings: &Settings, name: &Name) {
        if let Some(Source::Command { words, .. }) = settings.egress.credentials.get(name).map(|found| &found.source) {
            self.printed.lock().await.remove(words);
        }
    }

    async fn fetch(&self, source: &Source) -> Result<SecretString, String> {
        match source {
            Source::Known(secret) => Ok(secret.clone()),
            Source::Variable(name) => env::var(&**name).map(Into::into).map_err(|_| format!("set the variable {name}")),
            Source::File(path) => {
                let mut text = String::new();
                let read = File::open(path).and_then(|file| file.take(2 * MAX_BYTES as u64).read_to_string(&mut text));
                read.map(|_| text.into()).map_err(|error| format!("cannot read {}: {error}", path.display()))
            }
            Source::Command { words, refresh } => {
                let mut printed = self.printed.lock().await;
                if let Some((secret, _)) = printed.get(words).filter(|(_, until)| Instant::now() < *until) {
                    return Ok(secret.clone());
                }
                let secret =
                    run(words).await.map_err(|cause| format!("`{}` {cause}; run it yourself to see why", words[0]))?;
                printed.insert(words.clone(), (secret.clone(), Instant::now() + refresh.0));
                Ok(secret)
            }
        }
    }
}

/// Runs in `/`, so that a package's folder cannot configure it. What it prints never reaches a message.
async fn run(words: &[String]) -> Result<SecretString, String> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    let output =
        tokio::time::timeout(COMMAND_TIMEOUT, command.output()).await.map_err(|_| "did not finish in a minute")?;
    let output = output.map_err(|error| format!("did not start ({error})"))?;
    if !output.status.success() {
        return Err(format!("failed ({})", output.status));
    }
    Ok(String::from_utf8(output.stdout).map_err(|_| "did not print text")?.into())
}
