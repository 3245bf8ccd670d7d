//! The HTTP clients, with every one of reqwest's helpful defaults turned off.

use std::{error::Error, path::PathBuf, sync::Arc, time::Duration};

use http::HeaderValue;
use openchia_protocol::endpoint::Host;
use reqwest::{Client, redirect};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::sync::Mutex;

use crate::{
    address::{self, GuardedResolver},
    credentials::Credentials,
    settings::{Egress, Settings, endpoint_of},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Pair {
    /// Refuses private addresses.
    pub rules: Client,
    /// A route's address is the operator's own word.
    pub routes: Client,
}

/// Built on first use, since loading the system's roots takes longer than starting a sandbox.
#[derive(Default)]
pub struct Clients {
    built: Mutex<Option<Built>>,
}

/// The clients, and what they were built from.
struct Built {
    settings: Arc<Settings>,
    proxy_login: Option<HeaderValue>,
    pair: Pair,
}

impl Clients {
    pub async fn get(&self, settings: &Arc<Settings>, credentials: &Credentials) -> Result<Pair, String> {
        let proxy_login = match settings.egress.proxy.as_ref().and_then(|proxy| proxy.credential.as_ref()) {
            Some(name) => Some(credentials.header(settings, name, None).await.map_err(|error| error.to_string())?.1),
            None => None,
        };
        let mut built = self.built.lock().await;
        if let Some(built) =
            built.as_ref().filter(|built| Arc::ptr_eq(&built.settings, settings) && built.proxy_login == proxy_login)
        {
            return Ok(built.pair.clone());
        }
        let (current, login) = (settings.clone(), proxy_login.clone());
        let pair =
            tokio::task::spawn_blocking(move || build(&current.egress, login).map_err(|error| describe(&*error)));
        let pair = pair.await.map_err(|error| error.to_string())??;
        *built = Some(Built { settings: settings.clone(), proxy_login, pair: pair.clone() });
        Ok(pair)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} from openchia.egress.ca_files: {cause}", file.display())]
pub struct BadRoots {
    file: PathBuf,
    cause: String,
}

impl Egress {
    pub fn extra_roots(&self) -> Result<RootCertStore, BadRoots> {
        let mut roots = RootCertStore::empty();
        for file in &self.ca_files {
            let bad = |cause: String| BadRoots { file: file.clone(), cause };
            let found = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            if roots.add_parsable_certificates(found.map_err(|error| bad(error.to_string()))?).0 == 0 {
                return Err(bad("it holds no PEM certificate".into()));
            }
        }
        Ok(roots)
    }

    pub(crate) fn is_proxied(&self, host: &Host) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| {
            !proxy.bypass.contains(host) && !self.private_hosts.contains(host) && !address::is_plainly_local(host)
        })
    }
}

fn build(egress: &Egress, proxy_login: Option<HeaderValue>) -> Result<Pair, Box<dyn Error>> {
    let mut roots = egress.extra_roots()?;
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "the other provider is C code that is slow to seed")]
    let mut tls = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];

    let builder = || {
        let builder = Client::builder()
            .tls_backend_preconfigured(tls.clone())
            .redirect(redirect::Policy::none())
            .retry(reqwest::retry::never())
            .referer(false)
            .no_proxy()
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            // A stream that the program has stopped reading must not use up the connection's window.
            .http2_initial_stream_window_size(1 << 20)
            .http2_initial_connection_window_size(1 << 30);
        let Some(url) = egress.proxy.as_ref().map(|proxy| proxy.url.clone()) else { return builder };
        let egress = egress.clone();
        let proxy = reqwest::Proxy::custom(move |target| {
            Host::of(target).filter(|host| egress.is_proxied(host)).map(|_| url.clone())
        });
        builder.proxy(proxy_login.iter().fold(proxy, |proxy, login| proxy.custom_http_auth(login.clone())))
    };
    let proxy_host = egress.proxy.as_ref().map(|proxy| endpoint_of(&proxy.url).host);
    let resolver = GuardedResolver { may_be_private: egress.private_hosts.iter().cloned().chain(proxy_host).collect() };
    Ok(Pair { rules: builder().dns_resolver(resolver).build()?, routes: builder().build()? })
}

pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The innermost cause, which is the one that says what happened and names no URL.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let cause = causes(error).last().map(ToString::to_string).unwrap_or_default();
    match cause.contains("UnknownIssuer") {
        true => format!("{cause}; if the server has a private CA, add it to openchia.egress.ca_files in config.yaml"),
        false => cause,
    }
}
