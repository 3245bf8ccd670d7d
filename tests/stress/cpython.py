"""Runs CPython's regression tests as an ordinary user, outside the sandbox and inside it, and lists each difference."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Debian leaves the tests of sqlite3 out of its package.
SUITES = (
    "multiprocessing_spawn multiprocessing_fork asyncio socket subprocess signal io os threading ssl tempfile shutil"
)
# Each is named in docs/stress.md, with the promise that requires it.
EXPECTED = Path(__file__).with_name("cpython-differences.txt")
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def outcomes(suite, before, folder):
    """By test: ok, failed or skipped."""
    home = Path(tempfile.mkdtemp(dir=folder))
    home.chmod(0o777)
    # Where the kernel lacks vsock or UDP-Lite, their tests break the runner itself.
    words = f"/usr/bin/python3 -m test --timeout 900 -i '*VSOCK*' -i '*UDPLITE*' -v --junit-xml /tmp/{home.name}.xml test_{suite} >&2; cat /tmp/{home.name}.xml; rm /tmp/{home.name}.xml"
    env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "LANG": "C.UTF-8"}
    done = subprocess.run(
        [*before, "sh", "-c", words], cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, **NOBODY
    )
    cases = re.findall(
        r'<testcase name="([^"]+)"[^>]*?(?:/>|>(.*?)</testcase>)', done.stdout.decode(errors="replace"), re.S
    )
    assert cases, f"no results from {suite}, under {before}: {done.stderr[-1500:].decode()}"

    def verdict(body):
        found = re.search(r'<(error|failure|skipped)(?: type="[^"]*")?(?: message="([^"]*)")?[^>]*>([^<]*)', body)
        return ("skipped" if found[1] == "skipped" else "failed", (found[2] or found[3])[:150]) if found else ("ok", "")

    return {name.removeprefix("test."): verdict(body) for name, body in cases}


with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="openchia-cpython-") as folder, ThreadPoolExecutor(8) as pool:
    os.chmod(folder, 0o755)
    sandbox = [shutil.copy(os.environ["OPENCHIA"], folder), "exec", "--executor", "native", "--"]
    started = [
        [pool.submit(outcomes, suite, before, folder) for before in [[], sandbox]]
        for suite in sys.argv[1:] or SUITES.split()
    ]
    outside, inside = ({name: it for pair in started for name, it in pair[side].result().items()} for side in [0, 1])

patterns = [line.split("#")[0].strip() for line in EXPECTED.read_text().splitlines() if line.split("#")[0].strip()]
passing = [name for name, (verdict, _) in outside.items() if verdict == "ok"]
differing = [name for name in passing if inside.get(name, ("absent",))[0] != "ok"]
unexplained = [name for name in differing if not any(re.search(pattern, name) for pattern in patterns)]
for name in unexplained:
    print(name, *inside.get(name, ("absent",)))
print(
    f"{len(passing)} tests pass outside; {len(differing)} of them fail or are skipped inside; {len(unexplained)} unexplained"
)
sys.exit(bool(unexplained))
