//! The program's process: forked and confined first, inspected by the host, and only then executed.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs,
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream, process::CommandExt},
    path::Path,
    process::Command,
};

use landlock::RulesetCreated;
use nix::{
    libc,
    sched::CloneFlags,
    sys::{prctl, signal::SigSet},
    unistd::{Pid, getuid, setsid},
};
use openchia_protocol::{layout, wire::Plan};

use crate::{
    furnish,
    isolate::INSIDE_ID,
    step::{Refusal, Step},
    sys,
};

/// Where each runtime looks for its trusted roots.
const CA_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
];

pub struct Held {
    pub pid: Pid,
    /// Carries a byte each way, "confined" and "go", and then the reason if `exec` fails.
    gate: UnixStream,
    program: String,
    pipes: Pipes,
}

pub struct Pipes {
    pub stdin: PipeWriter,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
}

impl Held {
    pub fn fork(plan: &Plan, ruleset: RulesetCreated) -> Result<Self, Refusal> {
        let pipe = || io::pipe().step("make a pipe");
        let ((its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr)) = (pipe()?, pipe()?, pipe()?);
        let (mut gate, mut its_gate) = UnixStream::pair().step("make a socket")?;
        let mut command = Command::new(&plan.command[0]);
        command.args(&plan.command[1..]).env_clear().envs(environment(plan)).current_dir(&plan.workdir);
        command.stdin(its_stdin).stdout(its_stdout).stderr(its_stderr);

        let Some(pid) = sys::fork(CloneFlags::empty()).step("fork")? else {
            drop(gate);
            let cause = wait_at_gate(&mut its_gate, ruleset).map_or_else(|cause| cause, |()| command.exec());
            let _ = write!(its_gate, "{cause}");
            sys::exit_now(127);
        };
        drop(its_gate);
        let mut first = [1];
        if gate.read_exact(&mut first).is_err() || first != [0] {
            return Err(io::read_to_string(first.chain(gate)).unwrap_or_default()).step("confine the program");
        }
        Ok(Self {
            pid,
            gate,
            program: plan.command[0].to_string_lossy().into(),
            pipes: Pipes { stdin, stdout, stderr },
        })
    }

    pub fn release(mut self) -> Result<Pipes, Refusal> {
        let cause =
            self.gate.write_all(&[0]).and_then(|()| io::read_to_string(&self.gate)).step("start the program")?;
        if cause.is_empty() { Ok(self.pipes) } else { Err(Refusal::Program { program: self.program, cause }) }
    }
}

fn wait_at_gate(gate: &mut UnixStream, ruleset: RulesetCreated) -> io::Result<()> {
    setsid()?;
    SigSet::empty().thread_set_mask()?;
    sys::default_signal(libc::SIGPIPE);
    // `exec` would do this anyway. Doing it now lets the host read this process's namespaces.
    prctl::set_dumpable(true)?;
    ruleset.restrict_self().map_err(io::Error::other)?;
    gate.write_all(&[0])?;
    gate.read_exact(&mut [0])
}

/// The plan's variables win over the login's. Nothing comes from the worker's own environment.
fn environment(plan: &Plan) -> BTreeMap<String, OsString> {
    let user = if getuid().as_raw() == INSIDE_ID { furnish::USER } else { "nobody" };
    let login = [
        ("HOME", layout::HOME),
        ("USER", user),
        ("LOGNAME", user),
        ("LANG", "C.UTF-8"),
        ("TZ", "UTC"),
        ("TMPDIR", "/tmp"),
    ];
    let defaults = login.into_iter().chain(CA_VARIABLES.map(|name| (name, layout::CA_BUNDLE)));
    let mut variables: BTreeMap<_, _> =
        defaults.map(|(name, value)| (name.to_owned(), OsString::from(value))).collect();
    variables.extend(plan.env.iter().cloned());

    for (name, folder) in &plan.search_paths {
        let rest = variables.remove(name).map(|rest| [":".into(), rest]);
        variables.insert(name.clone(), [folder.into()].into_iter().chain(rest.into_iter().flatten()).collect());
    }
    let mut append = |name: &str, separator: &str, value: &str| {
        let variable = variables.entry(name.into()).or_default();
        variable.push(if variable.is_empty() { "" } else { separator });
        variable.push(value);
    };
    append("PYTHONPATH", ":", layout::PYTHON_MODULES);
    if java_has_own_roots(plan) {
        append("JAVA_TOOL_OPTIONS", " ", &format!("-Djavax.net.ssl.trustStore={}", furnish::JAVA_TRUST_STORE));
    }
    variables
}

/// Java announces that variable on stderr, so it is set only for a JDK that would miss the system's store.
fn java_has_own_roots(plan: &Plan) -> bool {
    let path = plan.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.as_os_str()).unwrap_or_default();
    let java = env::split_paths(path).map(|folder| folder.join("java")).find(|java| java.exists());
    let identity = |file: &Path| fs::metadata(file).ok().map(|found| (found.dev(), found.ino()));
    java.and_then(|java| fs::canonicalize(java).ok()).is_some_and(|java| {
        identity(&java.with_file_name("../lib/security/cacerts")) != identity(furnish::JAVA_TRUST_STORE.as_ref())
    })
}
