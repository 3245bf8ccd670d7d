"""Units, children and handoffs. The host does the counting, and says when to stop."""

from __future__ import annotations

import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from . import _http

_API = "/openchia/v1/episode"
_MAX_ID = 200
_told_to_stop = threading.Event()


@cache
def _own() -> dict[str, Any]:
    declared: dict[str, Any] = _http.call("GET", _API)
    return declared


def _goes_on(judgement: Mapping[str, Any]) -> bool:
    """Any call can bring the stop, and every loop must hear of it."""
    if judgement["decision"] != "go_on":
        _told_to_stop.set()
    return not _told_to_stop.is_set()


def _id(value: object) -> str:
    """An id is one word, so anything else travels as its hash."""
    text = str(value)
    if 0 < len(text) <= _MAX_ID and text.isascii() and text.isprintable() and " " not in text:
        return text
    import hashlib

    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _ids(values: Iterable[object]) -> list[str]:
    return [_id(values)] if isinstance(values, (str, bytes)) else [_id(value) for value in values]


def _artifact(value: object) -> str:
    content = Path(value).read_bytes() if isinstance(value, os.PathLike) else value
    if not isinstance(content, (str, bytes)):
        raise TypeError("an artifact is text, bytes or a pathlib.Path")
    made = _http.send("POST", f"{_API}/artifacts", content.encode() if isinstance(content, str) else content)
    return str(json.loads(made)["digest"])


def _sorted_into_parts(declared: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A name that is not declared is sent all the same, so that the refusal is on the record."""
    body: dict[str, Any] = {}
    for name, value in fields.items():
        part = next((part for part, names in declared.items() if name in names), "flags")
        value = _artifact(value) if part == "artifacts" else _ids(value) if part == "columns" else value
        body.setdefault("ids" if part == "columns" else part, {})[name] = value
    return body


def _values(handoff: Mapping[str, Any]) -> dict[str, Any]:
    return {**handoff["measurements"], **handoff["states"], **handoff["flags"]}


class Child:
    """What a child Episode left. `child["name"]` is a field of its handoff, with an artifact as bytes."""

    def __init__(self, answer: Mapping[str, Any]) -> None:
        self.ok: bool = answer["ok"]
        self.status: str = answer["status"]
        self.end: str = answer["end"]
        self.ids: dict[str, list[str]] = answer["ids"]
        self.goes_on = _goes_on(answer["unit"])
        """Whether the caller may start another unit."""
        self._handoff = answer["handoff"]

    def __getitem__(self, name: str) -> Any:
        if not self.ok:
            raise KeyError(f"the child has no `{name}`: it ended as {self.status}, {self.end}")
        if digest := self._handoff["artifacts"].get(name):
            return _http.send("GET", f"{_API}/artifacts/{digest}")
        return {**_values(self._handoff), **self.ids}[name]


class Unit:
    """One turn of the loop. Settle it once; one that is left unsettled is excluded."""

    def __init__(self, index: int, item: Any) -> None:
        self.index = index
        self.item = item
        self._is_settled = False

    def observe(self, **ids: Iterable[object]) -> None:
        """It was a fair sample of the source, and found these ids in each column."""
        self._report("observed", ids)

    def fail(self, **ids: Iterable[object]) -> None:
        """It was tried and did not work."""
        self._report("failed", ids)

    def exclude(self, **ids: Iterable[object]) -> None:
        """It says nothing about the source."""
        self._report("excluded", ids)

    def call(self, child: str, /, **handoff: Any) -> Child:
        """Makes one whole child Episode this unit."""
        self._check()
        returned = call(child, **handoff)
        self._is_settled = True
        return returned

    def _check(self) -> None:
        if self._is_settled:
            raise RuntimeError("this unit has been reported already")

    def _report(self, outcome: str, ids: Mapping[str, Iterable[object]]) -> None:
        self._check()
        body = {"outcome": outcome, "ids": {column: _ids(values) for column, values in ids.items()}}
        _goes_on(_http.call("POST", f"{_API}/units", body))
        self._is_settled = True


def units(items: Iterable[Any] | None = None) -> Iterator[Unit]:
    """Yields units until the host says stop or, with `items`, one for each until they run out."""
    if not _goes_on(_http.call("GET", _API)):
        return
    for index, item in enumerate(itertools.repeat(None) if items is None else items):
        unit = Unit(index, item)
        yield unit
        if not unit._is_settled and not _told_to_stop.is_set():
            unit.exclude()
        if _told_to_stop.is_set():
            return


def call(child: str, /, **handoff: Any) -> Child:
    """Runs a declared child to its end, as one unit. Raises `Stopped` if the host has said stop."""
    declared = _own()["children"].get(child, {}).get("receives", {})
    from urllib.parse import quote

    return Child(_http.call("POST", f"{_API}/children/{quote(child)}", _sorted_into_parts(declared, handoff)))


def call_each(child: str, handoffs: Iterable[Mapping[str, Any]], at_once: int = 4) -> Iterator[Child]:
    """Calls a child with each handoff, several at once, until the host says stop. Yields them in the order given."""
    from collections import deque
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead, goes_on = iter(handoffs), not _told_to_stop.is_set()
    under_way: deque[Future[Child]] = deque()
    with ThreadPoolExecutor(at_once) as pool:
        while True:
            for handoff in itertools.islice(ahead, at_once - len(under_way) if goes_on else 0):
                under_way.append(pool.submit(call, child, **handoff))
            if not under_way:
                return
            try:
                returned = under_way.popleft().result()
            except _http.Stopped:
                goes_on = False
                continue
            goes_on = goes_on and returned.goes_on
            yield returned


def handoff() -> dict[str, Any]:
    """What the parent handed down. An artifact is the path of a read-only file."""
    given = _own()["handoff"]
    return {**_values(given), **{role: Path("/inputs", role) for role in given["artifacts"]}}


def hand_back(**fields: Any) -> None:
    """Sets what the parent gets. A column that is left out gets every id that was reported in it."""
    _http.call("POST", f"{_API}/result", _sorted_into_parts(_own()["returns"], fields))


def source_failed() -> None:
    """Says that the source itself is gone, which makes this Episode a failed unit of its parent."""
    _http.call("POST", f"{_API}/source-failed", {})
