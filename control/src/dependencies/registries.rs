//! Where dependencies come from: the operator's registries, or else those of the user's own pip, uv and npm.

use std::{collections::BTreeMap, env, fs, num::NonZeroU16, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use openchia_broker::settings::{Credential, Settings, Source, endpoint_of};
use openchia_protocol::{
    dependencies::Ecosystem,
    endpoint::Endpoint,
    policy,
    rule::{Method, Rule},
    text::Name,
    units::Size,
};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    Error, Result,
    config::{Config, Registry, SOURCES},
};

/// All that a fetching step may reach, and how.
pub struct Access {
    pub registries: Vec<Registry>,
    pub rules: Vec<Rule>,
    pub settings: Settings,
}

fn default_of(key: &'static str) -> &'static str {
    policy::words(SOURCES, key).next().expect("the policy has it")
}

pub fn is_default_index(url: &str) -> bool {
    url.trim_end_matches('/') == default_of("pypi")
}

pub fn is_at_default_npm(url: &str) -> bool {
    url.strip_prefix(default_of("npm")).is_some_and(|path| path.starts_with('/'))
}

pub fn access(config: &Config, ecosystem: Ecosystem) -> Result<Access> {
    config.host.may_fetch(format_args!("{ecosystem} dependencies"))?;
    let own = &config.host.registries;
    let (listed, key, client) = match ecosystem {
        Ecosystem::Python => (&own.pypi, "pypi", Client::pip()?),
        Ecosystem::Node => (&own.npm, "npm", Client::npm()?),
    };
    let registries = listed.clone().unwrap_or(client.registries);
    if registries.iter().all(|registry| registry.scope.is_some()) {
        return Err(Error::input(format_args!("the operator allows no registry for {ecosystem} dependencies"))
            .next(format_args!("list one under openchia.registries.{key} in config.yaml")));
    }
    let mut hosts: Vec<_> = registries.iter().map(|registry| place_of(&registry.url)).collect();
    let mut settings = Settings::clone(&config.broker);
    let egress = &mut settings.egress;
    egress.plain_http = registries.iter().filter(|it| it.url.scheme() == "http").map(|it| place_of(&it.url)).collect();
    egress.ca_files.extend(client.ca_file.filter(|file| file.is_file()));
    hosts.extend(own.downloads.iter().cloned());
    if registries.iter().any(|registry| is_default_index(registry.url.as_str())) {
        hosts.extend(default_of("pypi_files").parse::<Endpoint>());
    }
    // Whoever named a registry meant that host, wherever it is.
    egress.private_hosts = hosts.iter().map(|host| host.host.clone()).collect();
    egress.allowed_hosts.clone_from(&hosts);

    let mut rules = Vec::new();
    for (index, host) in hosts.into_iter().enumerate() {
        let name: Name = format!("openchia.registry-{index}").parse().expect("it is a name");
        let mut credential =
            own.credentials.iter().find(|name| egress.credentials[*name].hosts.contains(&host)).cloned();
        if let (None, Some(login)) = (&credential, client.logins.iter().find(|login| login.hosts.contains(&host))) {
            egress.credentials.insert(credential.insert(name.clone()).clone(), login.clone());
        }
        rules.push(Rule {
            name,
            port: NonZeroU16::new(host.port).unwrap_or(NonZeroU16::MAX),
            host: host.host,
            path_prefix: vec!["/".parse().expect("it is a path")],
            methods: vec![Method::Get, Method::Head],
            read_only: None,
            allow_encoded_slash: true,
            max_requests: 200_000,
            max_request_bytes: Size(0),
            max_response_bytes: Size(16 << 30),
            credential,
            placeholder_env: None,
        });
    }
    Ok(Access { registries, rules, settings })
}

/// As the broker reads a request's host, where no port means 443 for either scheme.
fn place_of(url: &Url) -> Endpoint {
    Endpoint { port: url.port().unwrap_or(443), ..endpoint_of(url) }
}

/// What the user's own client is set up for. A project's files have no say in it.
#[derive(Default)]
struct Client {
    registries: Vec<Registry>,
    logins: Vec<Credential>,
    ca_file: Option<PathBuf>,
}

/// The `key = value` lines of settings files, where a later file wins, and a variable wins over all.
fn settings_of(files: impl IntoIterator<Item = PathBuf>, variables: &str) -> BTreeMap<String, String> {
    let (mut found, mut last) = (BTreeMap::<String, String>::new(), String::new());
    let tidy = |key: &str| if key.starts_with(['/', '@']) { key.into() } else { key.to_lowercase().replace('_', "-") };
    for text in files.into_iter().filter_map(|file| fs::read_to_string(file).ok()) {
        for line in
            text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with(['#', ';']))
        {
            if line.starts_with([' ', '\t']) && line.trim_start().starts_with("http") {
                found.entry(last.clone()).or_default().push_str(line);
            } else if let Some((key, value)) = line.split_once('=') {
                last = tidy(key.trim());
                found.insert(last.clone(), value.trim().trim_matches(['"', '\'']).into());
            }
        }
    }
    let set = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    found.extend(set.filter_map(|(name, value)| {
        let key = tidy(name.to_lowercase().strip_prefix(variables)?);
        (!value.is_empty()).then_some((key, value))
    }));
    found
}

