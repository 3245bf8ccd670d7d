#!/usr/bin/python3
"""Stands between the host and a real worker, so that it passes inspection, and then breaks the protocol.

`script.json` beside this file names the real worker, how many of its frames to pass, and what to send then.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

script = json.loads(Path(__file__).with_name("script.json").read_text())
worker = subprocess.Popen([script["worker"], *sys.argv[1:]], stdout=subprocess.PIPE)
for _ in range(script["passed"]):
    length = worker.stdout.read(4)
    sys.stdout.buffer.write(length + worker.stdout.read(int.from_bytes(length, "big")))
    sys.stdout.buffer.flush()
sys.stdout.buffer.write(bytes.fromhex(script["then"]))
sys.stdout.buffer.flush()
time.sleep(script["linger"])
