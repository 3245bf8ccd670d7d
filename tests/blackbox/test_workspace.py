"""A copy of a git checkout goes in, a patch comes out, and `apply` makes a branch of it."""

import json
import os
import pty
import signal

import pytest
from support import provider
from support.chia import wait_for
from support.provider import Turn
from support.repository import Repository

LINES = "".join(f"line {number}\n" for number in range(40))
FILES = {
    "kept.txt": "kept\n",
    "edited.txt": "old\n",
    "moved.txt": LINES,
    "gone/file.txt": "gone\n",
    "tool.sh": "",
    ".gitignore": "*.log\n",
}


def work(chia, script, *flags, **options):
    chia.package(command=["sh", "-ec", f"cd /workspace\n{script}"], approve=False)
    return chia("run", "package", "--workspace", "repo", *flags, **options)


def test_every_kind_of_change_comes_back_as_a_branch_and_the_checkout_is_untouched(each):
    repo = Repository(each, FILES)
    before = repo.state()
    script = r"""
        echo new >edited.txt; mv moved.txt renamed.txt; rm -r gone; echo now a file >gone; chmod +x tool.sh
        printf '\0\1\377' >binary; printf 'a\r\n' >"$(printf 'odd "\nname')"; ln -s kept.txt link; : >empty
        echo noise >debug.log; echo build/ >>.gitignore; mkdir build; echo x >build/object
        git add -A; git commit -qm "its own commit"
    """
    assert "for `openchia diff` and `apply`" in work(each, script, "--out", "out").err
    patch = each("diff", "last").raw
    assert repo.state() == before and patch == (each.folder / "out/changes.patch").read_bytes()
    assert all(
        part in patch
        for part in [b"rename from moved.txt", b"GIT binary patch", b"new mode 100755", b"deleted file mode"]
    )

    run = each.evidence()["run"]
    each("apply", "last", "--branch", "result")
    assert run in repo.git("log", "-1", "--format=%B", "result") and repo.git("status", "--porcelain") == ""
    listed = {entry.split("\t")[1]: entry[:6] for entry in repo.git("ls-tree", "-rz", "result").split("\0")[:-1]}
    plain = [".gitignore", "binary", "edited.txt", "empty", "gone", "kept.txt", 'odd "\nname', "renamed.txt"]
    assert listed == dict.fromkeys(plain, "100644") | {"link": "120000", "tool.sh": "100755"}
    assert [repo.git("show", f"result:{name}", text=False) for name in ["binary", 'odd "\nname']] == [
        b"\0\1\377",
        b"a\r\n",
    ]
    assert "already exists" in each("apply", "last", "--branch", "result", code=1).err


def test_the_copy_has_history_and_uncommitted_work_and_no_secret_hook_or_remote(chia):
    repo = Repository(chia, FILES)
    repo.write({"edited.txt": "second\n"}), repo.commit("second")
    repo.git("remote", "add", "origin", "https://me:hunter2@example.com/repo")
    repo.write({"edited.txt": "hunter2\n"}), repo.git("stash")
    repo.write(
        {
            "edited.txt": "uncommitted\n",
            "new.txt": "new\n",
            "secret.log": "hunter2",
            ".env": "hunter2",
            ".git/hooks/pre-commit": "hunter2",
        }
    )
    (repo.path / "kept.txt").unlink()
    script = "pwd >/dev/null; git log --format=%s; git status --porcelain; git cat-file --batch-all-objects --batch >/tmp/all; grep -ral hunter2 . /tmp/all || echo more >>new.txt"
    assert work(chia, script).out == "second\nfirst\n M edited.txt\n D kept.txt\n?? new.txt\n"

    branch = chia.json("apply", "last")["branch"]
    assert repo.git("diff", "--name-status", "main", f"{branch}~") == "M\tedited.txt\nD\tkept.txt\nA\tnew.txt\n"
    assert repo.git("show", f"{branch}:new.txt") == "new\nmore\n"
    assert "the outputs are the same" in chia("replay", "last").err


def test_the_command_starts_in_the_package_and_a_copy_of_the_package_refuses_the_flag(chia):
    Repository(chia, FILES)
    chia.package(command=["pwd"], approve=False)
    assert chia("run", "package", "--workspace", "repo").out == "/package\n"
    assert chia("diff", "last").out == "" and "changed nothing" in chia("apply", "last", code=1).err
    assert "only a part of a checkout" in chia("run", "package", "--workspace", "repo/gone", code=125).err
    assert "is not a git checkout" in chia("run", "package", "--workspace", "package", code=125).err
    chia.package(command=["pwd"], workdir="copy", approve=False)
    assert "remove `workdir`" in chia("run", "package", "--workspace", "repo", code=125).err


