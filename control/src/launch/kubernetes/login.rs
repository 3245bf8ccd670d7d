//! From a kubeconfig, or a pod's own account, to a client.

use std::{env, error::Error as StdError, sync::Arc};

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use kube::{
    Client, Config,
    client::{AuthError, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig},
};
use tower::{BoxError, ServiceBuilder};

use super::trust::OwnAuthority;
use crate::{Error, Result};

pub struct Login {
    pub client: Client,
    /// `None` inside a cluster.
    pub context: Option<String>,
    pub server: String,
}

/// The innermost cause. A parser's further lines quote the file, and a plugin's stdout is the login itself.
pub fn describe(error: &(dyn StdError + 'static)) -> String {
    let innermost = openchia_broker::causes(error).last().unwrap_or(error);
    match innermost.downcast_ref() {
        Some(AuthError::AuthExecRun { out, .. }) => {
            format!("its login command failed: {}", String::from_utf8_lossy(&out.stderr).trim())
        }
        _ => innermost.to_string().lines().next().unwrap_or_default().into(),
    }
}

pub fn refused(cause: impl std::fmt::Display) -> Error {
    Error::machine(format_args!("cannot log in to the cluster: {cause}"))
        .next("renew the login with your provider's tool, until `kubectl auth whoami` works")
}

pub async fn log_in(context: Option<String>) -> Result<Login> {
    let (mut config, context) = find(context).await?;
    // A retry of ours says why it waits, and ends.
    config.default_retry = false;
    let (url, path) = (&config.cluster_url, config.cluster_url.path().trim_end_matches('/'));
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let server = format!("{}{port}{path}", url.host().unwrap_or_default());
    let client =
        if config.proxy_url.is_some() { Client::try_from(config).map_err(Into::into) } else { direct(&config) };
    Ok(Login { client: client.map_err(|error| refused(describe(&*error)))?, context, server })
}

async fn find(context: Option<String>) -> Result<(Config, Option<String>)> {
    let has_file = env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
        || env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    if !has_file && context.is_none() {
        let nowhere = |_| {
            Error::machine("there is no kubeconfig, and this is not a pod with a service account")
                .next("set KUBECONFIG, or write ~/.kube/config with your provider's tool")
        };
        return Ok((Config::incluster().map_err(nowhere)?, None));
    }
    let unusable = |error| {
        Error::machine(format_args!("cannot use the kubeconfig: {}", describe(&error)))
            .next("`kubectl config get-contexts` lists what openchia.kubernetes.context in config.yaml may name")
    };
    let file = Kubeconfig::read().map_err(unusable)?;
    let context = context.or(file.current_context.clone());
    let options = KubeConfigOptions { context: context.clone(), ..KubeConfigOptions::default() };
    Ok((Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?, context))
}

/// kube's own client leaves Nagle's algorithm on, which would hold small frames back for 40 ms.
fn direct(config: &Config) -> Result<Client, BoxError> {
    let mut tls = config.rustls_client_config()?;
    let roots = config.root_cert.as_deref().filter(|_| !config.accept_invalid_certs);
    if let Some(verifier) = roots.and_then(|roots| OwnAuthority::new(roots, tls.crypto_provider().clone())) {
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    let mut secure = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        secure = secure.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    let http = legacy::Client::builder(TokioExecutor::new()).build(secure.enable_http1().wrap_connector(connector));
    let layers = ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer()?);
    let service = layers.layer(config.extra_headers_layer()?).map_err(BoxError::from).service(http);
    Ok(Client::new(service, &config.default_namespace))
}
