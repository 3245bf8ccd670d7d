//! `init`.

use std::{fs, path::PathBuf};

use clap::Args;
use openchia::{
    Error, OnFile,
    home::{Home, write_once},
};
use openchia_protocol::{keywords, manifest::FILE_NAME, text::Name};
use serde_json::json;

use super::{Exit, print, providers};

keywords!(Template, "a template" { Python = "python", Node = "node", Shell = "shell", ClaudeCode = "claude-code", Codex = "codex", ImplementAndCheck = "implement-and-check" });

#[derive(Args)]
pub struct Init {
    /// Where the package goes
    #[arg(default_value = ".", conflicts_with = "config")]
    folder: PathBuf,
    /// python, node, shell, claude-code, codex or implement-and-check
    #[arg(long, short, default_value = "python", conflicts_with = "config")]
    template: Template,
    /// Write the operator's config.yaml, with routes to the providers that you pick
    #[arg(long)]
    config: bool,
    /// Pick without being asked: openai, anthropic, openrouter, ollama, llama-cpp, lm-studio or vllm
    #[arg(long = "provider", value_name = "NAME", requires = "config", value_delimiter = ',')]
    providers: Vec<String>,
}

/// Files by name, each from a path below `templates/`. The manifest comes first.
macro_rules! files {
    ($($folder:literal: $($name:literal),+);+) => {
        &[$($(($name, include_str!(concat!("../../templates/", $folder, "/", $name)))),+),+]
    };
}

impl Init {
    pub fn run(&self, home: &Home, as_json: bool) -> Exit {
        if self.config {
            return providers::write_config(home, &self.providers, as_json);
        }
        let files: &[(&str, &str)] = match self.template {
            Template::Python => files!("python": "openchia.yaml", "main.py"),
            Template::Node => files!("node": "openchia.yaml", "main.mjs"),
            Template::Shell => files!("shell": "openchia.yaml", "main.sh"),
            Template::ClaudeCode => files!("claude-code": "openchia.yaml"; ".": "TASK.md"),
            Template::Codex => files!("codex": "openchia.yaml"; ".": "TASK.md"),
            Template::ImplementAndCheck => files!("../../examples/implement-and-check":
                "openchia.yaml", "README.md", "TASK.md", "agent.py", "gate.py", "implement.py", "review.py", "round.py", "task.py"),
        };
        let folder = fs::create_dir_all(&self.folder)
            .and_then(|()| fs::canonicalize(&self.folder))
            .on("create", &self.folder)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy().replace(' ', "-");
        let name = name.parse::<Name>().map_or("agent".into(), |name| name.to_string());
        let named = |line: &str| if line.starts_with("name:") { format!("name: \"{name}\"\n") } else { line.into() };
        let manifest: String = files[0].1.split_inclusive('\n').map(named).collect();
        if !write_once(&folder.join(FILE_NAME), manifest.as_bytes(), 0o644)? {
            return Err(Error::input(format_args!("{} already has an {FILE_NAME}", self.folder.display()))
                .next("edit it, or name a new folder"));
        }
        // A program that is already there is the one to run.
        let mut written = vec![FILE_NAME];
        for (name, content) in &files[1..] {
            written.extend(write_once(&folder.join(name), content.as_bytes(), 0o644)?.then_some(*name));
        }
        let flags = if manifest.contains("workspace: write") { " --workspace REPOSITORY" } else { "" };
        let said = format!(
            "wrote {}; run it with `openchia run {}{flags}`",
            print::list(&written),
            print::command([self.folder.to_string_lossy()])
        );
        print::either(as_json, &json!({"folder": folder, "written": written}), said)
    }
}
