//! A batch's file: its tasks, and what each takes from another.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use openchia_protocol::{
    limits::{self, SomeLimits},
    manifest::{distinct, known_version},
    text::{Name, one_or_many, or_default},
    units::Usd,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{OnFile, Result, home::expand_tilde, yaml};

const MAX_TASKS: usize = 10_000;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Batch")]
pub struct File {
    #[serde(default, deserialize_with = "known_version", skip_serializing)]
    #[schemars(with = "u32")]
    pub version: (),
    pub name: Name,
    /// In dollars, for all tasks together.
    pub budget: Option<Usd>,
    /// For each task that names no package or command.
    pub package: Option<PathBuf>,
    /// For each task that names none.
    pub workspace: Option<PathBuf>,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Task {
    pub id: Name,
    /// A folder, or a package's id.
    pub package: Option<PathBuf>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub args: Vec<String>,
    /// In place of a package: one command with no authority.
    #[serde(default)]
    pub command: Vec<String>,
    /// For a `command`.
    #[serde(default, deserialize_with = "limits::checked")]
    pub limits: SomeLimits,
    #[serde(default, deserialize_with = "or_default")]
    pub inputs: BTreeMap<Name, PathBuf>,
    /// Tasks whose outputs it gets, each as the input of that name.
    #[serde(default, deserialize_with = "one_or_many")]
    pub outputs_of: Vec<Name>,
    pub workspace: Option<PathBuf>,
    /// The task whose branch is its workspace.
    pub branch_of: Option<Name>,
    /// Further tasks that must succeed first.
    #[serde(default, deserialize_with = "one_or_many")]
    pub needs: Vec<Name>,
}

impl Task {
    pub fn dependencies(&self) -> BTreeSet<&Name> {
        self.needs.iter().chain(&self.outputs_of).chain(&self.branch_of).collect()
    }
}

/// Tasks by their places in the file.
pub struct Graph {
    pub places: HashMap<Name, usize>,
    pub dependants: Vec<Vec<usize>>,
    /// How many others each waits for.
    pub waits: Vec<usize>,
}

impl File {
    /// Paths in the result start from the file's own folder, and the defaults are in each task.
    pub fn read(path: &Path) -> Result<(Self, Graph)> {
        let text = yaml::read_text(path)?;
        let mut file: Self = yaml::parse(&text, path)?;
        let folder = std::fs::canonicalize(path).on("read", path)?.with_file_name("");
        let resolve = |path: &mut PathBuf| *path = expand_tilde(path).unwrap_or_else(|| folder.join(&path));
        for task in &mut file.tasks {
            task.package = task.package.take().or(file.package.clone().filter(|_| task.command.is_empty()));
            task.workspace = task.workspace.take().or(file.workspace.clone().filter(|_| task.branch_of.is_none()));
            let is_id = |name: &&mut PathBuf| {
                name.to_string_lossy().trim_start_matches("sha256:").bytes().all(|byte| byte.is_ascii_hexdigit())
                    && !folder.join(name).exists()
            };
            task.inputs
                .values_mut()
                .chain(&mut task.workspace)
                .chain(task.package.iter_mut().filter(|name| !is_id(name)))
                .for_each(resolve);
        }
        let graph = file.graph().map_err(|(id, problem)| {
            let names_it = |line: &str| {
                line.split([' ', '"', '\'', ',', '{', '}', '\r'])
                    .filter(|word| !word.is_empty())
                    .collect::<Vec<_>>()
                    .windows(2)
                    .any(|words| words == ["id:", &id])
            };
            yaml::problem(path, &text, text.lines().position(names_it).map(|index| index + 1), &problem)
        })?;
        Ok((file, graph))
    }

    /// An error has the id of the task at fault.
    fn graph(&self) -> Result<Graph, (String, String)> {
        let tasks = &self.tasks;
        if !(1..=MAX_TASKS).contains(&tasks.len()) {
            return Err((String::new(), format!("a batch has 1 to {MAX_TASKS} tasks")));
        }
        distinct("tasks", tasks.iter().map(|task| &task.id)).map_err(|problem| (String::new(), problem))?;
        let places: HashMap<_, _> = tasks.iter().enumerate().map(|(place, task)| (task.id.clone(), place)).collect();
        let mut dependants = vec![Vec::new(); tasks.len()];
        for (place, task) in tasks.iter().enumerate() {
            let fault = |problem: String| (task.id.to_string(), format!("the task `{}` {problem}", task.id));
            for id in task.dependencies() {
                let other = places
                    .get(id)
                    .ok_or_else(|| fault(format!("needs `{id}`, which is not a task: correct the name")))?;
                dependants[*other].push(place);
            }
            let lacks_branch =
                |id: &Name| tasks[places[id]].workspace.is_none() && tasks[places[id]].branch_of.is_none();
            let problems = [
                (task.package.is_some() != task.command.is_empty(), "needs a `package` or a `command`, and not both"),
                (
                    task.package.is_some() && task.limits != SomeLimits::default(),
                    "has `limits`, which belong in its package's openchia.yaml",
                ),
                (
                    task.workspace.is_some() && task.branch_of.is_some(),
                    "has both `workspace` and `branch_of`: keep one",
                ),
                (task.branch_of.as_ref().is_some_and(lacks_branch), "takes the branch of a task that has no workspace"),
                (
                    distinct("inputs", task.inputs.keys().chain(&task.outputs_of)).is_err(),
                    "has two inputs of one name: rename one",
                ),
            ];
            problems
                .iter()
                .find(|(applies, _)| *applies)
                .map_or(Ok(()), |(_, problem)| Err(fault((*problem).into())))?;
        }

        let waits: Vec<_> = tasks.iter().map(|task| task.dependencies().len()).collect();
        let mut left = waits.clone();
        let mut free: Vec<_> = (0..tasks.len()).filter(|place| left[*place] == 0).collect();
        while let Some(place) = free.pop() {
            for dependant in &dependants[place] {
                left[*dependant] -= 1;
                free.extend((left[*dependant] == 0).then_some(*dependant));
            }
        }
        let Some(stuck) = left.iter().position(|count| *count > 0) else {
            return Ok(Graph { places, dependants, waits });
        };
        // Following what a stuck task waits for leads into the cycle.
        let next = |place: &usize| {
            tasks[*place].dependencies().into_iter().map(|id| places[id]).find(|other| left[*other] > 0)
        };
        let start = std::iter::successors(Some(stuck), next).nth(tasks.len()).expect("a stuck task waits for another");
        let rest = std::iter::successors(next(&start), next).take_while(|place| *place != start).take(20);
        let names: Vec<_> = [start].into_iter().chain(rest).chain([start]).map(|place| &*tasks[place].id).collect();
        Err((
            names[0].into(),
            format!("the tasks wait for each other in a cycle, {}: remove one of those needs", names.join(" -> ")),
        ))
    }
}
