"""Tasks with dependencies, side by side, under one budget."""

import json
import signal
import subprocess
import time
from collections import Counter

import pytest
from support import provider
from support.chia import wait_for
from support.repository import Repository


def write(chia, tasks, **keys):
    chia.write("batch.yaml", json.dumps({"name": "nightly", "tasks": tasks, **keys}, indent=1))


def shell(name, script, **keys):
    return {"id": name, "command": ["sh", "-ec", script], **keys}


def statuses(summary):
    return {task["id"]: task["status"] for task in summary["tasks"]}


def test_outputs_flow_and_a_failure_skips_only_its_dependants(each):
    each.write("data.txt", "data")
    tasks = [
        shell(
            "sum",
            "cat /inputs/left/a/n /inputs/right/n /inputs/data",
            outputs_of=["left", "right"],
            inputs={"data": "data.txt"},
        ),
        shell("left", "mkdir a; echo 1 >a/n"),
        shell("right", "echo 2 >/out/n"),
        shell("broken", "exit 4"),
        shell("after", "true", needs="broken"),
        shell("later", "true", needs=["after", "left"]),
    ]
    write(each, tasks)
    summary = each.json("batch", "batch.yaml", code=1)
    assert statuses(summary) == dict.fromkeys(["sum", "left", "right"], "succeeded") | {
        "broken": "failed",
        "after": "skipped",
        "later": "skipped",
    }
    assert each("logs", summary["tasks"][0]["runs"][0]["run"]).out == "1\n2\ndata"
    assert each.json("verify", "--batch", summary["batch"])["runs_verified"] == 4
    assert not list((each.home / "live").iterdir())


def test_the_summary_is_signed_and_names_each_seal(make_chia):
    chia, auditor = make_chia(), make_chia()
    write(chia, [shell("a", "true"), shell("b", "true")])
    summary = chia.json("batch", "batch.yaml")
    first, second = (task["runs"][0] for task in summary["tasks"])
    assert chia.json("verify", first["run"])["seal"] == first["seal"]
    auditor("verify", "--batch", summary["summary"], code=1)
    assert (
        auditor.json("verify", "--batch", summary["summary"], "--key", auditor.write("key.pem", chia("key").out))[
            "runs_absent"
        ]
        == 2
    )
    journal = chia.home / "runs" / second["run"] / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"exec"', b'"exed"'))
    assert second["run"] in chia("verify", "--batch", summary["batch"], code=1).err


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        ([shell("a", "", needs="b"), shell("b", "", outputs_of="c"), shell("c", "", needs="b")], "in a cycle, "),
        ([shell("a", "", needs="z")], "needs `z`, which is not a task"),
        ([shell("a", ""), shell("a", "")], "two tasks are named `a`"),
        ([shell("a", ""), shell("b", "", branch_of="a")], "a task that has no workspace"),
        ([shell("a", "", inputs={"x": "absent"})], "for the task `a`"),
        ([shell("a", "", limits={"memory": "9GiB"})], "needs approval"),
        ([{"id": "a"}], "needs a `package` or a `command`"),
    ],
)
def test_a_wrong_batch_is_refused_before_anything_starts(chia, tasks, said):
    write(chia, [shell("fine", "true"), *tasks])
    assert said in chia("batch", "batch.yaml", code=1).err and chia.json("runs") == []


def test_each_task_has_its_own_workspace_and_can_take_anothers_branch(chia):
    repo = Repository(chia, {"list": ""})
    add = "cd /workspace; echo {} >>list"
    tasks = [
        shell("one", add.format(1)),
        shell("apart", add.format("x")),
        shell("idle", "true", branch_of="one"),
        shell("two", add.format(2), branch_of="idle"),
    ]
    write(chia, tasks, workspace="repo")
    branches = [task["branch"] for task in chia.json("batch", "batch.yaml")["tasks"]]
    assert [branch and repo.git("show", f"{branch}:list") for branch in branches] == ["1\n", "x\n", None, "1\n2\n"]
    assert repo.git("status", "--porcelain") == ""


def test_jobs_bound_the_crowd_and_all_tasks_share_one_budget(chia, model):
    alive, most = [], []

    def answer(exchange):
        alive.append(1), most.append(len(alive)), time.sleep(0.1), alive.pop()
        provider.answer(exchange)

    model.answer = answer
    provider.configure(chia, model)
    chia.package("from http_client import *\nassert call(max_tokens=20)[0] == 200", models={"writer": {}})
    write(chia, [{"id": f"t{n}"} for n in range(20)], package="package", budget=0.005)
    summary = chia.json("batch", "batch.yaml", "--jobs", "3", code=1)
    paid = list(statuses(summary).values()).count("succeeded")
    assert 2 <= max(most) <= 3 and 3 < paid < 20 and float(summary["spend"]["usd"]) <= 0.005
    # A retry gets no new budget.
    assert list(statuses(chia.json("batch", "batch.yaml", "--retry", code=1)).values()).count("succeeded") == paid


def test_200_tasks_killed_halfway_and_resumed_finish_each_exactly_once(chia, api):
    chia.config(egress=api.egress())
    chia.package(command=["curl", "-sf"], accepts_args=True, egress_allowlist=[api.rule()])
    write(chia, [{"id": f"t{n}", "args": [f"{api.url}/v1/{n}"]} for n in range(200)], package="package")
    for share, how in [(100, signal.SIGKILL), (150, signal.SIGINT)]:
        process = chia.start("batch", "batch.yaml", "--jobs", "4", stderr=subprocess.DEVNULL)
        wait_for(lambda: len(api.seen) >= share, "its share of the tasks", 120)  # noqa: B023
        assert "running already" in chia("batch", "batch.yaml", code=1).err
        process.send_signal(how)
        chia.finish(process, -9 if how == signal.SIGKILL else 130)

    summary = chia.json("batch", "batch.yaml", "--jobs", "4")
    assert set(statuses(summary).values()) == {"succeeded"}
    ended = {run["run"]: run["status"] for run in chia.json("runs", "--all")}
    assert [[ended[it["run"]] for it in task["runs"]].count("succeeded") for task in summary["tasks"]] == [1] * 200
    assert list(ended.values()).count("succeeded") == 200
    # Only a GET that was in flight at a stop goes out again.
    asked = Counter(seen.path for seen in api.seen)
    assert len(asked) == 200 and sum(asked.values()) <= 208
    chia("verify", "--batch", summary["batch"]), chia("verify", "--all")


def test_a_changed_file_is_not_taken_for_the_unfinished_batch(chia):
    write(chia, [shell("a", "echo up; sleep 600")])
    process = chia.start("batch", "batch.yaml")
    wait_for(lambda: list(chia.home.glob("runs/*/stdout")), "the task")
    process.terminate(), chia.finish(process, 130)
    write(chia, [shell("a", "true")])
    assert "has changed since" in chia("batch", "batch.yaml", code=1).err
    first = chia.json("batch", "batch.yaml", "--fresh")["batch"]
    assert chia.json("batch", "batch.yaml")["batch"] != first
