"""Implements, tests and, if the tests pass, reviews."""

import sys
from typing import Any

import openchia


def step(child: str, **handoff: Any) -> openchia.Child:
    done = openchia.call(child, **handoff)
    if not done.ok:
        sys.exit(f"`{child}` ended as {done.status}")
    return done


given = openchia.handoff()
step("implement", brief=given["brief"], feedback=given["feedback"])
tests = step("test")
if not tests["passed"]:
    openchia.hand_back(verdict="tests_failed", feedback=b"The tests failed:\n" + tests["log"])
else:
    review = step("review", brief=given["brief"])
    openchia.hand_back(verdict="accepted" if review["agrees"] else "changes_requested", feedback=review["review"])
