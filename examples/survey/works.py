"""Asks OpenAlex for papers."""

import json
import os
from urllib.parse import urlencode
from urllib.request import urlopen


def works(**query: str) -> dict[str, str]:
    """Titles by id."""
    with urlopen(f"{os.environ['API']}/works?{urlencode({**query, 'select': 'id,title', 'per-page': 50})}") as answer:
        return {work["id"].rsplit("/", 1)[-1]: work["title"] or "" for work in json.load(answer)["results"]}
