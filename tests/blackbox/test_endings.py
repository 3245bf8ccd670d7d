"""Promises 6 and 8: each way in which a run ends gives its status, sealed evidence and no process left."""

import os
import signal
import time
from pathlib import Path

import pytest
from support import lab
from support.chia import children_of, processes_with, wait_for

HOLD = f"; import time; time.sleep({30 * lab.SLOWNESS})"


def ended(chia):
    evidence = chia.evidence()
    assert not processes_with(marker(chia)) and not list((chia.home / "live").iterdir())
    if chia.launcher.takes_an_image:
        assert not chia.containers(evidence["run"])
    return evidence["status"], evidence["exit_code"], evidence["ceiling"]


def marker(chia):
    return f"marker-{chia.folder.name}"


def start_family(chia, script="", **options):
    """A program with a grandchild in a session of its own."""
    script = f"{script} setsid sh -c 'sleep 600; : {marker(chia)}' & echo up; sleep 600 & wait; sleep 600"
    process = chia.start("exec", "--", "sh", "-c", script, **options)
    assert process.stdout.readline() == b"up\n"
    return process


@pytest.mark.parametrize(
    ("script", "status", "code"), [("true", "succeeded", 0), ("exit 7", "failed", 7), ("kill -SEGV $$", "failed", 139)]
)
def test_the_programs_own_end(each, script, status, code):
    # The background child holds stdout open.
    each.sh(f"sh -c 'sleep 600; : {marker(each)}' & {script}", code=code)
    assert ended(each) == (status, code, None)


def test_time(each):
    result = each.sh(
        f"trap '' TERM; echo kept >/out/partial; sleep 600; : {marker(each)}", "--limit", "time=1s", code=124
    )
    assert ended(each) == ("resource_limited", 124, "time") and "limits.time" in result.err
    assert [output["path"] for output in each.evidence()["outputs"]] == ["partial"]


MEMORY = {
    "heap": "held = b'x' * (300 << 20)",
    "many processes": "import os; [os.fork() for _ in range(3)]; held = os.urandom(1 << 20) * 40",
    "one unseen child": "import subprocess; subprocess.run(['python3', '-c', 'held = b\"x\" * (300 << 20); import time; time.sleep(5)'])",
    "files": "import os; file = open('/tmp/big', 'wb'); [file.write(bytes(1 << 20)) for _ in range(300)]",
    "shared pages that are not resident": "import mmap; held = mmap.mmap(-1, 300 << 20)\nfor at in range(0, 300 << 20, 1 << 20): held[at:at + (1 << 20)] = b'x' * (1 << 20); held.madvise(mmap.MADV_DONTNEED)\npass",
    "detached segments": "import ctypes; c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\nfor _ in range(30): at = ctypes.c_void_p(c.shmat(c.shmget(0, 10 << 20, 0o600), None, 0)); ctypes.memset(at, 1, 10 << 20); c.shmdt(at)\npass",
}


@pytest.mark.parametrize("kind", MEMORY)
def test_memory(each, kind):
    result = each.python(MEMORY[kind] + HOLD, "--limit", "memory=128MiB", code=137)
    assert ended(each) == ("resource_limited", 137, "memory") and "limits.memory" in result.err


def test_memory_that_forks_share_counts_once(each):
    source = "import os, subprocess, time; held = b'x' * (70 << 20); [subprocess.run('true') for _ in range(30)]; [os.fork() for _ in range(2)]; time.sleep(0.5)"
    each.python(source, "--limit", "memory=128MiB")
    assert each.evidence()["usage"]["peak_memory_bytes"] > 70 << 20


def test_files_in_memory_are_named_as_such(chia):
    assert "MiB was files in scratch" in chia.python(MEMORY["files"] + HOLD, "--limit", "memory=64MiB", code=137).err


def test_processes(each):
    each.sh("for i in $(seq 15); do sleep 1 & done; wait", "--limit", "processes=20")
    each.sh(f"for i in $(seq 100); do sleep 600 & done; wait; : {marker(each)}", "--limit", "processes=20", code=137)
    assert ended(each) == ("resource_limited", 137, "processes")


def test_scratch(each):
    each.sh("head -c 7000000 /dev/zero >/tmp/a", "--limit", "scratch=8MB")
    each.sh("head -c 20000000 /dev/zero >/tmp/a", "--limit", "scratch=8MB", code=137)
    assert ended(each) == ("resource_limited", 137, "scratch")
    each.sh(
        "for folder in /tmp /dev/shm /workspace; do head -c 3000000 /dev/zero >$folder/a; done",
        "--limit",
        "scratch=8MB",
        code=137,
    )


@pytest.mark.parametrize("script", ["yes", "head -c 2000000 /dev/zero >/out/big", "truncate -s 1T /out/sparse"])
def test_output(each, script):
    result = each.sh(script, "--limit", "output=1MB", code=137)
    assert len(result.raw) <= 1_000_000 and ended(each) == ("resource_limited", 137, "output")


