//! The commands, and what all of them share.

mod again;
mod approvals;
mod background;
mod batch;
mod changes;
mod console;
mod describe;
mod evidence;
mod gc;
mod init;
mod ledger;
mod logs;
mod machine;
mod mcp;
mod packages;
mod print;
mod providers;
mod receipt;
mod run;
mod screen;
mod search;
mod serve;
mod settings;
mod transfer;
mod tree;
mod verify;

use clap::{Args, Parser, Subcommand};
use openchia::{Result, config::Config, home::Home, launch::Supply, store::recovery, terminal::escape_lines};
use openchia_protocol::evidence::Ending;

/// Runs agent code with no network and no secrets, and signs what it did.
///
/// OPENCHIA_HOME, if set, holds config.yaml, the key and the store.
#[derive(Parser)]
#[command(name = "openchia", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Build, admit and run a package, and seal its evidence
    Run(run::Run),
    /// Run one command, in a writable folder that holds only the files named
    Exec(run::Exec),
    /// Run the tasks of a file side by side, under one budget
    Batch(batch::BatchCommand),
    /// Offer sandboxes to an agent, as an MCP server on stdio
    Mcp(mcp::Offer),
    /// Offer sandboxes as a JSON API, and runs as pages
    Serve(serve::Serve),
    /// Start a package, or with --config the operator's config
    Init(init::Init),
    /// Copy a folder into the store, install its dependencies, and print its id
    Build(packages::Build),
    /// Show what a package may do
    Show(packages::Show),
    /// Run a package's checks, with no authority
    Check(packages::Check),
    /// Show what a package's signed build receipt says
    Receipt(packages::Named),
    /// Print a package's bill of materials as CycloneDX
    Sbom(packages::Named),
    /// Grant a package's authority, for this one digest
    Approve(approvals::Approve),
    /// Turn a package down, and say why
    Decline(approvals::Decline),
    /// Withdraw an approval, from live runs too
    Revoke(approvals::Revoke),
    /// List all that waits for a person
    Pending,
    /// Write a package with its receipts and approvals as one file
    Pack(transfer::Pack),
    /// Check a packed package, and bring it into the store
    Import(transfer::Import),
    /// List runs, newest first
    Runs(search::Runs),
    /// Count runs, failures, denials and spend
    Stats(search::Stats),
    /// Print what a run wrote to stdout and stderr
    Logs(logs::Logs),
    /// List a run's output files, or copy them out
    Outputs(logs::Outputs),
    /// Review a run
    Evidence(evidence::Review),
    /// Write a run as one HTML page
    Report(evidence::Report),
    /// Run again with every answer served from the record: no network, credentials or cost
    Replay(again::Replay),
    /// Replay what an unfinished run recorded, then go on live
    Resume(again::Resume),
    /// Cancel a run: ask, wait, then kill
    Stop(background::Named),
    /// Wait for a run to end, and exit with its code
    Wait(background::Wait),
    /// Let a run that --step has paused go on
    Next(background::Named),
    /// Show what a run changed in its workspace
    Diff(changes::Diff),
    /// Make a branch of those changes
    Apply(changes::Apply),
    /// Check a run or a bundle, offline
    Verify(verify::Verify),
    /// Write a run's evidence as a portable bundle
    Export(transfer::Export),
    /// List the signed log of approvals, keys and runs
    Ledger(ledger::LedgerCommand),
    /// Free space in the store
    Gc(gc::Gc),
    /// Show or check the effective config
    Config(settings::ConfigCommand),
    /// Print the JSON Schema of a format
    Schema(settings::Schema),
    /// Print the public key as PEM
    Key(ledger::Key),
    /// Try each executor, and check the config, credentials and store
    Doctor(machine::Doctor),
    /// Print a file that a cluster needs
    Kubernetes(machine::Kubernetes),
    /// List the model routes, and test them
    Models(machine::Models),
    /// Print shell completions
    Completions(machine::Completions),
    /// Print the manual page
    Man(machine::Man),
}

/// What a command starts from.
pub struct Shell {
    home: Home,
    config: Config,
    json: bool,
    supply: Supply,
}

/// The process's exit code.
type Exit = Result<u8>;

