//! `doctor`, `kubernetes`, `models`, `completions` and `man`.

use std::path::PathBuf;

use clap::{Args, CommandFactory, ValueEnum};
use openchia::{
    Error, OnFile,
    doctor::{Health, diagnose},
    home::Home,
    launch::{self, choice::Choice},
    terminal::escape_lines,
};
use openchia_broker::model::probe;
use openchia_protocol::text::Name;
use serde_json::json;

use super::{
    Cli, Exit, Shell,
    print::{self, Table},
    run::EXECUTOR_VARIABLE,
};

#[derive(Args)]
pub struct Doctor {
    /// With kubernetes, try a pod in the cluster instead of this machine
    #[arg(long, env = EXECUTOR_VARIABLE, default_value = "auto")]
    executor: Choice,
}

#[derive(Args)]
pub struct Kubernetes {
    file: ClusterFile,
}

#[derive(Clone, Copy, ValueEnum)]
enum ClusterFile {
    /// The least Role that works
    Role,
    /// The seccomp profile that a `restricted` namespace needs on its nodes
    Seccomp,
}

impl Kubernetes {
    pub fn print(&self) -> Exit {
        match self.file {
            ClusterFile::Role => print::text(launch::role()),
            ClusterFile::Seccomp => print::text(launch::SECCOMP_PROFILE),
        }
    }
}

#[derive(Args)]
pub struct Models {
    /// Only these routes
    names: Vec<Name>,
    /// Make one tiny call in each API of each route
    #[arg(long)]
    test: bool,
}

#[derive(Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

#[derive(Args)]
pub struct Man {
    /// Write a page for each command into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Doctor {
    pub async fn run(&self, home: &Home, as_json: bool) -> Exit {
        let diagnosis = diagnose(home, self.executor).await;
        if as_json {
            print::json(&diagnosis)?;
        } else {
            for check in &diagnosis.checks {
                let fix =
                    check.fix.as_ref().map(|fix| format!("{:8} fix: {}\n", "", escape_lines(fix))).unwrap_or_default();
                print::text(format!("{:8} {}: {}\n{fix}", check.status, check.name, escape_lines(&check.detail)))?;
            }
            let problems = print::count(
                diagnosis.checks.iter().filter(|check| check.status == Health::Problem).count(),
                "problem",
            );
            match diagnosis.auto.filter(|_| diagnosis.can_run) {
                Some(executor) => print::line(format_args!("Runs work here: `auto` takes {executor}. {problems}."))?,
                None if diagnosis.can_run => print::line(format_args!("Runs work in the cluster. {problems}."))?,
                None => print::line(format_args!("Nothing can run here yet. {problems}."))?,
            };
        }
        Ok(u8::from(!diagnosis.can_run))
    }
}

impl Models {
    pub async fn run(self, shell: &Shell) -> Exit {
        let settings = &shell.config.broker;
        if let Some(unknown) = self.names.iter().find(|name| !settings.models.contains_key(*name)) {
            return Err(
                Error::input(format_args!("there is no route `{unknown}`")).next("`openchia models` lists them")
            );
        }
        let (run, mut table, mut rows, mut failed) = (
            openchia_broker::Run::new(&openchia_broker::Purse::new(None), "probe"),
            Table::default(),
            Vec::new(),
            false,
        );
        table.row(["ROUTE", "MODEL", "HOST", "APIS", "$ PER MTOK", "FALLBACKS", if self.test { "TEST" } else { "" }]);
        for (name, route) in
            settings.models.iter().filter(|(name, _)| self.names.is_empty() || self.names.contains(name))
        {
            let mut tests = Vec::new();
            for api in route.api_mode.iter().filter(|_| self.test) {
                let outcome = probe(&run, settings, route, *api).await;
                failed |= outcome.is_err();
                tests.push((api, outcome));
            }
            let price = route.price.map_or("unknown".into(), |price| {
                format!("{} in, {} out", price.input_per_mtok, price.output_per_mtok)
            });
            let verdicts = tests.iter().map(|(api, outcome)| {
                format!(
                    "{api}: {}",
                    outcome.as_ref().map_or_else(Clone::clone, |took| format!("ok in {}", print::duration(*took)))
                )
            });
            table.row([
                name.to_string(),
                route.model.clone(),
                route.endpoint().to_string(),
                print::list(&route.api_mode),
                price,
                print::list(&route.fallbacks),
                print::list(verdicts),
            ]);
            let tests: Vec<_> = tests
                .into_iter()
                .map(|(api, outcome)| json!({"api": api, "ok": outcome.is_ok(), "error": outcome.err()}))
                .collect();
            rows.push(json!({
                "route": name, "model": route.model, "host": route.endpoint(), "api_mode": route.api_mode,
                "credential": route.credential, "price": route.price, "fallbacks": route.fallbacks, "tests": tests,
            }));
        }
        match (shell.json, rows.is_empty()) {
            (true, _) => print::json(&rows),
            (false, true) => print::line("There are no routes. `openchia init --config --provider NAME` writes some."),
            (false, false) => print::text(table.render()),
        }?;
        Ok(failed.into())
    }
}

impl Completions {
    pub fn print(&self) -> Exit {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "openchia", &mut script);
        print::text(script)
    }
}

impl Man {
    pub fn print(&self) -> Exit {
        if let Some(folder) = &self.out {
            return std::fs::create_dir_all(folder)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
                .map(|()| 0)
                .on("write to", folder);
        }
        let mut page = Vec::new();
        clap_mangen::Man::new(Cli::command()).render(&mut page)?;
        print::text(page)
    }
}