def test_cpus(each):
    assert each.sh("nproc", "--limit", "cpus=1").out == "1\n"


def test_endless_denials(chia):
    chia.python(
        "import http.client as h\nc = h.HTTPConnection('blocked.example')\nwhile True: c.request('GET', '/'); c.getresponse().read()",
        code=137,
    )
    assert 10_000 < chia.evidence()["denied"] < 10_100


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels(each, number):
    process = start_family(each, "trap 'echo goodbye; exit' TERM;")
    process.send_signal(number)
    assert each.finish(process, 130).out == "goodbye\n"
    assert ended(each) == ("cancelled", 130, None)


def test_stop_asks_waits_and_kills(each):
    process = start_family(each, "trap '' TERM;")
    assert each.json("runs")[0]["status"] == "running"
    assert each.json("stop", "last")["status"] == "cancelled"
    each.finish(process, 130)
    assert ended(each) == ("cancelled", 130, None) and not each.json("stop", "last")["stopped"]


@pytest.mark.long
def test_stop_kills_a_frozen_host_but_not_a_process_that_may_have_taken_its_id(make_chia):
    plain, recovering = make_chia(), make_chia()
    frozen, spared = start_family(plain), start_family(recovering)
    # What a command leaves in the marker while it holds the lock of a run whose owner has died.
    with next((recovering.home / "live").iterdir()).open("a") as notes:
        notes.write('"recovering"\n')
    for process in [frozen, spared]:
        process.send_signal(signal.SIGSTOP)
    waiting = recovering.start("stop", "last")
    assert plain.json("stop", "last")["status"] == "interrupted"
    plain.finish(frozen, -9)
    time.sleep(2)
    assert spared.poll() is None and waiting.poll() is None
    spared.send_signal(signal.SIGCONT)
    assert "cancelled" in recovering.finish(waiting).out
    assert ended(plain) == ("interrupted", 125, None)


def test_a_closed_stdout_cancels(each):
    process = each.start("exec", "--", "yes", marker(each))
    process.stdout.read(10)
    process.stdout.close()
    assert process.wait(60 * lab.SLOWNESS) == 130 and ended(each) == ("cancelled", 130, None)


def test_a_stalled_stdout_blocks_no_other_stream_and_no_limit(each):
    script = f"yes {marker(each)} & sleep 0.5; curl -s https://blocked.example >&2; sleep 600"
    process = each.start("exec", "--limit", f"time={2 * lab.SLOWNESS}s", "--", "sh", "-c", script)
    assert b"no rule names" in process.stderr.readline()
    assert process.wait(60 * lab.SLOWNESS) == 124 and ended(each) == ("resource_limited", 124, "time")


def test_a_slow_reader_gets_everything(each):
    process = each.start("exec", "--", "head", "-c", "5000000", "/dev/zero")
    time.sleep(1)
    assert len(each.finish(process).raw) == 5_000_000


def test_a_dead_worker(each):
    process = start_family(each)
    evidence = each.json("evidence", "last")
    if each.launcher.namespace:
        each.launcher.namespace("delete", "pod", *each.containers(evidence["run"]))
    elif each.launcher.is_container:
        each.engine("kill", *each.containers(evidence["run"]))
    elif each.launcher.executor == "native":
        os.kill(children_of(children_of(process.pid)[0])[0], signal.SIGKILL)
    else:
        in_unit = [
            pid
            for pid in processes_with("openchia-worker\0service")
            if evidence["run"] in Path(f"/proc/{pid}/cgroup").read_text()
        ]
        os.kill(min(in_unit), signal.SIGKILL)
    assert "without its end frame" in each.finish(process, 125).err
    assert ended(each) == ("interrupted", 125, None)


def test_after_a_killed_host_nothing_runs_and_the_next_command_seals(each):
    process = start_family(each)
    process.kill()
    each.finish(process, -9)
    wait_for(lambda: not processes_with(marker(each)), "the sandbox to end by itself")
    assert "is now sealed" in each("runs").err
    assert ended(each) == ("interrupted", 125, None) and each.evidence()["recovered"]
    assert each("logs", "last").out == "up\n"


def test_recovery_leaves_live_runs_and_other_homes_alone(each, make_chia):
    other = make_chia(each.launcher.name)
    live, foreign, doomed = start_family(each), start_family(other), start_family(each)
    doomed.kill()
    each.finish(doomed, -9)
    assert sorted(run["status"] for run in each.json("runs")) == ["interrupted", "running"]
    for chia, process in [(each, live), (other, foreign)]:
        assert process.poll() is None
        process.terminate()
        chia.finish(process, 130)


def test_a_program_that_cannot_be_executed(each):
    assert "no-such-program" in each("exec", "--", "no-such-program", code=125).err


def test_many_runs_at_once_all_succeed(each):
    processes = [each.start("exec", "--", "sh", "-c", f"sleep 0.3; echo {number}") for number in range(6)]
    assert [each.finish(process).out for process in processes] == [f"{number}\n" for number in range(6)]