def test_a_patch_cannot_reach_git_or_leave_the_tree_and_the_sandboxs_repository_is_never_run(chia):
    repo, trap = Repository(chia, FILES), chia.folder / "sprung"
    script = f"""
        git config core.fsmonitor 'touch {trap}'; git config filter.x.clean 'touch {trap}'; git config diff.x.textconv 'touch {trap}'
        echo '* filter=x diff=x' >.gitattributes; mkdir -p .git/hooks .GIT/hooks sub/.git 'git~1' '.git '
        for hook in .git/hooks/post-checkout .GIT/hooks/post-checkout sub/.git/config 'git~1/config' '.git /config'; do echo 'touch {trap}' >"$hook"; done
        ln -s /etc/passwd absolute; ln -s ../.. sub/up; ln -s .git/hooks hooks; ln -s kept.txt .gitmodules; echo fine >sub/fine
    """
    assert "stayed behind" in work(chia, script).err
    chia("apply", "last", "--branch", "result")
    assert repo.git("diff", "--name-only", "main", "result") == ".gitattributes\nsub/fine\n" and not trap.exists()


def test_a_patch_that_no_longer_applies_changes_nothing_and_says_why(chia):
    repo = Repository(chia, FILES)
    work(chia, "echo theirs >edited.txt")
    repo.write({"kept.txt": "elsewhere\n"}), repo.commit("unrelated")
    chia("apply", "last", "--branch", "on-top")
    assert repo.git("show", "on-top:kept.txt") == "elsewhere\n"
    repo.write({"edited.txt": "mine\n"}), repo.commit("conflicting")
    before = repo.state()
    refused = chia("apply", "last", code=1).err
    assert "no longer applies" in refused and "edited.txt" in refused and repo.state() == before
    chia("apply", "last", "--on-base", "--branch", "from-base")
    assert repo.git("log", "--format=%s", "from-base~") == "first\n"


def test_changes_past_the_output_ceiling_give_no_half_patch(chia):
    Repository(chia, FILES)
    script = "cd /workspace; echo a >a; head -c 3000000 /dev/zero >large; rm kept.txt"
    chia.package(command=["sh", "-c", script], limits={"output": "1MiB"}, approve=False)
    chia("run", "package", "--workspace", "repo", code=137)
    assert chia.evidence()["changes"] is None


def test_a_detached_run_outlives_its_terminal(chia):
    chia.package(
        "import sys, time\nprint('up', flush=True)\ntime.sleep(float(sys.argv[1]))\nsys.exit(7)", approve=False
    )
    ours, theirs = pty.openpty()
    first = chia.start("run", "package", "--detach", "--", "1.5", stdin=theirs, stderr=theirs, start_new_session=True)
    run = chia.finish(first).out.strip()
    os.close(ours), os.close(theirs)
    with pytest.raises(ProcessLookupError):
        os.killpg(first.pid, signal.SIGHUP)
    assert chia.json("runs")[0]["status"] == "running"
    assert chia("logs", run, "--follow").out == "up\n"
    chia("wait", run, code=7)

    run = chia.json("run", "package", "--detach", "--", "600")["run"]
    wait_for(lambda: chia("logs", run).out, "its output")
    chia("stop", run)
    assert chia.json("wait", run, code=130)["status"] == "cancelled"
    assert "No such file" in chia("run", "package", "--detach", "--input", "a=absent", code=125).err


BROKEN = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "import unittest, calc\nclass T(unittest.TestCase):\n    def test_add(self): self.assertEqual(calc.add(2, 3), 5)\n",
}


def scripted_agents(exchange):
    """The first attempt fails the tests, the second displeases the reviewer, and the third is right."""
    request = exchange.seen.json
    text, is_claude = json.dumps(request.get("messages") or request["input"]), "messages" in request
    if is_claude and not request.get("tools"):
        return provider.answer(exchange, Turn("A title."))
    if "Review the diff" in text:
        command, last = (
            "touch /workspace/by-reviewer; cat /inputs/diff",
            "APPROVE" if "Adds." in text else "Add a docstring.\nREQUEST_CHANGES",
        )
    else:
        edit = (
            "1a\\    'Adds.'"
            if "Add a docstring" in text
            else "s/a \\* b/a + b/"
            if "The tests failed" in text
            else "s/a - b/a * b/"
        )
        command, last = f'sed -i "{edit}" calc.py', "Done."
    if '"type": "tool_result"' in text or '_call_output", ' in text:
        return provider.answer(exchange, Turn(last))
    claude = Turn(tool="Bash", arguments={"command": command, "description": "Work"})
    provider.answer(
        exchange,
        claude
        if is_claude
        else Turn(tool="exec", arguments=f"text(await tools.exec_command({json.dumps({'cmd': command})}))"),
    )


