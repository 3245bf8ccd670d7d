"""Many runs at once while things break. Afterwards all verify, every request is on record, and nothing is left."""

import json
import os
import random
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support import lab
from support.chia import Chia, children_of, processes_with, wait_for
from support.server import Server, make_certificates
from support.service import Served

RUNS, AT_ONCE = int(sys.argv[1]) if sys.argv[1:] else 10_000, 32
# Containers take thirty times as long to start.
SHARES = {"native": 55, "native-user": 20, "systemd": 20, "docker": 3, "podman": 2}
SCRIPT = 'curl -sm 5 "$0/get"; curl -sm 5 -d x "$0/post"; head -c 100000 /dev/urandom >/out/file'
tally, causes, over = Counter(), Counter(), threading.Event()


def answer(exchange):
    luck = random.Random(exchange.path).random()
    if luck < 0.02:
        time.sleep(2)
    elif luck < 0.05:
        exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return exchange.stream([b"half"], complete=False)
    exchange.reply()


def one(number):
    luck = random.Random(number)
    (name,) = luck.choices(list(SHARES), list(SHARES.values()))
    chia = homes[name]
    process = chia.start("run", "package", "--", f"{api.url}/v1/{number}", stdout=subprocess.DEVNULL)
    chia.started.remove(process)
    victim = luck.choices(["none", "host", "worker"], [90, 5, 5])[0]
    try:
        process.wait(luck.random() * 1.5 if victim != "none" else 300)
    except subprocess.TimeoutExpired:
        assert victim != "none", f"run {number} hangs"
        try:
            for pid in [process.pid] if victim == "host" else children_of(process.pid):
                os.kill(pid, signal.SIGKILL)
                tally[f"killed the {victim}"] += 1
        except OSError:
            pass  # It has just ended.
    said = process.communicate(timeout=300)[1].decode(errors="replace")
    tally[f"exit {process.returncode}"] += 1
    if process.returncode == 125:
        causes[re.sub(r"/\S+|[0-9a-f]{8,}|\d+", "_", said.strip())[:150]] += 1


def break_things():
    while not over.wait(25):
        with open(disk / "ballast", "wb", buffering=0) as ballast:
            try:
                while ballast.write(bytes(1 << 22)):
                    pass
            except OSError:
                tally["filled the disk"] += 1
                time.sleep(1)
        (disk / "ballast").unlink()
        if not over.wait(25):
            engine = random.Random(tally["killed an engine"]).choice(["docker", "podman"])
            os.kill(int((lab.STATE / f"{engine}.pid").read_text()), signal.SIGKILL)
            tally["killed an engine"] += 1
            time.sleep(1)
            (lab.STATE / f"{engine}.pid").unlink()
            if engine == "docker":
                (lab.STATE / "dockerd.lock").unlink()
            subprocess.run([lab.ROOT / "tests/lab/services", "up"], check=True)


def has_recovered(chia):
    chia("runs")
    # An empty marker has no run behind it, and is swept later.
    return not any(marker.stat().st_size for marker in chia.home.glob("live/*"))


def recorded(chia):
    for journal in chia.home.glob("runs/*/journal.jsonl"):
        for line in journal.read_bytes().splitlines():
            if (request := json.loads(line)["event"].get("request")) and request["allowed"]:
                yield request["path"]


def check_a_servers_descriptors(chia):
    served = Served(chia, "--jobs", "8")

    def after(runs):
        with ThreadPoolExecutor(8) as pool:
            assert {state["status"] for state in pool.map(lambda _: served.exec(command=["true"]), range(runs))} == {
                "succeeded"
            }
        time.sleep(1)
        return len(os.listdir(f"/proc/{served.process.pid}/fd"))

    first, later = after(20), after(500)
    served.process.terminate(), served.process.wait()
    assert later <= first, f"serve went from {first} to {later} descriptors"


with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="openchia-soak-") as name:
    folder, mounts = Path(name), Path("/proc/self/mounts").read_text().splitlines()
    folder.chmod(0o755), make_certificates(folder), (disk := folder / "disk").mkdir()
    executable = shutil.copy(os.environ["OPENCHIA"], folder)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={200_000 * RUNS + (300 << 20)},mode=755", "soak", disk], check=True
    )
    # The lab's manager has mounts of its own, and sees only those that are older than it.
    for verb in ["down", "up"]:
        subprocess.run([lab.ROOT / "tests/lab/services", verb], check=True)
    homes = {}
    try:
        with Server(folder, answer) as api:
            for launcher in SHARES:
                chia = homes[launcher] = Chia(executable, Path(tempfile.mkdtemp(dir=disk)), lab.launcher(launcher))
                chia.config(egress=api.egress(credentials={}, timeout="1s"))
                chia.package(
                    command=["sh", "-c", SCRIPT],
                    accepts_args=True,
                    egress_allowlist=[api.rule(methods=["GET", "POST"], read_only=True)],
                )
            began, breaker = time.monotonic(), threading.Thread(target=break_things)
            breaker.start()
            try:
                with ThreadPoolExecutor(AT_ONCE) as pool:
                    list(pool.map(one, range(RUNS)))
            finally:
                over.set(), breaker.join()
        print(f"{RUNS} runs in {time.monotonic() - began:.0f} s:", dict(sorted(tally.items())), flush=True)
        for cause, count in causes.most_common(12):
            print(f"  {count} × {cause!r}")

        for launcher, chia in homes.items():
            wait_for(partial(has_recovered, chia), "recovery", 120)
            print(f"  {launcher}: {chia('verify', '--all').out}", end="", flush=True)
            assert chia.json("runs", "--status", "succeeded"), f"nothing ran under {launcher}"
            if chia.launcher.is_container:
                home = next(chia.home.glob("cache/volumes/*.lock")).name.split("-")[1]
                assert not chia.engine("ps", "-aq", "--filter", f"label=openchia.home={home}"), "a container is left"
        missing = {seen.path for seen in api.seen} - {path for chia in homes.values() for path in recorded(chia)}
        assert not missing, f"requests that no journal has: {sorted(missing)[:10]}"
        assert not processes_with(f"{api.url}/v1/") and not processes_with(f"{disk}/"), "a process is left"
        units = ["systemctl", "--user", "list-units", "--all", "--no-legend", "openchia-*"]
        assert not subprocess.check_output([lab.ROOT / "tests/lab/services", "as-user", *units]), "a unit is left"
        check_a_servers_descriptors(homes["native"])
    finally:
        [chia.close() for chia in homes.values()]
        subprocess.run(["umount", "--lazy", disk], check=True)
    # An engine keeps a mount or two of its own.
    left = [
        line
        for line in Path("/proc/self/mounts").read_text().splitlines()
        if line not in mounts and ("merged" in line or name in line)
    ]
    assert not left, f"mounts are left: {left}"
    print(f"All {len(api.seen)} requests that the server saw are in a journal, and nothing is left.")
