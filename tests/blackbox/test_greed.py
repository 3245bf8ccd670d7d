"""Programs that take all that they can get meet a ceiling, while the host stays small and a neighbour finishes."""

import os
import subprocess
import time

import pytest

FOREVER = "import itertools, os, socket\nfrom http.client import *\nheld = []\nfor n in itertools.count():\n    try: {}\n    except Exception: pass"
GREED = {
    "forks": ("os.fork()", "processes"),
    "heap": ("held.append(b'x' * (1 << 20))", "memory"),
    "files": ("open(f'/tmp/{n}', 'w')", "scratch"),
    "output": ("os.write(1, bytes(1 << 16))", "output"),
    "output files": ("open(f'/out/{n}', 'w').write('x' * 1000)", "scratch"),
    # What the worker holds for a program counts as the sandbox's memory.
    "connections": ("held.append(socket.create_connection(('a.example', 443), 0.01))", "time or memory"),
    "unfinished requests": (
        "held.append(c := HTTPConnection('a.example', timeout=0.01)); c.request('POST', '/', headers={'content-length': '9'})",
        "time or memory",
    ),
    "denied requests": (
        "c = HTTPConnection('a.example'); c.request('POST', '/', bytes(100_000)); c.getresponse().read()",
        "time",
    ),
    "calls to the loopback API": ("__import__('openchia').result('x' * 100_000)", "time"),
}
LIMITS = ["memory=256MiB", "processes=64", "scratch=16MiB", "output=64MiB", "time=3s"]


@pytest.mark.parametrize("kind", GREED)
def test_a_greedy_program(chia, kind):
    step, ceilings = GREED[kind]
    flags = [word for limit in LIMITS for word in ["--limit", limit]]
    greedy = chia.start(
        "exec", *flags, "python3", "-c", FOREVER.format(step), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    assert chia.sh("sleep 0.3; echo neighbour").out == "neighbour\n"
    peak = 0
    while os.waitid(os.P_PID, greedy.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        with open(f"/proc/{greedy.pid}/status") as status:
            peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
        time.sleep(0.02)

    (run,) = (run["run"] for run in chia.json("runs", "--status", "resource_limited"))
    evidence = chia.evidence(run)
    assert evidence["ceiling"] in ceilings.split(" or ") or "were denied" in evidence["reason"]
    assert peak < 64 << 10 and (chia.run_folder(run) / "journal.jsonl").stat().st_size < 16 << 20
