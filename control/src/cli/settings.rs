//! `config` and `schema`.

use clap::{Args, Subcommand};
use openchia::{
    config::{self, Config},
    store::ledger::Fact,
    terminal::note,
};
use openchia_protocol::{
    evidence::{Entry, Record, seal},
    keywords,
    manifest::Manifest,
    receipt::Receipt,
    schemars::{
        Schema as JsonSchema, schema_for,
        transform::{RecursiveTransform, Transform},
    },
};
use serde_json::{Value, json};

use super::{
    Exit, Shell,
    print::{self, Table},
};

#[derive(Args)]
pub struct ConfigCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Give each effective value, and where it came from
    Show,
    /// Check the system's config and yours, and that yours asks for no more than it may
    Validate,
}

keywords!(Format, "a format" {
    Manifest = "manifest",
    Config = "config",
    Batch = "batch",
    Journal = "journal",
    Seal = "seal",
    Statement = "statement",
    Receipt = "receipt",
    Ledger = "ledger",
});

#[derive(Args)]
pub struct Schema {
    /// manifest, config, batch, journal, seal, statement, receipt or ledger
    format: Format,
}

impl ConfigCommand {
    pub fn run(self, shell: &Shell) -> Exit {
        let settings = Config::explain(&shell.home)?;
        let files = [
            (config::SYSTEM_FILE.as_ref(), shell.config.system_digest),
            (&*shell.home.config_file, shell.config.digest),
        ];
        let files: Vec<_> =
            files.iter().filter(|(_, digest)| digest.is_some()).map(|(file, _)| file.display().to_string()).collect();
        let read = if files.is_empty() { "no config file".into() } else { files.join(" and ") };
        if let Action::Validate = self.action {
            shell.config.broker.egress.extra_roots().map_err(openchia::Error::input)?;
            shell.config.host.runtimes.iter().try_for_each(|tree| openchia::runtime::find_listed(tree).map(drop))?;
            let overruled: Vec<_> = settings
                .iter()
                .filter_map(|it| {
                    Some(format!(
                        "{}: your config says {}, and what holds is {}",
                        it.key,
                        it.overruled.as_ref()?,
                        it.value
                    ))
                })
                .collect();
            overruled.iter().for_each(note);
            let said = if overruled.is_empty() {
                format!("valid: {read}")
            } else {
                format!("{} overruled", print::count(overruled.len(), "value"))
            };
            print::either(
                shell.json,
                &json!({"valid": overruled.is_empty(), "files": files, "overruled": overruled}),
                said,
            )?;
            return Ok(u8::from(!overruled.is_empty()));
        }
        let mut table = Table::default();
        table.row(["KEY", "FROM", "VALUE"]);
        for setting in &settings {
            let yours = setting.overruled.as_ref().map(|value| format!(" (not your {value})")).unwrap_or_default();
            table.row([setting.key.clone(), setting.origin.to_string(), format!("{}{yours}", setting.value)]);
        }
        if shell.json {
            print::json(&settings)
        } else {
            print::line(format_args!("Read: {read}")).and(print::text(table.render()))
        }
    }
}

impl Schema {
    pub fn print(&self) -> Exit {
        print::json(&match self.format {
            Format::Manifest => for_editors(schema_for!(Manifest)),
            Format::Config => for_editors(schema_for!(config::File)),
            Format::Batch => for_editors(schema_for!(openchia::batch::File)),
            Format::Journal => schema_for!(Record),
            Format::Seal => schema_for!(seal::Envelope),
            Format::Statement => schema_for!(seal::Statement<seal::Claim>),
            Format::Receipt => schema_for!(seal::Statement<Receipt>),
            Format::Ledger => schema_for!(Entry<Fact>),
        })
    }
}

/// People may write one item for a list of one, and a number or a word where text is meant.
fn for_editors(mut schema: JsonSchema) -> JsonSchema {
    let loosen = |schema: &mut JsonSchema| {
        for (key, property) in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
            let Some(fields) = property.as_object_mut() else { continue };
            fields.remove("default");
            match (key.as_str(), fields.get("items").cloned()) {
                ("command", _) => property["items"] = json!({"type": ["string", "number", "boolean"]}),
                ("env", _) => property["additionalProperties"] = json!({"type": ["string", "number", "boolean"]}),
                ("models", _) => {
                    property["additionalProperties"] =
                        json!({"anyOf": [property["additionalProperties"], {"type": "null"}]})
                }
                ("egress_allowlist" | "checks" | "episodes" | "tasks", _) | (_, None) => {}
                (_, Some(item)) => {
                    *property = json!({"description": property["description"].as_str().unwrap_or_default(), "anyOf": [item, property]})
                }
            }
        }
    };
    RecursiveTransform(|schema: &mut JsonSchema| {
        if schema.get("additionalProperties") == Some(&json!(false)) {
            loosen(schema)
        }
    })
    .transform(&mut schema);
    schema
}
