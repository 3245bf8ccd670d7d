"""The host distrusts the worker. The frames here are built from docs/protocol.md, not from the product's code."""

import json

import pytest
from support.chia import PROGRAMS


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def text(value):
    return number(len(value)) + value.encode()


def frame(payload):
    return len(payload).to_bytes(4, "big") + payload


def message(*parts):
    return frame(b"\0" + b"".join(number(part) if isinstance(part, int) else part for part in parts))


def data(stream, content):
    return frame(b"\1" + stream.to_bytes(4, "big") + content)


CONTROL, OPEN, REPLY, END, CREDIT, CANCEL = range(6)
FINISHED = message(CONTROL, 6, 0, 0, 0, 0, 0, 0, 0)
ENDS = message(END, 1, 0) + message(END, 2, 0)


def output(stream, name):
    return message(OPEN, stream, 3, text(name), 0) + message(END, stream, 0)


def request(stream, target="/"):
    return message(OPEN, stream, 2, 1, text("POST"), text("blocked.example"), text(target), 0, 1, 100)


# A real worker has sent hello, ready, and two streams' openings with stderr's cancel by then.
RUNNING = 5
VIOLATIONS = {
    "another version": (0, message(CONTROL, 0, 99), "version 99"),
    "no hello": (0, FINISHED, "out of turn"),
    "text": (0, b"Segmentation fault\n", "over the limit"),
    "a second hello": (1, message(CONTROL, 0, 2), "`hello` came out of turn"),
    "a request before start": (1, request(1), "`open` came out of turn"),
    "finished before ready": (1, FINISHED, "`finished` came out of turn"),
    "an oversize frame": (RUNNING, b"\x7f\xff\xff\xff", "over the limit"),
    "an empty frame": (RUNNING, frame(b""), "malformed"),
    "an unknown tag": (RUNNING, frame(b"\x09"), "malformed"),
    "an unknown message": (RUNNING, message(77), "malformed"),
    "trailing bytes": (RUNNING, message(CONTROL, 8, 0), "malformed"),
    "the host's own message": (RUNNING, message(CONTROL, 4), "`start` came out of turn"),
    "a reply": (RUNNING, message(REPLY, 1, 200, 0), "`reply` came out of turn"),
    "data on no stream": (RUNNING, data(9, b"x"), "stream 9 is not open"),
    "data after the end": (RUNNING, message(END, 1, 0) + data(1, b"x"), "stream 1 is not open"),
    "a reused stream": (RUNNING, request(2), "out of order"),
    "a second stdout": (RUNNING, message(OPEN, 3, 0), "`stdout` came out of turn"),
    "past the window": (RUNNING, data(1, bytes(150_000)), "window"),
    "credit for nothing": (RUNNING, message(CREDIT, 1, 1000), "window"),
    "endless streams": (RUNNING, b"".join(request(stream) for stream in range(3, 3000)), "too many streams"),
    "a line break in a request": (RUNNING, request(3, "/\nforged: yes"), "malformed"),
    "an output above the folder": (RUNNING, output(3, "../escape"), "unsafe or repeated"),
    "an absolute output": (RUNNING, output(3, "/escape"), "unsafe or repeated"),
    "a repeated output": (RUNNING, output(3, "a") + output(4, "a"), "unsafe or repeated"),
    "an output below a file": (RUNNING, output(3, "a") + output(4, "a/b"), "unsafe or repeated"),
    "finished with stdout open": (RUNNING, FINISHED, "incomplete"),
}


def scripted(chia, passed, then, linger=30):
    chia("exec", "--", "true")
    worker = next((chia.home / "cache/workers").glob("*/openchia-worker"))
    chia.write(
        "script.json", json.dumps({"worker": str(worker), "passed": passed, "then": then.hex(), "linger": linger})
    )
    chia.config(worker=chia.write("scripted_worker.py", (PROGRAMS / "scripted_worker.py").read_bytes(), 0o755))


@pytest.mark.parametrize("name", VIOLATIONS)
def test_a_violation_ends_the_run_as_invalid(chia, name):
    passed, then, reason = VIOLATIONS[name]
    scripted(chia, passed, then)
    chia("exec", "--out", "out/deep", "--", "sleep", "30", code=125)
    evidence = chia.evidence()
    assert evidence["status"] == "invalid" and reason in evidence["reason"]
    assert not (chia.folder / "out/escape").exists()


def test_the_same_script_succeeds_when_it_keeps_the_protocol(chia):
    scripted(chia, RUNNING, data(1, b"said") + ENDS + output(3, "a") + FINISHED)
    assert chia("exec", "--", "sleep", "30").out == "said"


def test_a_clean_exit_without_the_end_frame_is_no_success(chia):
    scripted(chia, RUNNING, ENDS, linger=0)
    chia.write("scripted_worker.py", (PROGRAMS / "scripted_worker.py").read_text() + "worker.terminate()\n", 0o755)
    chia("exec", "--", "sleep", "30", code=125)
    assert chia.evidence()["status"] == "interrupted"


def test_a_worker_that_only_claims_to_be_confined_fails_inspection(chia):
    ready = message(CONTROL, 2, 9, text("7.0"), text("x86_64"), text("NoNewPrivs:\t1\nSeccomp:\t2"), 0, 0, 0)
    scripted(chia, 0, message(CONTROL, 0, 3) + ready)
    chia.write(
        "script.json",
        (chia.folder / "script.json").read_text().replace('"worker": "', '"worker": "/bin/true", "was": "'),
    )
    assert "a protection is not in force: `namespaces`" in chia("exec", "--", "true", code=125).err
