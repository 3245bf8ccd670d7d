"""Talk to openchia from inside a sandbox.

Every function wraps one call of the loopback HTTP API, which any language can use.
"""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict

from ._episodes import Child, Unit, call, call_each, hand_back, handoff, source_failed, units
from ._http import Error, Stopped
from ._http import call as _call

__all__ = [
    "OUT",
    "Budget",
    "Child",
    "Error",
    "SlotBudget",
    "Stopped",
    "Unit",
    "ask",
    "budget",
    "call",
    "call_each",
    "hand_back",
    "handoff",
    "inputs",
    "progress",
    "result",
    "source_failed",
    "units",
]

OUT = Path("/out")
"""Regular files left here are the run's outputs."""


class SlotBudget(TypedDict):
    calls: int
    tokens: int
    usd: str | None


class Budget(TypedDict):
    """What is left. Dollars are exact decimal strings, or None where there is no cap."""

    usd: str | None
    models: dict[str, SlotBudget]
    requests: dict[str, int]


def inputs() -> dict[str, Path]:
    """The run's inputs, by name."""
    return {name: Path(path) for name, path in _call("GET", "/openchia/v1/inputs").items()}


def result(value: object) -> None:
    """Put a JSON value in the evidence as the run's result. The last one counts."""
    _call("POST", "/openchia/v1/result", value)


def progress(message: str, done: float | None = None, total: float | None = None) -> None:
    """Tell whoever is watching how far the work has come."""
    _call("POST", "/openchia/v1/progress", {"message": message, "done": done, "total": total})


def budget() -> Budget:
    """The calls, tokens, requests and money that are left."""
    left: Budget = _call("GET", "/openchia/v1/budget")
    return left


def ask(prompt: str, model: str | None = None, *, system: str | None = None, max_tokens: int = 4096) -> str:
    """Send one prompt to a model slot, in the API that its route speaks, and return the text.

    `model` may be left out when the package has one slot.
    """
    slots = {slot["id"]: slot["apis"] for slot in _call("GET", "/v1/models")["data"]}
    if model is None and len(slots) == 1:
        (model,) = slots
    if model not in slots:
        raise Error(403, f"name one of the package's model slots: {sorted(slots)}")
    messages = [{"role": "user", "content": prompt}]

    if "chat_completions" in slots[model]:
        preamble = [{"role": "system", "content": system}] if system else []
        request = {"model": model, "messages": preamble + messages, "max_tokens": max_tokens}
        return str(_call("POST", "/v1/chat/completions", request)["choices"][0]["message"]["content"] or "")
    if "anthropic_messages" in slots[model]:
        request = {"model": model, "messages": messages, "max_tokens": max_tokens}
        blocks = _call("POST", "/v1/messages", {**request, "system": system} if system else request)["content"]
    else:
        request = {"model": model, "input": messages, "max_output_tokens": max_tokens}
        items = _call("POST", "/v1/responses", {**request, "instructions": system} if system else request)["output"]
        blocks = [block for item in items if item["type"] == "message" for block in item["content"]]
    return "".join(block.get("text", "") for block in blocks)
