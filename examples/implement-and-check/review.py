"""Sees the repository and the diff, and can change neither."""

import openchia
from agent import work

review = work(
    "Review the diff in /inputs/diff, which is applied in the current repository. Check that it does the task below"
    " and weakens no test. End with a line that is exactly APPROVE or REQUEST_CHANGES.\n\n"
    + openchia.handoff()["brief"].read_text()
)
openchia.hand_back(agrees=review.strip().split("\n")[-1].strip("*` ") == "APPROVE", review=review)
