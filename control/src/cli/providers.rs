//! `init --config`: a first config from the providers that the user picks. It names variables, and never reads their values.

use std::{env, fmt::Write, fs};

use openchia::{
    Error, OnFile, Result,
    home::{Home, if_present, write_whole},
};
use serde_json::json;

use super::{Exit, print};

struct Provider {
    name: &'static str,
    /// The variable that usually holds its key, and the host that the key is for.
    key: Option<(&'static str, &'static str)>,
    base_url: &'static str,
    apis: &'static str,
    model: &'static str,
    /// The route that a coding agent's template uses.
    agent_route: Option<&'static str>,
}

const fn local(name: &'static str, base_url: &'static str, apis: &'static str, model: &'static str) -> Provider {
    Provider { name, key: None, base_url, apis, model, agent_route: None }
}

const PROVIDERS: [Provider; 7] = [
    Provider {
        key: Some(("OPENAI_API_KEY", "api.openai.com")),
        agent_route: Some("codex"),
        ..local("openai", "https://api.openai.com/v1", "chat_completions, responses", "gpt-6.1-terra")
    },
    Provider {
        key: Some(("ANTHROPIC_API_KEY", "api.anthropic.com")),
        agent_route: Some("claude"),
        ..local("anthropic", "https://api.anthropic.com/v1", "anthropic_messages", "claude-sonnet-5-6")
    },
    Provider {
        key: Some(("OPENROUTER_API_KEY", "openrouter.ai")),
        ..local("openrouter", "https://openrouter.ai/api/v1", "chat_completions", "openrouter/auto")
    },
    local("ollama", "http://127.0.0.1:11434/v1", "chat_completions", "llama3.2"),
    local("llama-cpp", "http://127.0.0.1:8080/v1", "chat_completions, responses, anthropic_messages", "default"),
    local("lm-studio", "http://127.0.0.1:1234/v1", "chat_completions", "the-loaded-model"),
    local("vllm", "http://127.0.0.1:8000/v1", "chat_completions", "the-served-model"),
];

impl Provider {
    fn has_key(&self) -> bool {
        self.key.is_some_and(|(variable, _)| env::var_os(variable).is_some_and(|value| !value.is_empty()))
    }
}

fn pick(named: &[String]) -> Result<Vec<&'static Provider>> {
    let mut names = named.to_vec();
    if names.is_empty() {
        let found = print::list(PROVIDERS.iter().filter(|provider| provider.has_key()).map(|provider| provider.name));
        let mut menu = print::Table::default();
        for provider in &PROVIDERS {
            let state = if provider.has_key() { "is set" } else { "is not set" };
            menu.row([
                "",
                provider.name,
                &provider.key.map_or(provider.base_url.into(), |(variable, _)| format!("{variable} {state}")),
            ]);
        }
        let answer =
            print::ask(&format!("{}Which providers? The first serves the slot `writer`. [{found}] ", menu.render()))?;
        names = answer
            .filter(|answer| !answer.is_empty())
            .unwrap_or(found)
            .split([',', ' '])
            .filter(|name| !name.is_empty())
            .map(Into::into)
            .collect();
    }
    let mut picked: Vec<&Provider> = Vec::new();
    for name in names {
        let unknown = || {
            Error::input(format_args!("`{name}` is not a known provider"))
                .next(format_args!("choose from {}", print::list(PROVIDERS.iter().map(|known| known.name))))
        };
        let provider = PROVIDERS.iter().find(|known| known.name.eq_ignore_ascii_case(&name)).ok_or_else(unknown)?;
        picked.extend(picked.iter().all(|earlier| earlier.name != provider.name).then_some(provider));
    }
    Ok(picked)
}

fn render(providers: &[&Provider]) -> String {
    let (mut credentials, mut routes) = (String::new(), String::new());
    for (index, Provider { name, key, base_url, apis, model, agent_route }) in providers.iter().enumerate() {
        let mut payment = "      price: {input_per_mtok: 0, output_per_mtok: 0}\n".to_owned();
        if let Some((variable, host)) = key {
            let _ = writeln!(credentials, "      {name}: {{kind: env, variable: {variable}, hosts: [{host}]}}");
            payment = format!(
                "      credential: {name}\n      # price: {{input_per_mtok: , output_per_mtok: }}   # in dollars; a dollar cap needs it\n"
            );
        }
        for route in [if index == 0 { "writer" } else { name }].into_iter().chain(*agent_route) {
            let _ = write!(
                routes,
                "    {route}:\n      api_mode: [{apis}]\n      base_url: {base_url}\n      model: {model}\n{payment}"
            );
        }
    }
    format!(
        "openchia:
  # No package gets more than these.
  # limits: {{memory: 16GiB, time: 12h}}
  # What all runs together may spend on models in a day.
  # max_usd_per_day: 20
  egress:
    # A package's rules reach only the hosts listed here.
    allowed_hosts: []
    # Each is read on this machine, sent only to its hosts, and never enters a sandbox.
    credentials:
      # github: {{kind: command, command: [gh, auth, token], hosts: [api.github.com]}}
{credentials}  # A package's model slot is served by the route of the same name. Set each `model` to the one that you want.
  models:
{routes}"
    )
}

pub fn write_config(home: &Home, named: &[String], as_json: bool) -> Exit {
    let path = &home.config_file;
    let existing = if_present(fs::read_to_string(path)).on("read", path)?.unwrap_or_default();
    // One that was written with no routes, and never edited, holds nothing to lose.
    let existing = existing.strip_suffix(&render(&[])).unwrap_or(&existing);
    if existing.lines().any(|line| line.trim_start_matches('\u{feff}').starts_with("openchia:")) {
        return Err(Error::input(format_args!("{} already has an `openchia` section", path.display()))
            .next("edit it, or move it away first"));
    }
    let providers = pick(named)?;
    // The file may be another program's too.
    let text = if existing.is_empty() {
        render(&providers)
    } else {
        format!("{}\n\n{}", existing.trim_end(), render(&providers))
    };
    let routes: Vec<_> = openchia::config::Config::parse(&text, path)?.broker.models.keys().cloned().collect();
    write_whole(&fs::canonicalize(path).unwrap_or(path.clone()), text.as_bytes(), 0o600)?;
    let next = if routes.is_empty() {
        "no routes; for some, run it again with --provider NAME".into()
    } else {
        format!("the routes {}; check them with `openchia models --test`", print::list(&routes))
    };
    print::either(
        as_json,
        &json!({"config": path, "routes": routes}),
        format_args!("wrote {} with {next}", path.display()),
    )
}