fn login(host: Endpoint, username: Option<String>, secret: String) -> Credential {
    Credential { source: Source::Known(secret.into()), hosts: vec![host], header: None, scheme: None, username }
}

impl Client {
    fn pip() -> Result<Self> {
        let home = env::home_dir().unwrap_or_default();
        let config = env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let uv = settings_of(["/etc/uv/uv.toml".into(), config.join("uv/uv.toml")], "uv_");
        let files = [
            "/etc/pip.conf".into(),
            home.join(".pip/pip.conf"),
            home.join("Library/Application Support/pip/pip.conf"),
            config.join("pip/pip.conf"),
        ];
        let pip = settings_of(files.into_iter().chain(env::var_os("PIP_CONFIG_FILE").map(Into::into)), "pip_");
        let index = pip.get("index-url").or(["default-index", "index-url", "url"].iter().find_map(|key| uv.get(*key)));
        let extra = pip.get("extra-index-url").into_iter().flat_map(|urls| urls.split_whitespace());
        let mut client = Self { ca_file: pip.get("cert").map(Into::into), ..Self::default() };
        for url in [index.map_or(default_of("pypi"), String::as_str)].into_iter().chain(extra) {
            client.add(None, url, "pip")?;
        }
        Ok(client)
    }

    fn npm() -> Result<Self> {
        let own = ["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"].iter().find_map(env::var_os).map(PathBuf::from);
        let files = ["/etc/npmrc".into(), "/usr/etc/npmrc".into(), "/usr/local/etc/npmrc".into()];
        let npm = settings_of(
            files.into_iter().chain(own.or(env::home_dir().map(|home| home.join(".npmrc")))),
            "npm_config_",
        );
        let mut client = Self { ca_file: npm.get("cafile").map(Into::into), ..Self::default() };
        client.add(None, npm.get("registry").map_or(default_of("npm"), String::as_str), "npm")?;
        for (key, value) in &npm {
            let variable = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
            let Some(value) = variable.map_or(Some(value.clone()), |name| env::var(name).ok()) else { continue };
            let host = key.strip_prefix("//").and_then(|rest| rest.split('/').next()?.parse().ok());
            match (key.rsplit_once(':'), host) {
                (Some((scope, "registry")), None) => client.add(Some(scope), &value, "npm")?,
                (Some((_, "_authToken")), Some(host)) => client.logins.push(login(host, None, value)),
                (Some((_, "_auth")), Some(host)) => {
                    let pair = BASE64_STANDARD.decode(value).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                    let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
                    client.logins.extend(pair.map(|(name, secret)| login(host, Some(name.into()), secret.into())));
                }
                _ => {}
            }
        }
        Ok(client)
    }

    /// A password in the URL stays on the host, as any credential does.
    fn add(&mut self, scope: Option<&str>, text: &str, client: &str) -> Result<()> {
        let unusable = || {
            Error::input(format_args!("a registry in {client}'s own settings is not an http or https URL"))
                .next("list the registries under openchia.registries in config.yaml")
        };
        let mut url = Url::parse(text).ok().filter(|url| url.scheme().starts_with("http")).ok_or_else(unusable)?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        if let Some(password) = url.password() {
            self.logins.push(login(place_of(&url), Some(decoded(url.username())), decoded(password)));
        }
        url.set_password(None).and(url.set_username("")).map_err(|()| unusable())?;
        self.registries
            .push(Registry { scope: scope.map(Into::into), ..url.as_str().parse().map_err(|_| unusable())? });
        Ok(())
    }
}
