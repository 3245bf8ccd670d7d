"""Compares the host's stopping rule with two simple ones, on simulated populations. It prints a Markdown table."""

import itertools
import json
import os
import random
import statistics
import sys

SEEDS, DRAWS, MOST, FIXED, EMPTY = 20, 20, 5000, 100, 5
THRESHOLDS = [0.01, 0.002]
POPULATIONS = [(shape, size) for shape in ["uniform", "Zipf"] for size in [100, 1000, 10_000]]


def units(shape, size, seed):
    """Each unit draws ids with replacement; under Zipf the nth id is n times rarer than the first."""
    weights = list(itertools.accumulate(1 / rank if shape == "Zipf" else 1 for rank in range(1, size + 1)))
    dice = random.Random(seed)
    for _ in range(MOST):
        yield set(dice.choices(range(size), cum_weights=weights, k=DRAWS))


def until(stops, stream):
    """The units spent and the ids found."""
    found, spent, empty = set(), 0, 0
    for ids in stream:
        spent, empty = spent + 1, empty + 1 if ids <= found else 0
        found |= ids
        if stops(spent, empty):
            break
    return spent, len(found)


def inside(shape, size, seed):
    import openchia

    for unit in openchia.units(units(shape, int(size), int(seed))):
        unit.observe(ids=list(unit.item))


def by_the_host(chia, threshold, shape, size, seed):
    episode = {"local_id": "search", "goal": "Find ids.", "columns": ["ids"], "max_units": MOST}
    episode["command"] = ["python3", "stopping.py", shape, str(size), str(seed)]
    episode["continuation"] = {
        "function": "predicted_credit_upper_bound",
        "max_predicted_marginal_hypervolume": threshold,
    }
    chia.write("package/openchia.yaml", json.dumps({"name": "simulation", "episodes": [episode]}))
    chia("approve", "package", "--yes"), chia("run", "package")
    count = chia.evidence()["episodes"][0]["units"]
    return until(lambda spent, _: spent == count, units(shape, size, seed))


def compare():
    import tempfile
    from functools import partial
    from pathlib import Path

    from support import lab
    from support.chia import Chia

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        chia = Chia(os.environ["OPENCHIA"], Path(folder), lab.launcher("native"))
        chia.write("package/stopping.py", Path(__file__).read_bytes())
        rules = {f"Threshold {threshold}": partial(by_the_host, chia, threshold) for threshold in THRESHOLDS}
        rules[f"{FIXED} units"] = lambda *case: until(lambda spent, _: spent == FIXED, units(*case))
        rules[f"{EMPTY} empty in a row"] = lambda *case: until(lambda _, empty: empty == EMPTY, units(*case))
        print("| Population |", " | ".join(rules), "|\n|" + " --- |" * (len(rules) + 1))
        for shape, size in POPULATIONS:
            cells = []
            for rule in rules.values():
                spent, found = zip(*(rule(shape, size, seed) for seed in range(SEEDS)), strict=True)
                cells.append(f"{statistics.median(found) / size:.0%} in {statistics.median(spent):,.0f}")
            print(f"| {size:,} ids, {shape} |", " | ".join(cells), "|", flush=True)


inside(*sys.argv[1:]) if sys.argv[1:] else compare()
