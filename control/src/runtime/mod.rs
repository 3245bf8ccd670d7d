//! The runtime of a sandbox without an image: which of the host's trees it sees.

mod installation;
mod libraries;
pub mod pin;

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::Read,
    path::{Component, Path, PathBuf},
};

use openchia_protocol::{
    dependencies::Layer, evidence::Runtime, layout, manifest::Workdir, policy, text::matches_pattern,
    tree::is_executable,
};

use crate::{
    Error, OnFile, Result,
    config::Config,
    home::{Home, names_in},
    package::{Package, snapshot},
};

const POLICY: &str = include_str!("../../../policies/filesystem.policy");
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The kernel's own limit on interpreters that are scripts.
const MAX_INTERPRETERS: usize = 5;

pub struct HostRuntime {
    pub trees: Vec<PathBuf>,
    /// `PATH` inside.
    pub path: OsString,
    /// The executable that ends up running, after any `#!` lines.
    executable: PathBuf,
}

struct Resolver<'a> {
    package: Option<&'a Package>,
    trees: Vec<PathBuf>,
    /// Folders that go ahead of the system's on `PATH`.
    programs: Vec<PathBuf>,
}

impl HostRuntime {
    pub fn resolve(home: &Home, config: &Config, package: &Package, layers: &[Layer], program: &OsStr) -> Result<Self> {
        let interpreter = |layer: &Layer| crate::dependencies::interpreter(&package.manifest, layer.ecosystem);
        let brings_it = |layer: &&Layer| {
            let programs = snapshot::folder(home, layer.snapshot).join(layer.ecosystem.programs());
            !program.as_encoded_bytes().contains(&b'/') && programs.join(program).exists()
        };
        let program = layers.iter().find(brings_it).map_or(program, |layer| interpreter(layer).as_ref());
        let companions = layers.iter().map(interpreter).chain(package.companions.iter().map(String::as_str));
        Self::with(home, config, Some(package), companions.collect(), program)
    }

    pub fn of_program(home: &Home, config: &Config, program: &str) -> Result<Self> {
        Self::with(home, config, None, Vec::new(), program.as_ref())
    }

    fn with(
        home: &Home,
        config: &Config,
        package: Option<&Package>,
        companions: Vec<&str>,
        program: &OsStr,
    ) -> Result<Self> {
        let mut resolver = Resolver { package, trees: system_trees()?, programs: Vec::new() };
        for tree in &config.host.runtimes {
            resolver.expose(find_listed(tree)?);
            resolver.expose(tree.clone());
            let own = if tree.is_file() { tree.with_file_name("") } else { tree.clone() };
            resolver
                .programs
                .push([tree.join("bin"), tree.join(".bin")].into_iter().find(|folder| folder.is_dir()).unwrap_or(own));
        }
        for companion in companions.into_iter().filter(|companion| *companion != program) {
            resolver.locate(companion.as_ref())?;
        }
        let mut executable = resolver.locate(program)?;
        for _ in 0..MAX_INTERPRETERS {
            let Some(interpreter) = interpreter_of(&executable)? else { break };
            executable = resolver.locate(&interpreter)?;
        }
        resolver.check_trees(home, config)?;
        let path = env::join_paths(resolver.programs.into_iter().chain(env::split_paths(SYSTEM_PATH)))
            .map_err(Error::input)?;
        Ok(Self { trees: resolver.trees, path, executable })
    }

    pub fn record(&self, home: &Home) -> Result<Runtime> {
        let observed =
            self.trees.iter().filter(|tree| !tree.is_symlink()).map(|tree| tree.display().to_string()).collect();
        Ok(Runtime::Host { files: libraries::digests(home, &self.executable)?, observed })
    }
}

/// Where an entry of `openchia.runtimes` leads.
pub fn find_listed(tree: &Path) -> Result<PathBuf> {
    let found = fs::canonicalize(tree).on("find the runtime", tree);
    found.map_err(|error| error.next("install it, or take it out of openchia.runtimes in config.yaml"))
}

fn system_trees() -> Result<Vec<PathBuf>> {
    let mut trees = Vec::new();
    for path in policy::words(POLICY, "host").map(Path::new) {
        match (path.parent(), path.file_name().and_then(OsStr::to_str)) {
            (Some(folder), Some(pattern)) if pattern.ends_with('*') => {
                trees.extend(
                    names_in(folder)?
                        .iter()
                        .filter(|name| matches_pattern(pattern, name))
                        .map(|name| folder.join(name)),
                );
            }
            _ => trees.push(path.into()),
        }
    }
    trees.retain(|tree| tree.exists());
    Ok(trees)
}

/// The program that a script's `#!` line names, looking through `env`.
fn interpreter_of(file: &Path) -> Result<Option<OsString>> {
    let mut start = Vec::with_capacity(256);
    File::open(file).and_then(|file| file.take(256).read_to_end(&mut start)).on("read", file)?;
    let Some(line) = start.strip_prefix(b"#!").and_then(|rest| rest.split(|byte| *byte == b'\n').next()) else {
        return Ok(None);
    };
    if line.ends_with(b"\r") {
        return Err(Error::input(format_args!(
            "the #! line of {} ends in CRLF, so Linux cannot find its interpreter",
            file.file_name().unwrap_or_default().display()
        ))
        .next("save it with LF line endings, or name the interpreter in `command`"));
    }
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let first = words.next();
    let through_env = first
        .filter(|first| first.ends_with("/env"))
        .and_then(|_| words.find(|word| !word.starts_with('-') && !word.contains('=')));
    Ok(through_env.or(first).map(Into::into))
}

