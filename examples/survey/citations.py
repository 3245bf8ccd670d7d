"""Follows citations outward from one paper. The ids that it reports go up to its parent by themselves."""

import json

import openchia
from works import works

ahead = [openchia.handoff()["seed"].read_text()]
titles: dict[str, str] = {}

for unit in openchia.units(ahead):
    try:
        found = works(filter=f"cites:{unit.item}")
    except OSError:
        unit.fail()
        continue
    unit.observe(papers=found)
    ahead += [paper for paper in found if paper not in titles]
    titles |= found

openchia.hand_back(titles=json.dumps(titles))