pub fn main() -> u8 {
    let command = std::env::args_os().skip(1).find(|word| word != "--json").unwrap_or_default();
    // A run's caller must be able to tell our failures from the program's.
    let runs_a_program = ["run", "exec", "replay", "resume", "wait"].iter().any(|name| command == *name);
    let failure = |usual| if runs_a_program { Ending::OUR_FAILURE } else { usual };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the kernel gives an event queue");
    let outcome = runtime.block_on(async {
        let home = Home::locate();
        // Before the arguments are parsed, which takes as long as the worker needs for its namespaces.
        let loaded = match (&home, run::Launch::likely_executor().filter(|_| runs_a_program && command != "wait")) {
            (Ok(home), Some(choice)) => Supply::with_head_start(home, choice).await,
            (Ok(home), None) => Config::load(home).map(|config| (config, Supply::default())),
            (Err(error), _) => Err(error.clone()),
        };
        match parse() {
            Ok(cli) => dispatch(cli, home?, loaded).await,
            Err(error) => {
                let _ = error.print();
                Ok(if error.use_stderr() { failure(2) } else { 0 })
            }
        }
    });
    std::mem::forget(runtime);
    outcome.unwrap_or_else(|error| {
        let next = error.next_step.map(|step| format!("\n  next: {}", escape_lines(&step))).unwrap_or_default();
        openchia::terminal::aside(format_args!("openchia: {}{next}", escape_lines(&error.cause)));
        failure(1)
    })
}

/// Describing every command takes a twentieth of a short run, so the two that matter are first tried alone.
fn parse() -> Result<Cli, clap::Error> {
    fn only<A: Args>(name: &'static str) -> Option<A> {
        let words = std::env::args_os().skip(1);
        A::from_arg_matches_mut(&mut A::augment_args(clap::Command::new(name)).try_get_matches_from(words).ok()?).ok()
    }
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let command =
        match words.first().filter(|_| !words.iter().any(|word| word == "--json")).and_then(|word| word.to_str()) {
            Some("run") => only("run").map(Command::Run),
            Some("exec") => only("exec").map(Command::Exec),
            _ => None,
        };
    command.map_or_else(Cli::try_parse, |command| Ok(Cli { command, json: false }))
}

async fn dispatch(Cli { command, json }: Cli, home: Home, loaded: Result<(Config, Supply)>) -> Exit {
    let (config, supply) = match &command {
        Command::Completions(arguments) => return arguments.print(),
        Command::Kubernetes(arguments) => return arguments.print(),
        Command::Man(arguments) => return arguments.print(),
        Command::Schema(arguments) => return arguments.print(),
        Command::Init(arguments) => return arguments.run(&home, json),
        // Without the config nothing may be signed, since it can name the key.
        Command::Doctor(arguments) if loaded.is_err() => return arguments.run(&home, json).await,
        _ => loaded?,
    };
    recovery::recover(&home, &config).await?;
    let shell = &Shell { home, config, json, supply };
    match command {
        Command::Run(arguments) => arguments.run(shell).await,
        Command::Exec(arguments) => arguments.run(shell).await,
        Command::Build(arguments) => arguments.run(shell).await,
        Command::Show(arguments) => arguments.run(shell).await,
        Command::Check(arguments) => arguments.run(shell).await,
        Command::Receipt(arguments) => arguments.receipt(shell).await,
        Command::Sbom(arguments) => arguments.sbom(shell).await,
        Command::Approve(arguments) => arguments.run(shell).await,
        Command::Decline(arguments) => arguments.run(shell).await,
        Command::Revoke(arguments) => arguments.run(shell).await,
        Command::Pending => approvals::pending(shell),
        Command::Pack(arguments) => arguments.run(shell).await,
        Command::Import(arguments) => arguments.run(shell).await,
        Command::Config(arguments) => arguments.run(shell),
        Command::Runs(arguments) => arguments.run(shell),
        Command::Stats(arguments) => arguments.run(shell),
        Command::Logs(arguments) => arguments.run(shell),
        Command::Outputs(arguments) => arguments.run(shell),
        Command::Evidence(arguments) => arguments.run(shell),
        Command::Stop(arguments) => arguments.stop(shell).await,
        Command::Wait(arguments) => arguments.run(shell).await,
        Command::Next(arguments) => arguments.next(shell).await,
        Command::Batch(arguments) => arguments.run(shell).await,
        Command::Mcp(arguments) => arguments.serve_mcp(shell).await,
        Command::Serve(arguments) => arguments.run(shell).await,
        Command::Diff(arguments) => arguments.run(shell),
        Command::Apply(arguments) => arguments.run(shell),
        Command::Verify(arguments) => arguments.run(shell),
        Command::Report(arguments) => arguments.run(shell),
        Command::Replay(arguments) => arguments.run(shell).await,
        Command::Resume(arguments) => arguments.run(shell).await,
        Command::Export(arguments) => arguments.run(shell),
        Command::Ledger(arguments) => arguments.run(shell).await,
        Command::Gc(arguments) => arguments.run(shell).await,
        Command::Key(arguments) => arguments.run(shell).await,
        Command::Doctor(arguments) => arguments.run(&shell.home, json).await,
        Command::Models(arguments) => arguments.run(shell).await,
        Command::Completions(_) | Command::Kubernetes(_) | Command::Man(_) | Command::Schema(_) | Command::Init(_) => {
            unreachable!("they returned above")
        }
    }
}