impl Resolver<'_> {
    fn is_exposed(&self, path: &Path) -> bool {
        self.trees.iter().any(|tree| path.starts_with(tree))
    }

    fn expose(&mut self, tree: PathBuf) {
        if !self.is_exposed(&tree) {
            self.trees.retain(|known| !known.starts_with(&tree));
            self.trees.push(tree);
        }
    }

    /// The host's file behind a name that the sandbox will execute.
    fn locate(&mut self, program: &OsStr) -> Result<PathBuf> {
        let path = Path::new(program);
        if !program.as_encoded_bytes().contains(&b'/') {
            return self.search(program);
        }
        let Some(package) = self.package else { return self.adopt(path) };
        let start = if package.manifest.workdir == Workdir::Package { layout::PACKAGE } else { layout::WORKSPACE };
        let inside = Path::new(start).join(path);
        let Ok(relative) = inside.strip_prefix(layout::PACKAGE).or(inside.strip_prefix(start)) else {
            // An input is not on the host at this path. The worker reports it if it cannot run.
            return if path.starts_with(layout::INPUTS) { Ok("/usr/bin/env".into()) } else { self.adopt(path) };
        };
        let file = package.folder.join(relative);
        match fs::metadata(&file)
            .ok()
            .filter(|found| found.is_file() && !relative.components().any(|part| part == Component::ParentDir))
        {
            Some(found) if is_executable(&found) => Ok(file),
            Some(_) => Err(Error::input(format_args!("{} is not executable", path.display()))
                .next("run `chmod +x` on it, or name its interpreter first")),
            None => Err(Error::input(format_args!("{} is not in the package", path.display()))
                .next("check the name and the ignore files; `exec` takes files with --file")),
        }
    }

    /// The operator's runtimes come first, then the user's own `PATH`, then the system's.
    fn search(&mut self, name: &OsStr) -> Result<PathBuf> {
        let user_path = env::var_os("PATH").unwrap_or_default();
        let folders =
            self.programs.clone().into_iter().chain(env::split_paths(&user_path)).chain(env::split_paths(SYSTEM_PATH));
        let runs = |file: &PathBuf| fs::metadata(file).is_ok_and(|found| found.is_file() && is_executable(&found));
        let candidates = folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join(name)).filter(runs);
        let Some(found) = candidates.filter_map(installation::behind_shim).find(runs) else {
            return Err(Error::input(format_args!("`{}` is not installed here", name.display())).next(
                "install it, add its folder to openchia.runtimes in config.yaml, or set `image` in openchia.yaml",
            ));
        };
        let real = self.adopt(&found)?;
        let reachable = if self.is_exposed(&found) { &found } else { &real };
        if reachable.file_name() != Some(name) {
            return Err(not_exposed(&found));
        }
        let folder = reachable.parent().expect("it is a file").to_owned();
        let shadowed =
            || env::split_paths(SYSTEM_PATH).map(|folder| folder.join(name)).find(runs).as_ref() != Some(reachable);
        if !self.programs.contains(&folder) && shadowed() {
            self.programs.insert(0, folder);
        }
        Ok(real)
    }

    /// Exposes the installation behind each link from `program` to the real file.
    fn adopt(&mut self, program: &Path) -> Result<PathBuf> {
        let real = fs::canonicalize(program).on("find the program", program)?;
        let mut hop = program.to_owned();
        loop {
            if !self.is_exposed(&hop) {
                installation::root_of(&hop).into_iter().for_each(|root| self.expose(root));
            }
            let Ok(target) = fs::read_link(&hop) else { break };
            hop = installation::without_dots(&hop.with_file_name(target));
        }
        if !self.is_exposed(&real) {
            self.expose(installation::root_of(&real).ok_or_else(|| not_exposed(program))?);
        }
        // A venv made with copies finds its standard library through this file.
        if let Some(base) = installation::venv_base(program) {
            self.expose(base);
        }
        Ok(real)
    }

    fn check_trees(&self, home: &Home, config: &Config) -> Result<()> {
        let private: BTreeSet<_> = config
            .broker
            .credential_files()
            .chain([&*home.data, &*home.config_file])
            .filter_map(|path| fs::canonicalize(path).ok())
            .collect();
        let own = [layout::PACKAGE, layout::INPUTS, "/proc", "/dev", "/etc/passwd", "/run"]
            .into_iter()
            .chain(layout::SCRATCH);
        let covered: Vec<_> = own.map(PathBuf::from).chain(private).collect();
        for tree in &self.trees {
            if let Some(path) = covered.iter().find(|path| path.starts_with(tree)) {
                return Err(Error::input(format_args!(
                    "the runtime {} would show {} to the sandbox",
                    tree.display(),
                    path.display()
                ))
                .next("name a narrower folder in openchia.runtimes, or move that out of it"));
            }
        }
        Ok(())
    }
}

fn not_exposed(program: &Path) -> Error {
    Error::input(format_args!(
        "{} is outside the sandbox's view, in a folder that may hold more than a runtime",
        program.display()
    ))
    .next(format_args!(
        "add `openchia: {{runtimes: [{}]}}` to config.yaml, or the folder of its installation if it needs more",
        program.display()
    ))
}
