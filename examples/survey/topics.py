"""Searches with queries that a model proposes, and has children follow the citations of what turns up."""

import json
import sys

import openchia
from works import works

subject = " ".join(sys.argv[1:]) or "species richness estimation"
titles: dict[str, str] = {}
queries: list[str] = []

for unit in openchia.units():
    prompt = f"Propose one short search query for papers on {subject}, unlike these: {queries[-20:]}. Only the query."
    queries.append(openchia.ask(prompt, max_tokens=200).strip()[:200] if queries else subject)
    try:
        found = works(search=queries[-1])
    except OSError:
        unit.fail()
        continue
    unit.observe(papers=found)
    seeds = [{"seed": paper} for paper in found if paper not in titles][:3]
    titles |= found
    for child in openchia.call_each("citations", seeds):
        if child.ok:
            titles |= json.loads(child["titles"])

(openchia.OUT / "papers.json").write_text(json.dumps(titles, indent=1, sort_keys=True))
print(f"{len(titles)} papers from {len(queries)} queries")
