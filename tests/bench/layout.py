"""Writes control/hot-code.ld, which lists the functions that a usual run calls, as callgrind sees them."""

import re
import subprocess

from support import lab

HEAD = """/* Keeps the functions of a usual run together, so that fewer pages are loaded. A name that matches nothing is harmless.
   `tests/bench/run layout` writes this file. */
SECTIONS {
  .text.hot : {
"""
TAIL = """    *(.text.unlikely.*)
  }
} INSERT BEFORE .text;
"""


def layout(bench):
    native, service, called = bench.chia(), bench.chia("systemd"), set()
    bench.with_rules(native)
    gets = ["run", "package", "--", "client.py", "gets", bench.host, "/v1/small", "3"]
    for chia, words in [(native, gets), (native, ["exec", "/bin/true"]), (service, ["exec", "/bin/true"])]:
        # The first run fills the caches, which a usual run finds full.
        chia(*words)
        options = ["--tool=callgrind", "--demangle=no", "--compress-strings=no", "--callgrind-out-file=calls"]
        chia.executable = "valgrind"
        chia(*options, bench.openchia, *words)
        chia.executable = bench.openchia
        called |= set(re.findall(r"^fn=([^'\n]+)", (chia.folder / "calls").read_text(), re.MULTILINE))
    own = subprocess.check_output(["nm", "--defined-only", "--format=just-symbols", bench.openchia], text=True).split()
    # A name's hash changes with the compiler, so it is left open.
    names = sorted({re.sub(r"17h[0-9a-f]{16}E.*", "17h*", name) for name in called.intersection(own)})
    (lab.ROOT / "control/hot-code.ld").write_text(HEAD + "".join(f"    *(.text.{name})\n" for name in names) + TAIL)
    print(f"{len(names)} functions")
