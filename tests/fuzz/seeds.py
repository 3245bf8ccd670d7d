"""Writes a first corpus for each target into the folder that is named, from the tests' own material."""

import json
import sys
import tarfile
from pathlib import Path

from support import lab, provider
from test_protocol_violations import VIOLATIONS

bundles = sorted((lab.ROOT / "tests/fixtures").glob("*/*.tar"))
bundles = [path for path in bundles if "journal.jsonl" in tarfile.open(path).getnames()]  # noqa: SIM115
tools = [{"type": "function", "name": "f", "function": {"name": "f"}, "input_schema": {}}]
blocks = [
    {"type": "text", "text": "hi"},
    {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64"}}]},
]
request = {"model": "m", "stream": True, "max_tokens": 9, "n": 2, "tools": tools}
requests = [
    request | {"messages": [{"role": "user", "content": blocks}]},
    {"model": "m", "input": blocks, "tools": tools},
]
streams = [
    api(request | {"stream_options": {"include_usage": True}}, provider.Turn()) for api in provider.APIS.values()
]

SEEDS = {
    "frames": [then for _, then, _ in VIOLATIONS.values()],
    "rules": [b"API.example.:443\n/v1/a/b%20c?d=/../e", b"/v1/%61/.x/%2e;y"],
    # The first byte picks the API.
    "model_request": [bytes([api]) + json.dumps(body).encode() for api in range(4) for body in requests],
    "event_stream": [bytes([api, 7]) + b"".join(stream) for api in range(3) for stream in streams[:3]],
    "journal": [tarfile.open(path).extractfile("journal.jsonl").read() for path in bundles],  # noqa: SIM115
    "bundle": [path.read_bytes() for path in bundles],
    "changes": [b"a/b\nl>a/../.git\n-dir/file\ndir>..\n.GIT/x\nm>l/config\nold/x"],
    "requirements": [b"Alpha_b[c,d] (>=1,<2) ; python_version < '3.9' --hash=sha256:00ff"],
}
for target, seeds in SEEDS.items():
    Path(sys.argv[1], target).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], target, f"seed-{number}").write_bytes(seed)