def checker(chia, clients, model, implementer, reviewer):
    model.answer = scripted_agents
    routes = {
        "implementer": provider.route(model, api_mode=implementer),
        "reviewer": provider.route(model, api_mode=reviewer),
    }
    provider.configure(chia, model, routes=routes, runtimes=[clients / "node/node_modules"])
    chia("init", "checker", "--template", "implement-and-check")
    chia("approve", "checker", "--yes")
    return Repository(chia, BROKEN)


@pytest.mark.parametrize("roles", [("anthropic_messages", "responses"), ("responses", "anthropic_messages")])
def test_implement_and_check_repairs_a_failing_test_with_the_real_agents(chia, clients, model, roles):
    repo = checker(chia, clients, model, *roles)
    said = chia("run", "checker", "--workspace", "repo").out
    assert said == "round 1: tests_failed\nround 2: changes_requested\nround 3: accepted\n"
    episodes = chia.evidence()["episodes"]
    rounds = [it["returned"]["handoff"]["states"]["verdict"] for it in episodes if it["local_id"] == "round"]
    first = next(it["sandbox"] for it in episodes if it["local_id"] == "implement")
    assert rounds == ["tests_failed", "changes_requested", "accepted"]
    assert "+    return a * b" in chia("diff", "last", "--episode", first).out

    chia("apply", "last", "--branch", "fixed")
    assert repo.git("diff", "--name-only", "main", "fixed") == "calc.py\n"
    assert repo.git("show", "fixed:calc.py") == "def add(a, b):\n    'Adds.'\n    return a + b\n"


def test_implement_and_check_steps_and_resumes_and_asks_for_a_person_at_its_limit(chia, clients, model):
    checker(chia, clients, model, "responses", "responses")
    manifest = chia.folder / "checker/openchia.yaml"
    manifest.write_text(manifest.read_text().replace("max_units: 5", "max_units: 2"))
    run = chia("run", "checker", "--approve", "--workspace", "repo", "--step", "--detach").out.strip()
    wait_for(lambda: chia.json("pending"), "the pause", 60)
    assert "+    return a * b" in chia("diff", run).out
    chia("stop", run)

    assert "A person is needed" in chia("resume", run, code=3).out
    assert "+    return a + b" in chia("diff", "last").out
    assert [bool(it["returned"]["reused"]) for it in chia.evidence()["episodes"] if it["local_id"] == "round"] == [
        True,
        False,
    ]


def test_an_episode_that_reads_cannot_write_and_a_copys_changes_are_dropped(each):
    Repository(each, FILES)
    script = "cd /workspace; echo {0} >{0} || echo refused; ls -d *er; grep -c '^diff' /inputs/diff; true"
    episodes = [
        {
            "local_id": name,
            "parent": "root",
            "goal": "g",
            "workspace": access,
            "command": ["sh", "-c", script.format(name)],
        }
        for name, access in [("writer", "write"), ("copier", "copy"), ("reader", "read")]
    ]
    root = "import openchia, os; print(os.listdir('/workspace'), [openchia.call(name).ok for name in ['writer', 'copier', 'reader']])"
    each.write(
        "package/openchia.yaml",
        json.dumps(
            {
                "name": "t",
                "episodes": [{"local_id": "root", "goal": "g", "command": ["python3", "-c", root]}, *episodes],
            }
        ),
    )
    each("approve", "package", "--yes")
    assert "--workspace DIR" in each("run", "package", code=125).err
    assert each("run", "package", "--workspace", "repo").out == "[] [True, True, True]\n"
    logs = [each("logs", "last", "--episode", it["sandbox"]).out.split() for it in each.evidence()["episodes"][1:]]
    assert logs == [["writer", "0"], ["copier", "writer", "1"], ["refused", "writer", "1"]]
    assert each("diff", "last").out.count("diff --git") == 1


def test_an_edit_through_a_mapping_comes_back(chia):
    Repository(chia, {"data": "aaaa", "later": "unchanged"})
    source = "import mmap, time; time.sleep(0.1); file = open('/workspace/data', 'r+b'); held = mmap.mmap(file.fileno(), 0); held[0] += 1"
    chia.package(source)
    chia("run", "package", "--workspace", "repo")
    assert "+baaa" in (patch := chia("diff").out) and "later" not in patch
