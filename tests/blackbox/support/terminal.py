"""Runs a command as a person at a terminal would."""

import os
import pty
import select


def converse(chia, *words, answer=None, code=0):
    """Types the answer when a question appears, and returns all that was shown."""
    ours, theirs = pty.openpty()
    process, shown = chia.start(*words, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}), b""
    os.close(theirs)
    try:
        while select.select([ours], [], [], 60)[0]:
            shown += os.read(ours, 65536)
            if answer is not None and shown.endswith(b"] "):
                os.write(ours, answer.encode() + b"\n")
    except OSError:
        pass  # The other end has closed.
    os.close(ours)
    assert process.wait(60) == code, shown.decode()
    return shown.decode()
