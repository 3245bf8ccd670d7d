//! Runs a manifest's checks, each in a sandbox with no authority.

use std::path::Path;

use openchia_protocol::{
    manifest::Check,
    receipt::{CheckResult, Receipt},
    tree::Node,
};

use super::{Package, admission::admit_for_check, receipt};
use crate::{
    Error, Result,
    config::Config,
    home::Home,
    launch::{Supply, choice::Site},
    run::{self, Console, Request, again::Earlier},
    store::bundle,
};

pub fn have_passed(package: &Package, results: &[CheckResult]) -> bool {
    package.manifest.checks.iter().all(|check| results.iter().any(|result| result.name == check.name && result.passed))
}

/// `against` answers the checks that name no recording of their own.
pub async fn run_all(
    home: &Home,
    config: &Config,
    site: &Site,
    package: &Package,
    against: Option<&Earlier>,
) -> Result<Receipt> {
    let (checks, mut results) = (&package.manifest.checks, Vec::new());
    // All are opened first, so that a missing one is found before anything runs.
    let open =
        |check: &Check| check.against.as_ref().map(|file| recording(home, package, check, file.as_ref())).transpose();
    for (check, own) in checks.iter().zip(checks.iter().map(open).collect::<Result<Vec<_>>>()?) {
        let mut request =
            Request::prepare(home, config, admit_for_check(home, config, package.clone(), check)?, site.clone())
                .await?;
        if let Some(earlier) = own.as_ref().or(against) {
            earlier.answer(home, &mut request)?;
        }
        let sealed = run::run(home, config, request, Console::unattended(), &Supply::default()).await?;
        sealed.refusal.map_or(Ok(()), Err)?;
        let exit_code = sealed.ending.exit_code;
        results.push(CheckResult { name: check.name.clone(), passed: exit_code == 0, run: sealed.run.id, exit_code });
    }
    receipt::current(home, config, site, package, receipt::Additions { checks: Some(results), key: None }).await
}

fn recording(home: &Home, package: &Package, check: &Check, file: &Path) -> Result<Earlier> {
    let file = file.strip_prefix(".").unwrap_or(file);
    if !matches!(package.tree.0.get(file), Some(Node::File { .. })) {
        return Err(Error::input(format_args!(
            "the check `{}` is against {}, which is not a file of the package",
            check.name,
            file.display()
        ))
        .next("write it with `openchia export RUN --with-content -o FILE`"));
    }
    Earlier::in_package(home, bundle::open(&package.folder.join(file))?)
}
