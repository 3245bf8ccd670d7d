"""The kubernetes launcher beside kubectl, and what each sandbox costs the one host that serves them all."""

import json
import os
import time
from pathlib import Path

from features import warm
from support import lab
from support.chia import wait_for
from timing import race, timed

IDLE_SECONDS = 20


def usage(process):
    """Its CPU time in ms, its memory in MiB, its descriptors and its threads."""
    folder = Path(f"/proc/{process.pid}")
    ticks = sum(map(int, (folder / "stat").read_text().split()[13:15]))
    memory = int((folder / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
    return ticks * 1000 / os.sysconf("SC_CLK_TCK"), memory, *(len(os.listdir(folder / it)) for it in ["fd", "task"])


def kubernetes(bench):
    chia = bench.chia("kubernetes")
    # `kubectl run` attaches and reads logs, which the Role does not allow. It is not made to wait for the removal.
    peer = [os.environ["LAB_KUBECTL"], "--kubeconfig", os.environ["LAB_KUBECONFIG"], "-n", chia.launcher.namespace.name]
    peer = ["sh", "-c", 'exec "$@" run "peer-$$" -i --restart=Never --image "$0" -- /bin/true', lab.IMAGE, *peer]
    race("Start in a pod", chia, 20, pause=2, openchia=[bench.openchia, "exec", "/bin/true"], kubectl_run=peer)
    warm(chia, "pod", peer, 2)

    bench.with_rules(chia, kubernetes={"cpu_request_percent": 1})
    chia.write("large", os.urandom(256 << 20))
    chia("exec", "--input", "large=large", "true")
    print("\nThrough a pod's pipe, with the start")
    for label, words in {
        "2,000 GETs": ["run", "package", "--", "client.py", "gets", bench.host, "/v1/small", "2000"],
        "256 MiB of input": ["exec", "--input", "large=large", "true"],
        "256 MiB of stdout": ["exec", "--", "head", "-c", "256M", "/dev/zero"],
    }.items():
        print(f"  {label}: {timed(chia, [bench.openchia, *words]):.0f} ms")

    print("\nOne openchia, with pods that wait")
    for count in [6, 60]:
        task = {"command": ["sh", "-c", "echo up; sleep 600"], "limits": {"memory": "32MiB", "cpus": 1}}
        chia.write("batch.yaml", json.dumps({"name": "idle", "tasks": [task | {"id": f"t{n}"} for n in range(count)]}))
        process = chia.start("batch", "batch.yaml", "--fresh", "--warm", "0", "--jobs", str(count))
        wait_for(lambda count=count: len(list(chia.home.glob("runs/*/stdout"))) == count, "the pods", 300)
        started = usage(process)[0]
        time.sleep(IDLE_SECONDS)
        spent, memory, descriptors, threads = usage(process)
        print(
            f"  {count}: {started / count:.0f} ms of CPU to start each, then {(spent - started) / count / IDLE_SECONDS:.2f} ms"
            f" a second each; in all {memory:.0f} MiB, {descriptors} descriptors and {threads} threads"
        )
        process.terminate(), process.communicate()
