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

keywords!(Template, "a template" { Python = "python", Node = "node", Shell = "shell", ClaudeCode = "claude-code", Codex = "codex" });

#[derive(Args)]
pub struct Init {
    /// Where the package goes
    #[arg(default_value = ".", conflicts_with = "config")]
    folder: PathBuf,
    /// python, node, shell, claude-code or codex
    #[arg(long, short, default_value = "python", conflicts_with = "config")]
    template: Template,
    /// Write the operator's config.yaml, with routes to the providers that you pick
    #[arg(long)]
    config: bool,
    /// Pick without being asked: openai, anthropic, openrouter, ollama, llama-cpp, lm-studio or vllm
    #[arg(long = "provider", value_name = "NAME", requires = "config", value_delimiter = ',')]
    providers: Vec<String>,
}

macro_rules! template {
    ($folder:literal, $name:literal from $file:literal) => {
        (
            include_str!(concat!("../../templates/", $folder, "/openchia.yaml")),
            $name,
            include_str!(concat!("../../templates/", $file)),
        )
    };
}

impl Init {
    pub fn run(&self, home: &Home, as_json: bool) -> Exit {
        if self.config {
            return providers::write_config(home, &self.providers, as_json);
        }
        let (manifest, companion, content) = match self.template {
            Template::Python => template!("python", "main.py" from "python/main.py"),
            Template::Node => template!("node", "main.mjs" from "node/main.mjs"),
            Template::Shell => template!("shell", "main.sh" from "shell/main.sh"),
            Template::ClaudeCode => template!("claude-code", "TASK.md" from "TASK.md"),
            Template::Codex => template!("codex", "TASK.md" from "TASK.md"),
        };
        let folder = fs::create_dir_all(&self.folder)
            .and_then(|()| fs::canonicalize(&self.folder))
            .on("create", &self.folder)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy().replace(' ', "-");
        let name = name.parse::<Name>().map_or("agent".into(), |name| name.to_string());
        if !write_once(&folder.join(FILE_NAME), manifest.replace("NAME", &name).as_bytes(), 0o644)? {
            return Err(Error::input(format_args!("{} already has an {FILE_NAME}", self.folder.display()))
                .next("edit it, or name a new folder"));
        }
        // A program that is already there is the one to run.
        let written = if write_once(&folder.join(companion), content.as_bytes(), 0o644)? {
            vec![FILE_NAME, companion]
        } else {
            vec![FILE_NAME]
        };
        let said = format!(
            "wrote {}; run it with `openchia run {}`",
            written.join(" and "),
            print::command([self.folder.to_string_lossy()])
        );
        print::either(as_json, &json!({"folder": folder, "written": written}), said)
    }
}
