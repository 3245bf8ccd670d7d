"""Runs rounds until one is accepted. Exit code 3 says that a person is needed."""

import sys
from pathlib import Path

import openchia

brief, feedback, verdict = openchia.inputs().get("task", Path("TASK.md")), b"", "none"
for unit in openchia.units():
    done = unit.call("round", brief=brief, feedback=feedback)
    # A round that breaks down, as when the budget is spent, would only do so again.
    verdict, feedback = (done["verdict"], done["feedback"]) if done.ok else ("broke_down", feedback)
    print(f"round {unit.index + 1}: {verdict}", flush=True)
    if verdict in ("accepted", "broke_down"):
        break

(openchia.OUT / "feedback.md").write_bytes(feedback)
openchia.result({"verdict": verdict, "needs_a_person": verdict != "accepted"})
if verdict != "accepted":
    print("A person is needed: `openchia evidence` has each round, and `openchia diff` the work so far.")
    sys.exit(3)
