// The steps that make a Node layer. Each runs in a sandbox of its own, and reads its job from stdin.
// `resolve` and `fetch` reach the registries and run no script. `build` runs the scripts and reaches nothing.
"use strict";
const { spawnSync } = require("child_process");
const fs = require("fs");
const path = require("path");

const [PROJECT, MADE] = ["/out/project", "/out/made"];
const MODULES = path.join(PROJECT, "node_modules");
const job = JSON.parse(fs.readFileSync(0, "utf8"));

function npm(...words) {
  fs.mkdirSync(PROJECT, { recursive: true });
  fs.writeFileSync(path.join(PROJECT, "package.json"), JSON.stringify(job.project));
  if (job.lock) fs.writeFileSync(path.join(PROJECT, "package-lock.json"), JSON.stringify(job.lock));
  const reach = job.registries?.map((entry) => (entry.startsWith("@") ? `--${entry.replace("=", ":registry=")}` : `--registry=${entry}`));
  // npm prepares a git dependency by running its code, whatever it is told about scripts.
  const options = reach ? [...reach.reverse(), "--ignore-scripts", "--git=false", "--loglevel=http", "--fetch-retries=0"] : ["--offline"];
  const quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--include=dev", "--cache=/tmp/npm"];
  // node-gyp would download the headers that the installation already has.
  const env = { ...process.env, npm_config_nodedir: path.resolve(process.execPath, "../..") };
  const { status, error } = spawnSync("npm", [...words, ...options, ...quiet], { cwd: PROJECT, env, stdio: ["ignore", 1, 2] });
  if (error) console.error(`npm did not start: ${error.message}`);
  if (status !== 0) process.exit(1);
}

const steps = {
  probe() {
    const glibc = process.report.getReport().header.glibcVersionRuntime?.split(".").slice(0, 2).map(Number) ?? null;
    return { interpreter: `node${parseInt(process.versions.node)}`, architecture: require("os").machine(), glibc };
  },

  resolve() {
    npm("install", "--package-lock-only", "--lockfile-version=3");
    const lock = JSON.parse(fs.readFileSync(path.join(PROJECT, "package-lock.json"), "utf8"));
    for (const entry of Object.values(lock.packages)) if (entry.resolved?.startsWith("http")) delete entry.resolved;
    return lock;
  },

  // Answers with the names of those that have install scripts.
  fetch() {
    for (const kind of ["dependencies", "devDependencies"]) {
      const added = Object.keys(job.project[kind] ?? {}).filter((name) => !job.lock.packages[`node_modules/${name}`]);
      if (added.length === 0) continue;
      console.error(`package-lock.json is out of date, and lacks ${added.join(", ")}: run \`npm install --package-lock-only\``);
      process.exit(1);
    }
    const cpu = { x86_64: "x64", aarch64: "arm64" }[job.foreign?.architecture];
    npm("ci", ...(cpu ? ["--os=linux", `--cpu=${cpu}`, `--libc=${job.foreign.glibc ? "glibc" : "musl"}`] : []));
    const isScripted = ([place, entry]) => entry.hasInstallScript && fs.existsSync(path.join(PROJECT, place));
    return Object.entries(job.lock.packages).filter(isScripted).map(([place]) => place.split("node_modules/").pop());
  },

  build() {
    fs.cpSync("/inputs/0", MODULES, { recursive: true, verbatimSymlinks: true });
    walk(MODULES, (file, entry) => entry.isFile() && fs.chmodSync(file, fs.statSync(file).mode | 0o200));
    npm("rebuild", "--foreground-scripts");
    return null;
  },
};

function walk(folder, visit) {
  for (const entry of fs.readdirSync(folder, { withFileTypes: true })) {
    const file = path.join(folder, entry.name);
    if (entry.isDirectory()) walk(file, visit);
    else visit(file, entry);
  }
}

const value = steps[process.argv[2]]();
const links = {};
if (fs.existsSync(MODULES)) {
  fs.renameSync(MODULES, MADE);
  walk(MADE, (file, entry) => entry.isSymbolicLink() && (links[path.relative(MADE, file)] = fs.readlinkSync(file)));
}
fs.writeFileSync("/out/answer.json", JSON.stringify({ value, links }));
