"""Times every command, launcher, API route and MCP tool on a usual job, and on one of ten times the size."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from features import source_files
from support.repository import Repository
from support.service import Served

FILES, EXCHANGES, MEBIBYTES, STORED_RUNS, PARALLEL_RUNS = 2000, 2000, 20, 200, 8
# Ten times the job may take this many times as long before the row is marked.
WORST_GROWTH = 13

PROGRAM = """
import http.client, os, sys
host, scale = sys.argv[1], int(sys.argv[2])
connection = http.client.HTTPSConnection(host)
for _ in range(scale * {EXCHANGES}):
    connection.request("GET", "/v1/small")
    connection.getresponse().read()
for number in range(scale * {FILES}):
    open(f"/out/{{number}}", "w").write(str(number) * 100)
with open("/out/large", "wb") as large:
    for _ in range(scale * {MEBIBYTES}):
        large.write(b"y" * (1 << 20)), sys.stdout.buffer.write(b"x" * 1023 * 1024 + b"\\n" * 1024)
""".format(**globals())


class Mcp:
    def __init__(self, chia):
        self.process = chia.start("mcp", "--root", ".", stdin=subprocess.PIPE)
        client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        self.ask("initialize", client)
        self.process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')

    def ask(self, method, params):
        self.process.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"
        )
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())["result"]

    def __call__(self, tool, **arguments):
        result = self.ask("tools/call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), result
        return result["structuredContent"]["untrusted"]


class Api:
    """Calls a route by its operation's name, as the OpenAPI description gives it."""

    def __init__(self, chia):
        self.served = Served(chia, "--root", ".")
        self.process, paths = self.served.process, self.served("GET", "/v1/openapi.json")["paths"]
        self.routes = {it["operationId"]: (method, path) for path in paths for method, it in paths[path].items()}

    def __call__(self, operation, **arguments):
        method, path = self.routes[operation]
        rest = {name: value for name, value in arguments.items() if f"{{{name}}}" not in path}
        query = "&".join(f"{name}={value}" for name, value in rest.items()) if method == "get" else ""
        return self.served(method.upper(), f"{path.format(**arguments)}?{query}", rest if method == "post" else None)


