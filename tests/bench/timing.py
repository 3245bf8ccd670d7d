"""How the benchmark times a command and measures its memory."""

import socket
import statistics
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from support.chia import children_of, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, command[0], 120)
            yield
        finally:
            server.terminate()


def timed(chia, command):
    user = chia.launcher.user
    # Without `user`, Python can spawn without copying itself, which would cost as much as a sandbox.
    command = (
        ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups", *command] if user else command
    )
    began = time.perf_counter()
    done = subprocess.run(
        command,
        env=chia.env,
        cwd=chia.folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    assert done.returncode == 0, (command, done.stderr)
    return (time.perf_counter() - began) * 1000


def race(title, chia, rounds, pause=0.03, **commands):
    """Takes turns, so that noise falls on all alike. The first is ours."""
    times = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            times[name].append(timed(chia, command))
            # A sandbox's teardown goes on in the kernel, and must not be charged to the next.
            time.sleep(pause)
    print(f"\n{title}")
    ours = statistics.median(next(iter(times.values()))[1:])
    for name, found in times.items():
        low, median, high = statistics.quantiles(found[1:], n=4)
        print(
            f"  {name:22}{median:9.1f} ms  (quartiles {low:.1f} to {high:.1f})  openchia takes {ours / median:.2f} ×",
            flush=True,
        )


def peak_memory(chia, *words):
    """The proportional set size of the host, the keeper and the worker together, in MiB."""
    process, peak = chia.start(*words, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            keepers = children_of(process.pid)
            ours = [process.pid, *keepers, *(worker for keeper in keepers for worker in children_of(keeper))]
            peak = max(
                peak,
                sum(int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) for pid in ours),
            )
        except (OSError, IndexError):
            pass
        time.sleep(0.005)
    chia.finish(process)
    return f"{peak / 1024:.1f} MiB"
