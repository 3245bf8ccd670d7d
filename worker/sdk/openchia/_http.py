"""One kept-alive connection to the loopback API for each thread. A loop makes thousands of calls a second."""

from __future__ import annotations

import json
import os
import socket
import threading
from typing import Any, BinaryIO

_own = threading.local()


class Error(Exception):
    """openchia or the model's provider refused a call."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Stopped(Error):
    """The Episode has been told to stop, so it can start no further unit."""


def _connection() -> tuple[socket.socket, BinaryIO]:
    # A forked child must not speak on its parent's connection.
    if getattr(_own, "pid", None) != os.getpid():
        if "OPENCHIA_API" not in os.environ:
            raise Error(0, "this module works only inside a sandbox: start the program with `openchia run`")
        connection = socket.socket()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.connect((os.environ["OPENCHIA_API"].split("//")[1], 80))
        _own.pid, _own.ends = os.getpid(), (connection, connection.makefile("rb"))
    ends: tuple[socket.socket, BinaryIO] = _own.ends
    return ends


def _read(answers: BinaryIO) -> tuple[int, bytes]:
    status, length = int(answers.readline()[9:12]), None
    while line := answers.readline().strip():
        if line.lower().startswith(b"content-length:"):
            length = int(line[15:])
    if length is not None:
        if len(body := answers.read(length)) < length:
            raise ValueError
        return status, body
    pieces = []
    while size := int(answers.readline(), 16):
        pieces.append(answers.read(size + 2)[:-2])
    answers.readline()
    return status, b"".join(pieces)


def send(method: str, path: str, content: bytes = b"") -> bytes:
    connection, answers = _connection()
    head = f"{method} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(content)}\r\n"
    head += "content-type: application/json\r\n\r\n"
    # Until the whole answer is in, whatever interrupts this leaves the connection unusable.
    _own.pid = None
    try:
        connection.sendall(head.encode() + content)
        status, body = _read(answers)
    except ValueError:
        raise Error(502, "the answer was cut short") from None
    _own.pid = os.getpid()
    if status < 300:
        return body
    text = body.decode(errors="replace")
    try:
        text = json.loads(text)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        pass  # A gateway's error page: its text is all there is.
    raise (Stopped if status == 409 and path.startswith("/openchia/") else Error)(status, text)


def call(method: str, path: str, body: object = None) -> Any:
    return json.loads(send(method, path, json.dumps(body).encode() if method == "POST" else b""))
