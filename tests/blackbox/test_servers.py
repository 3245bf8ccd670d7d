"""`serve` and `mcp`, through real clients."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.chia import wait_for
from support.registry import Registry
from support.repository import Repository
from support.service import Served

ROUNDS = {"local_id": "root", "goal": "g", "max_units": 2, "command": ["python3", "main.py"]}


def test_the_official_mcp_client_drives_every_tool(chia, api):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    chia.config(egress=api.egress())
    source = f"import openchia\nfrom http_client import *\nfor unit in openchia.units(): print(fetch('{api.url}/v1/a')[0], flush=True); unit.observe()"
    chia.package(source, folder="work/package", approve=False)
    chia.write(
        "work/package/openchia.yaml",
        json.dumps({"name": "rounds", "episodes": [ROUNDS | {"egress_allowlist": [api.rule()]}]}),
    )
    used = set()

    async def drive(session):
        async def call(tool, error=None, **arguments):
            used.add(tool)
            result = await session.call_tool(tool, arguments)
            assert "Untrusted data" in result.content[0].text and bool(result.is_error) == bool(error), result
            assert not error or result.structured_content["error"]["kind"] == error
            return result.structured_content.get("untrusted")

        await session.initialize()
        done = await call(
            "exec",
            code="open('out.bin', 'wb').write(b'\\xff' * 70_000); print(open('a/b').read(), input(), 'é' * 50_000)",
            files={"a/b": "file"},
            stdin="typed",
        )
        assert (
            done["status"] == "succeeded"
            and done["stdout"]["text"].startswith("file typed éé")
            and done["stdout"]["more"]
        )
        text, piece = "", {"next_offset": 0, "more": True}
        while piece["more"]:
            piece = await call("read_logs", run=done["run"], offset=piece["next_offset"])
            text += piece["text"]
        assert text == f"file typed {'é' * 50_000}\n"
        assert (await call("read_output", run=done["run"], path="out.bin", offset=69_997))["base64"] == "////"

        package = (await call("build_package", path="package"))["package"]
        await call("start_run", "needs_approval", package=package)
        await call("request_approval", package=package, note="to count rounds")
        assert "to count rounds" in chia("pending").out
        chia("approve", package, "--yes")
        assert (await call("show_package", package=package))["approval"]
        paused = await call("start_run", package=package, step=True, wait=60)
        assert (paused["status"], paused["stdout"]["text"]) == ("paused", "200\n")
        await call("advance_run", run=paused["run"])
        assert (await call("wait_run", run=paused["run"], wait=60))["stdout"]["text"] == "200\n200\n"
        evidence = await call("read_evidence", run=paused["run"])
        assert evidence["verified"] and len(evidence["exchanges"]) == 2

        endless = await call("exec", command=["sleep", "600"], wait=0)
        assert (await call("stop_run", run=endless["run"]))["status"] == "cancelled"
        assert len((await call("list_runs"))["runs"]) == 3
        await call("exec", "malformed", command="true")
        await call("exec", "too_large", code="#" * (9 << 20))
        await call("exec", command=["sleep", "600"], wait=0)
        return {tool.name for tool in (await session.list_tools()).tools}

    async def connect():
        server = StdioServerParameters(
            command=str(chia.executable), args=["mcp", "--root", "work"], env=chia.env, cwd=chia.folder
        )
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            return await drive(session)

    assert asyncio.run(connect()) == used and not any(name.startswith("approve") for name in used)
    assert chia.evidence()["status"] == "cancelled"


def test_mcp_goes_on_after_malformed_and_oversize_lines(chia):
    def request(number, method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode() + b"\n"

    process = chia.start("mcp", stdin=subprocess.PIPE)

    def answer(line):
        process.stdin.write(line), process.stdin.flush()
        return json.loads(process.stdout.readline())

    answer(
        request(
            1, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "test", "version": "1"}
        )
    )
    process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
    for line in [
        b'{"jsonrpc": "2.0", "id": 2, "method": 7}\n',
        request(3, "tools/call", name="approve"),
        request(4, "tools/call", name="exec", arguments={"code": "#" * (17 << 20)}),
    ]:
        assert answer(line)["error"]["code"] < 0
    process.stdin.write(b"not JSON\n")
    said = answer(request(5, "ping"))
    assert (said if "result" in said else json.loads(process.stdout.readline()))["id"] == 5
    chia.finish(process)


def test_callers_read_only_below_the_roots(chia):
    chia.write("secret.txt", "hunter2: x"), chia.write("root/data.txt", "data")
    outside = Repository(chia, {"a": "hunter2"})
    (chia.folder / "root/link").symlink_to("../secret.txt")
    chia.write("root/linked/main.py", ""), (chia.folder / "root/linked/openchia.yaml").symlink_to("../../secret.txt")
    outside.git("worktree", "add", "-q", "../root/borrowed")
    chia.package(folder="root/package", command=["cat", "/workspace/a"], approve=False)
    served = Served(chia, "--root", "root")
    assert served.exec(command=["cat", "/inputs/a"], inputs={"a": "data.txt"})["stdout"]["text"] == "data"
    for path in ["../secret.txt", str(chia.folder / "secret.txt"), "link", "absent"]:
        served.exec(403, command=["true"], inputs={"a": path})
    assert "hunter2" not in str(served("POST", "/v1/packages", {"path": "linked"}, 403))
    served.exec(409, command=["true"], files={"../escaped": ""})

    package = served("POST", "/v1/packages", {"path": "package"})["package"]
    served("POST", "/v1/runs", {"package": package, "workspace": "borrowed"}, 403)
    own, trap = Repository(chia, {"a": "own", ".gitattributes": "* filter=x"}, "root/own"), chia.folder / "sprung"
    for key in ["filter.x.clean", "filter.x.process", "core.fsmonitor"]:
        own.git("config", key, f"touch {trap}")
    own.write({"a": "new"})
    assert served("POST", "/v1/runs", {"package": package, "workspace": "own", "wait": 60})["stdout"]["text"] == "new"
    assert not trap.exists()
    Served(chia).exec(403, command=["true"], inputs={"a": "root/data.txt"})


def test_callers_fetch_dependencies_only_if_the_operator_allows_it(chia):
    with Registry() as registry:
        registry.wheel("beta")
        chia.config(**registry.settings())
        served, asked = Served(chia), {"command": ["beta-tool"], "with": ["beta"]}
        assert "allow_agent_fetches" in served.exec(409, **asked)["error"]["next_step"] and not registry.seen
        chia.config(**registry.settings(allow_agent_fetches=True))
        assert served.exec(**asked)["stdout"]["text"] == "beta 1.0\n"


def test_the_token_the_host_and_the_origin_are_checked(chia):
    served = Served(chia, "--allow-host", "box.example")
    assert (chia.home / "serve-token").stat().st_mode & 0o77 == 0
    for path in ["/", "/metrics", "/v1/runs", "/v1/openapi.json", "/nowhere"]:
        assert served("GET", path, status=401, Authorization="Bearer wrong")["error"]["kind"] == "unauthorized"
    served("GET", "/v1/runs", status=403, Host="rebound.example")
    served("GET", "/v1/runs", Host="box.example:80")
    served("POST", "/v1/exec", {"code": ""}, 403, Origin="https://other.example")
    served("GET", "/v1/runs", Origin=served.url)
    # The key to the pages opens nothing else.
    key = served.pages.split("=")[1]
    served("GET", "/v1/runs", status=401, Authorization=f"Bearer {key}", Cookie=f"openchia_pages={key}")
    assert not any(
        "approve" in path.replace("approval-request", "") for path in served("GET", "/v1/openapi.json")["paths"]
    )


def test_bad_requests_get_a_typed_error_and_the_server_goes_on(chia):
    served = Served(chia)
    for body, status, kind in [
        ("{", 400, "malformed"),
        ("[" * 10_000, 400, "malformed"),
        ({"cod": ""}, 400, "malformed"),
        ({}, 409, "refused"),
        ({"command": ["absent"]}, 409, "refused"),
        ({"code": "#" * (8 << 20)}, 413, "too_large"),
    ]:
        assert served("POST", "/v1/exec", body, status)["error"]["kind"] == kind
    assert served.exec(code="print(1)#" + "#" * (1 << 20))["stdout"]["text"] == "1\n"
    many = served.exec(code="for n in range(300): open(str(n), 'w')")
    assert len(many["outputs"]) == 200 and many["truncated"]


def test_the_queue_is_bounded_and_the_metrics_say_so(chia):
    from prometheus_client.parser import text_string_to_metric_families

    served = Served(chia, "--jobs", "1", "--queue", "2")
    runs = [
        served.exec(command=command, wait=0) for command in [["sleep", "600"], ["sleep", "600"], ["echo", "its turn"]]
    ]
    assert [run["status"] for run in runs] == ["running", "queued", "queued"]
    full = served.send("POST", "/v1/exec", {"code": ""})
    assert (full.status, full.getheader("retry-after")) == (429, "1")
    assert [served("POST", f"/v1/runs/{run['run']}/stop")["status"] for run in runs[1::-1]] == ["cancelled"] * 2
    assert served("GET", f"/v1/runs/{runs[2]['run']}?wait=60")["stdout"]["text"] == "its turn\n"

    families = text_string_to_metric_families(served.send("GET", "/metrics").read().decode())
    samples = {
        (sample.name[9:], *sample.labels.values()): sample.value for family in families for sample in family.samples
    }
    names = [
        ("runs_turned_away_total",),
        ("runs_ended_total", "succeeded"),
        ("runs_ended_total", "cancelled"),
        ("run_duration_seconds_count",),
        ("runs_running",),
    ]
    assert [samples[name] for name in names] == [1, 1, 1, 2, 0]


def test_logs_stream_as_events_while_the_run_goes_on(chia):
    served = Served(chia)
    run = served.exec(
        code="import sys, time; print('a\\n\\nevent: end', flush=True); time.sleep(1); sys.exit('b')", wait=0
    )["run"]
    stream = served.send("GET", f"/v1/runs/{run}/events")
    assert [stream.readline() for _ in range(2)] == [b"event: stdout\n", b'data: "a\\n\\nevent: end\\n"\n']
    assert served("GET", f"/v1/runs/{run}")["status"] == "running"
    *_, before, last = stream.read().decode().strip().split("\n\n")
    assert before.startswith("event: stderr") and json.loads(last.split("data: ", 1)[1])["exit_code"] == 1


def test_a_graceful_stop_lets_short_runs_end_and_cancels_the_rest(chia):
    served = Served(chia, "--grace", "2s", "--jobs", "2")
    short, long = (served.exec(command=["sleep", seconds], wait=0)["run"] for seconds in ["1", "600"])
    served.process.terminate()
    wait_for(lambda: served.send("POST", "/v1/exec", {"command": ["true"], "wait": 0}).status == 429, "refusals")
    chia.finish(served.process)
    assert [chia.evidence(run)["status"] for run in [short, long]] == ["succeeded", "cancelled"]


def test_schemathesis_finds_no_fault(chia):
    served = Served(chia, "--queue", "1000")
    served.exec(code="open('a', 'w').write('b'); print(1)")
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{served.url}/v1/openapi.json",
        "-H",
        f"Authorization: Bearer {served.token}",
    ]
    done = subprocess.run(
        [*command, "--checks=all", "--seed=8", "--max-examples=25", "--generation-database=none"],
        cwd=chia.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]


def test_the_pages_work_in_a_browser(chia, browser):
    served = Served(chia)
    run = served.exec(code="print('<img src=x>')")["run"]
    page, complaints = browser.new_page(), []
    assert page.goto(served.url).status == 401
    page.on("pageerror", complaints.append)
    page.goto(served.pages)
    assert "key=" not in page.url
    page.click(f"text={run}")
    page.click("#files summary")
    page.wait_for_selector("#files pre:text-is('<img src=x>')")
    assert "evidence verified" in page.inner_text("#badges") and not complaints


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_warm_containers_are_used_once_for_their_own_kind_and_never_left(engine, how):
    served, containers = Served(engine, "--warm", "1"), engine.containers

    def is_warm(**asked):
        state = served.exec(command=["sh", "-c", "ls /tmp/mark; touch /tmp/mark"], **asked)
        assert (state["status"], state["stdout"]["text"]) == ("succeeded", "")
        return "warm_pool" in engine.evidence(state["run"])["protections"]

    assert not is_warm()
    wait_for(is_warm, "a warm container", 60)
    assert not is_warm(limits={"memory": "1GiB"})
    wait_for(lambda: len(containers()) == 2 and len(list((engine.home / "live").iterdir())) == 2, "the pool to fill")
    subprocess.run(["docker", "-H", engine.launcher.env["DOCKER_HOST"], "kill", *containers()], capture_output=True)
    is_warm()

    getattr(served.process, how)()
    engine.finish(served.process, None)
    wait_for(lambda: engine("runs") and not containers(), "the containers to go")


def test_a_log_that_ends_within_a_character_is_read_whole(chia):
    served = Served(chia)
    state = served.exec(command=["printf", "abc\\342"])
    rest = served("GET", f"/v1/runs/{state['run']}/logs?offset={state['stdout']['next_offset']}")
    assert (state["stdout"]["text"], state["stdout"]["more"], rest["base64"], rest["more"]) == (
        "abc",
        True,
        "4g==",
        False,
    )
