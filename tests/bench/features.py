"""The parts of the benchmark that time one feature at its usual size and at ten times that."""

import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from support import lab
from support.registry import Registry
from support.repository import Repository
from support.service import Served
from timing import race, timed


def source_files(count):
    return {
        f"d{n // 100}/f{n}.py": f"NUMBER = {n}\n" + "def same(value):\n    return value\n" * 60 for n in range(count)
    }


def median_of(chia, rounds, *words):
    return statistics.median(timed(chia, [chia.executable, *words]) for _ in range(rounds))


def build(bench):
    for count in [2_000, 20_000]:
        chia = bench.chia()
        chia.package(command=["/bin/true"], approve=False)
        for name, text in source_files(count).items():
            chia.write(f"package/{name}", text)
        os.sync()
        # A file that changed a moment ago is read again, in case it changes within the same tick.
        time.sleep(2.5)
        cold, again = median_of(chia, 1, "build", "package"), median_of(chia, 5, "build", "package")
        print(f"\nBuilding {count:,} files of 2 KB\n  cold {cold:.0f} ms, unchanged {again:.0f} ms")

    with Registry() as registry:
        chia, large = bench.chia(), {f"large_data/{name}": text * 5 for name, text in source_files(20_000).items()}
        registry.wheel("small"), registry.wheel("large", extra=large)
        chia.config(**registry.settings())
        for name in ["large", "small", "none"]:
            if name != "none":
                chia.write(f"{name}/requirements.txt", name)
            chia.package(folder=name, command=["/bin/true"])
    chia.package(folder="pinned", command=["/bin/true"], pin_runtime=True)
    os.sync(), time.sleep(2.5)
    runs = {f"{name}_layer": [chia.executable, "run", name] for name in ["large", "small", "none"]}
    race("Start with a layer of 20,000 files and 200 MB, of 5 files, and with none", chia, 60, **runs)
    print(f"  with pin_runtime: {median_of(chia, 5, 'run', 'pinned'):.0f} ms")


def tree(chia, source, *children):
    """The root prints the seconds that its source took."""
    chia.write(
        "tree/main.py", f"import openchia, time\nbegan = time.monotonic()\n{source}\nprint(time.monotonic() - began)"
    )
    root = {"local_id": "root", "goal": "Go on.", "command": ["python3", "main.py"], "columns": ["ids"]}
    episodes = [root | {"max_units": 10**6}, *children]
    chia.write("tree/openchia.yaml", json.dumps({"name": "tree", "episodes": episodes}))
    chia("approve", "tree", "--yes")
    return float(chia("run", "tree").out)


def episodes(bench):
    print("\nUnits of 10 new ids each, reported by the Python module")
    for count in [10_000, 100_000]:
        chia = bench.chia()
        took = tree(
            chia,
            f"for unit in openchia.units(range({count})): unit.observe(ids=range(unit.index * 10, unit.index * 10 + 10))",
        )
        assert chia.json("evidence", "last")["episodes"][0]["units"] == count
        print(f"  {count:,}: {count / took:,.0f} a second; verify {median_of(chia, 3, 'verify', 'last'):.0f} ms")
    print("\nA child, from call to return, beside a whole run of the same command")
    for launcher, count in [("native", 100), ("systemd", 50), ("docker", 15)]:
        chia = bench.chia(launcher)
        child = {"local_id": "child", "parent": "root", "goal": "End.", "command": ["/bin/true"]}
        took = tree(chia, f"for _ in range({count}): openchia.call('child')", child) * 1000 / count
        own = median_of(chia, count, "exec", "/bin/true")
        print(f"  {launcher}: {took:.1f} ms and {own:.1f} ms: {took / own:.2f} ×", flush=True)
        chia.close()


def run_through(served):
    began = time.perf_counter()
    assert served.exec(command=["/bin/true"])["status"] == "succeeded"
    return (time.perf_counter() - began) * 1000


def warm(chia, title, peer_command, pause):
    served, ours, peer = Served(chia, "--warm", "2"), [], []
    for _ in range(16):
        ours.append(run_through(served))
        # The pool refills meanwhile, as it does between an agent's calls.
        time.sleep(pause)
        peer.append(timed(chia, peer_command))
        time.sleep(pause)
    (low, ours, high), peer = statistics.quantiles(ours[1:], n=4), statistics.median(peer[1:])
    print(f"\nA warm {title} through serve, to sealed evidence")
    print(f"  {ours:.1f} ms (quartiles {low:.1f} to {high:.1f}), the peer {peer:.1f} ms: {ours / peer:.2f} ×")
    served.process.terminate(), served.process.wait(), chia.close()


def serve(bench):
    warm(
        bench.chia("docker"),
        "container",
        ["docker", "run", "--rm", "-i", "--network=none", lab.IMAGE, "/bin/true"],
        0.5,
    )
    chia = bench.chia()
    served = Served(chia)
    for count, clients in [(200, 1), (200, 8), (2000, 8)]:
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(run_through, [served] * count))
        print(f"  {count} native runs from {clients} clients: {count / (time.perf_counter() - began):.0f} a second")
    chia.close()


def workspace(bench):
    for count in [5_000, 50_000]:
        chia = bench.chia()
        repo = Repository(chia, source_files(count))
        repo.git("gc", "-q"), os.sync()
        chia.package(command=["sh", "-c"], accepts_args=True)
        run = ["run", "package", "--workspace", "repo", "--"]
        print(f"\nA workspace of {count:,} files of 2 KB")
        print(f"  git clone, for scale: {timed(chia, ['git', 'clone', '-q', '--no-local', 'repo', 'clone']):.0f} ms")
        print(f"  in and out, unchanged: {median_of(chia, 3, *run, 'true'):.0f} ms")
        edit = "for file in /workspace/*/*0.py; do echo edited >>$file; done"
        print(f"  in and out, a tenth edited: {median_of(chia, 3, *run, edit):.0f} ms")
        print(f"  diff {median_of(chia, 3, 'diff', 'last'):.0f} ms, apply {median_of(chia, 1, 'apply', 'last'):.0f} ms")


def batch(bench):
    print("\nA batch, two tasks at a time")
    for count in [200, 2000]:
        chia = bench.chia()
        chia.write(
            "batch.yaml",
            json.dumps({"name": "many", "tasks": [{"id": f"t{n}", "command": ["/bin/true"]} for n in range(count)]}),
        )
        print(
            f"  {count} tasks: {count * 1000 / median_of(chia, 1, 'batch', 'batch.yaml', '--jobs', '2'):.0f} a second"
        )


PARTS = [build, episodes, serve, workspace, batch]
