"""The filter that the kernel has loaded, against the policy. `worker/tests/filter.rs` covers the arguments."""

import errno
import re
import subprocess

from support import lab
from support.chia import PROGRAMS

ALLOWED = 200


def test_the_loaded_filter_equals_the_policy_for_every_syscall_number(chia):
    # The system's own headers are older than the policy.
    headers = list(lab.STATE.glob("tools/lib/*/site-packages/ziglang/lib/libc/include/x86-linux-any/asm/unistd_64.h"))
    lab.need(headers, "a recent list of syscall numbers")
    numbers = {name: int(number) for name, number in re.findall(r"#define __NR_(\w+) (\d+)", headers[0].read_text())}
    expected = {number: errno.ENOSYS for number in range(1024) if number not in (335, 336)}
    for line in (lab.ROOT / "policies/syscalls.policy").read_text().splitlines():
        key, *words = line.split("#")[0].split() or [""]
        if key in ("allow", "deny"):
            expected |= {
                numbers[name]: ALLOWED if key == "allow" else errno.EPERM
                for name in words
                if numbers.get(name) in expected
            }
        # Every argument of the probe's calls is zero.
        elif key == "refuse" and (words[3], "0" in words[4].split(",")) in [("is", True), ("not", False)]:
            expected[numbers[words[0]]] = getattr(errno, words[1])

    subprocess.run(["cc", "-pthread", "-o", chia.folder / "probe", PROGRAMS / "filter_probe.c"], check=True)
    said = chia("exec", "--file", "probe", "./probe").out
    assert dict(map(int, line.split()) for line in said.splitlines()) == expected
