//! Commands that build a package and say what is in it.

use std::path::PathBuf;

use clap::Args;
use openchia::{
    Error, Result, approval,
    dependencies::{self, Workshop, target::Platform},
    package::{Package, checks, receipt, sbom},
    review::{package::PackageView, versions},
    run::again::Earlier,
    store::verify::Evidence,
    terminal::note,
};
use openchia_protocol::receipt::Receipt;
use serde_json::json;

use super::{
    Exit, Shell, describe,
    print::{self, Table},
    run::Where,
    verify::Trust,
};

#[derive(Args)]
pub struct Named {
    /// A folder with an openchia.yaml, a package's id, or the start of one
    #[arg(default_value = ".")]
    pub package: PathBuf,
    #[command(flatten)]
    pub place: Where,
}

#[derive(Args)]
pub struct Build {
    #[command(flatten)]
    named: Named,
    /// Make the layers for another target, such as linux/arm64 or linux/amd64/musl/python3.12
    #[arg(long = "platform", value_name = "PLATFORM")]
    platforms: Vec<Platform>,
    /// Sign the receipt with this SSH key too, which then cannot approve the package
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    named: Named,
    /// Compare it with the last version that was approved
    #[arg(long)]
    diff: bool,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    named: Named,
    /// Answer their requests from this run or bundle, and give them its inputs
    #[arg(long, value_name = "RUN|FILE")]
    against: Option<PathBuf>,
    #[command(flatten)]
    trust: Trust,
}

impl Named {
    pub async fn find(&self, shell: &Shell) -> Result<Package> {
        Package::find(&shell.home, &shell.config, &self.place.site()?, &self.package).await
    }

    pub async fn receipt_of(&self, shell: &Shell, package: &Package, key: Option<PathBuf>) -> Result<Receipt> {
        receipt::current(
            &shell.home,
            &shell.config,
            &self.place.site()?,
            package,
            receipt::Additions { key, checks: None },
        )
        .await
    }

    pub async fn sbom(self, shell: &Shell) -> Exit {
        print::json(&sbom::cyclonedx(&self.receipt_of(shell, &self.find(shell).await?, None).await?))
    }

    pub async fn receipt(self, shell: &Shell) -> Exit {
        let receipt = self.receipt_of(shell, &self.find(shell).await?, None).await?;
        if shell.json {
            return print::json(&receipt);
        }
        let mut table = Table::default();
        table.field("Package", format_args!("{} {}", receipt.name, receipt.package));
        table.field(
            "Built",
            format_args!("{} by {}, with openchia {}", print::time(receipt.built), receipt.by, receipt.openchia),
        );
        table.section("Builders", receipt::builders(&shell.home, receipt.package)?.iter().map(|key| key.fingerprint()));
        table.field("Files", receipt.files.len());
        table.section("Locks", receipt.locks.iter().map(|(ecosystem, digest)| format!("{ecosystem} {digest}")));
        table.section("Layers", receipt.layers.iter().map(|layer| format!("{} {}", layer.target, layer.snapshot)));
        table.section("Runtime", receipt.runtime.as_ref().map(super::screen::runtime));
        let critical = receipt.scan.critical().count();
        table.field(
            "Scan",
            format_args!("{critical} critical, {}", print::count(receipt.scan.findings.len() - critical, "warning")),
        );
        table.section("Checks", receipt.checks.iter().map(outcome));
        print::text(table.render())
    }
}

fn outcome(check: &openchia_protocol::receipt::CheckResult) -> String {
    match check.passed {
        true => format!("{} passed, in run {}", check.name, check.run),
        false => format!("{} FAILED with exit {}: see `openchia logs {}`", check.name, check.exit_code, check.run),
    }
}

impl Build {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, site) = (shell, self.named.place.site()?);
        let package = self.named.find(shell).await?;
        let mut layers = Vec::new();
        for platform in self.platforms.iter().map(Some).chain(self.platforms.is_empty().then_some(None)) {
            layers.extend(
                dependencies::provide(&Workshop::for_package(home, config, &site, &package), &package, platform)
                    .await?,
            );
        }
        let receipt = self.named.receipt_of(shell, &package, self.key).await?;
        if let count @ 1.. = receipt.scan.critical().count() {
            note(format!(
                "the scan has {}: `openchia show {}` lists them",
                print::count(count, "critical finding"),
                package.id.short()
            ));
        }
        package.ask_if_needed(home, config)?;
        let whole = json!({"package": package.id, "name": package.manifest.name, "files": package.file_count(), "layers": layers});
        print::either(shell.json, &whole, package.id)
    }
}

/// How the package differs from the version that was approved last, if one was and is still kept.
pub fn since_last_approval(shell: &Shell, package: &Package, with_lines: bool) -> Result<Option<versions::Versions>> {
    let earlier = approval::predecessor(&shell.home, package)?.and_then(|(id, _)| Package::open(&shell.home, id).ok());
    earlier.map(|earlier| versions::compare(&earlier, package, with_lines)).transpose()
}

impl Show {
    pub async fn run(self, shell: &Shell) -> Exit {
        let package = self.named.find(shell).await?;
        if self.diff {
            let none = || {
                Error::input(format_args!("no other version of {} is approved", package.manifest.name))
                    .next("`openchia show` has all of it")
            };
            let versions = since_last_approval(shell, &package, true)?.ok_or_else(none)?;
            return if shell.json { print::json(&versions) } else { print::text(describe::changes(&versions, true)) };
        }
        let view = PackageView::of(&shell.home, &shell.config, &self.named.place.site()?, &package).await?;
        if shell.json { print::json(&view) } else { print::text(describe::package(shell, &package, &view)) }
    }
}

impl Check {
    pub async fn run(self, shell: &Shell) -> Exit {
        let (Shell { home, config, .. }, package) = (shell, self.named.find(shell).await?);
        if package.manifest.checks.is_empty() {
            return Err(Error::input(format_args!("{} has no checks", package.manifest.name))
                .next("add `checks: [{name: tests, command: [pytest]}]` to openchia.yaml"));
        }
        let open = |run: &PathBuf| Earlier::open(home, Evidence::find(home, run)?, &self.trust.keys(shell)?);
        let against = self.against.as_ref().map(open).transpose()?;
        let results =
            checks::run_all(home, config, &self.named.place.site()?, &package, against.as_ref()).await?.checks;
        match shell.json {
            true => print::json(&results),
            false => results.iter().try_fold(0, |_, check| print::line(outcome(check))),
        }?;
        Ok(u8::from(!checks::have_passed(&package, &results)))
    }
}