class Trial:
    def __init__(self, bench, scale):
        self.bench, self.scale, self.times, self.chia = bench, scale, {}, bench.chia()
        self.job = ["--", "main.py", bench.host, str(scale)]

    def time(self, label, action, *arguments, **options):
        began = time.perf_counter()
        result = action(*arguments, **options)
        self.times[label] = (time.perf_counter() - began) * 1000
        return result

    def command(self, line, *more, chia=None, label=None, code=0):
        self.time(label or line, chia or self.chia, *line.split(), *more, stdout=subprocess.DEVNULL, code=code)

    def prepare(self, chia):
        self.bench.with_rules(chia)
        manifest = json.loads((chia.folder / "package/openchia.yaml").read_text()) | {
            "checks": [{"name": "passes", "command": ["true"]}]
        }
        chia.write("package/openchia.yaml", json.dumps(manifest))
        for name, text in {"main.py": PROGRAM, **source_files(FILES * self.scale)}.items():
            chia.write(f"package/{name}", text)
        os.sync()

    def packages(self):
        self.prepare(self.chia)
        for line in [
            "build",
            "show",
            "check",
            "receipt",
            "sbom",
            "decline --reason no",
            "approve --yes",
            "show --diff",
        ]:
            self.command(line, "package")
        for line in ["pack package -o packed", "import packed", "pending", "init fresh", "revoke package"]:
            self.command(line)
        self.chia("approve", "package", "--yes")

    def launchers(self):
        for name in ["systemd", "docker", "podman", *["kubernetes"] * ("LAB_KUBECONFIG" in os.environ)]:
            self.prepare(chia := self.bench.chia(name))
            chia("approve", "package", "--yes")
            self.command("run package", *self.job, chia=chia, label=f"run, {name}")
            chia.close()

    def evidence(self):
        self.command("run package", *self.job, label="run, native")
        self.run = self.chia.json("runs")[0]["run"]
        for line in ["logs", "outputs", "outputs --out copied", "evidence", "evidence --exchanges", "evidence --json"]:
            self.command(line)
        for line in [
            "evidence --exchange 1",
            "evidence --transcript",
            "report -o page.html",
            "verify",
            "wait",
            "stop last",
        ]:
            self.command(line)
        for line in ["export -o thin.tar", "export --with-content -o whole.tar", "verify whole.tar", "replay"]:
            self.command(line)
        self.command("evidence --diff last", self.run)
        self.command("exec --input data=package -- true")

    def resume(self):
        process = self.chia.start("run", "package", *self.job)
        process.stdout.read(1)
        process.kill(), process.communicate()
        self.command("runs", label="recovery after a kill")
        self.command("resume")

    def workspace(self):
        Repository(self.chia, source_files(FILES * self.scale))
        self.chia.package(folder="editor", command=["sh", "-c", "for f in /workspace/*/*0.py; do echo >>$f; done"])
        self.command("run editor --workspace repo")
        self.command("diff"), self.command("apply")

    def store(self):
        tasks = [{"id": f"t{number}", "command": ["/bin/true"]} for number in range(STORED_RUNS * self.scale)]
        self.chia.write("batch.yaml", json.dumps({"name": "many", "tasks": tasks}))
        self.command("batch batch.yaml")
        count = PARALLEL_RUNS * self.scale
        with ThreadPoolExecutor(count) as pool:
            self.time("exec, in parallel", lambda: list(pool.map(lambda _: self.chia("exec", "true"), range(count))))
        for line in ["runs --all", "runs", "stats", "ledger", "verify --all", "gc -n", "key", "config show", "models"]:
            self.command(line)
        self.command("doctor"), self.command("schema manifest"), self.command("man"), self.command("completions bash")

    def server(self, name, call):
        def operation(tool, label="", **arguments):
            return self.time(f"{name} {tool}{label}", call, tool, **arguments)

        def whole(tool, **arguments):
            piece = {"next_offset": 0, "more": True}
            while piece["more"]:
                piece = call(tool, run=self.run, offset=piece["next_offset"], **arguments)

        operation("exec", command=["true"], files=source_files(FILES * self.scale // 10))
        package = operation("build_package", path="package")["package"]
        operation("show_package", package=package), operation("request_approval", package=package)
        operation("start_run", package=package, args=self.job[1:], wait=300)
        operation("list_runs"), operation("wait_run", run=self.run), operation("read_evidence", run=self.run)
        self.time(f"{name} read_logs, all of them", whole, "read_logs")
        self.time(f"{name} read_output, all of it", whole, "read_output", path="large")
        operation("stop_run", run=call("exec", command=["sleep", "600"], wait=0)["run"])
        source = f"import openchia\nfor unit in openchia.units(range(2)): unit.observe(ids=range({100 * self.scale}))"
        episode = {"local_id": "root", "goal": "Go on.", "command": ["python3", "-c", source], "columns": ["ids"]}
        self.chia.write("rounds/openchia.yaml", json.dumps({"name": "rounds", "episodes": [episode]}))
        self.chia("approve", "rounds", "--yes")
        rounds = call("build_package", path="rounds")["package"]

        def paused():
            return call("start_run", package=rounds, step=True, wait=60)["run"]

        operation("advance_run", run=paused())
        self.command("next", paused())
        if isinstance(call, Api):
            self.time("api events", lambda: call.served.send("GET", f"/v1/runs/{self.run}/events").read())
            for page in ["/", f"/runs/{self.run}"]:
                self.time(f"page {page[:5]}", lambda page=page: call.served.send("GET", page).read())
        call.process.terminate(), call.process.communicate()

    def all(self):
        for part in [self.packages, self.launchers, self.evidence, self.resume, self.workspace, self.store]:
            part()
        self.server("api", Api(self.chia)), self.server("mcp", Mcp(self.chia))
        self.command("gc --max-size 1MB")
        return self.times


def wide(bench):
    usual, large = (Trial(bench, scale).all() for scale in [1, 10])
    print(
        f"\nEverything, in ms: with {FILES:,} files, exchanges and outputs, {MEBIBYTES} MiB of stdout and of one output,"
    )
    print(f"{STORED_RUNS} stored and {PARALLEL_RUNS} parallel runs; and with ten times each")
    for label, took in usual.items():
        growth = large[label] / took
        print(f"  {label:38}{took:8.0f}{large[label]:8.0f}{growth:7.1f} ×{'  !' * (growth > WORST_GROWTH)}")
