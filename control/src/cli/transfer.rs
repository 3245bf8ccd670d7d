//! Commands that move packages and evidence between machines.

use std::path::{Path, PathBuf};

use clap::Args;
use openchia::{
    dependencies::{self, Workshop},
    package::{pack, receipt},
    store::{bundle, verify::Evidence},
    terminal::note,
};
use openchia_protocol::evidence::Event;
use serde_json::json;

use super::{
    Exit, Shell,
    packages::Named,
    print::{self, write_file},
    verify::{Subject, Trust},
};

#[derive(Args)]
pub struct Pack {
    #[command(flatten)]
    named: Named,
    /// The file to write, or - for stdout
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Add the layers of every platform that it was built for, so that it runs offline
    #[arg(long)]
    with_layers: bool,
}

#[derive(Args)]
pub struct Import {
    /// What `openchia pack` wrote
    file: PathBuf,
    #[command(flatten)]
    trust: Trust,
}

impl Pack {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, package) = (shell, self.named.find(shell).await?);
        if self.with_layers && receipt::layers_of(home, &package)?.is_empty() {
            dependencies::provide(
                &Workshop::for_package(home, config, &self.named.place.site()?, &package),
                &package,
                None,
            )
            .await?;
        }
        // Passing an imported package on is not building it.
        if package.source.is_some() || self.with_layers || receipt::stored(home, package.id)?.is_empty() {
            self.named.receipt_of(shell, &package, None).await?;
        }
        write_file(&self.output, |file| pack::pack(home, &package, self.with_layers, file))?;
        if self.output == Path::new("-") {
            return Ok(0);
        }
        let said =
            format!("wrote {} to {}; whoever imports it also needs `openchia key`", package.id, self.output.display());
        print::either(shell.json, &json!({"package": package.id, "file": self.output}), said)
    }
}

impl Import {
    pub async fn run(self, shell: &Shell) -> Exit {
        let imported = pack::import(&shell.home, &shell.config, &self.file, &self.trust.keys(shell)?).await?;
        imported.passed_over.iter().for_each(|what| note(format!("left out {what}")));
        note(format!(
            "imported it with {} and {}",
            print::count(imported.approvals, "approval"),
            print::count(imported.layers, "layer")
        ));
        print::either(shell.json, &imported, imported.package)
    }
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    subject: Subject,
    /// The bundle to write, or - for stdout
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Add bodies, logs, outputs, the package, layers, inputs and workspace. Without it the bundle has only their digests
    #[arg(long)]
    with_content: bool,
}

impl Export {
    pub fn run(self, shell: &Shell) -> Exit {
        let (evidence, mut content) = (Evidence::find(&shell.home, &self.subject.run)?, bundle::Content::default());
        let verified = evidence.verify(&self.subject.trust.keys(shell)?, |record| {
            content.blobs.extend(record.event.blobs().filter(|_| self.with_content));
            if let (Event::Started(started), true) = (&record.event, self.with_content) {
                content.snapshots.extend(started.snapshots());
            }
        })?;
        let absent = write_file(&self.output, |file| bundle::export(&shell.home, &evidence, &content, file))?;
        if absent > 0 {
            note(format!("{} no longer kept, and left out", print::count(absent, "piece")));
        }
        if self.output == Path::new("-") {
            return Ok(0);
        }
        let holds = if self.with_content { "with its content" } else { "with digests and no content" };
        let said = format!(
            "wrote run {} to {}, {holds}; a verifier also needs `openchia key`",
            verified.run,
            self.output.display()
        );
        print::either(
            shell.json,
            &json!({"run": verified.run, "bundle": self.output, "key": verified.key, "absent": absent}),
            said,
        )
    }
}
