"""Writes release notes from a repository's merged pull requests. It holds no token and no key."""

import json
import os
import sys
import urllib.error
import urllib.request

import openchia


def merged_pull_requests(repository: str) -> list[str]:
    url = f"{os.environ['GITHUB_API']}/repos/{repository}/pulls?state=closed&sort=updated&direction=desc&per_page=50"
    try:
        with urllib.request.urlopen(url) as response:
            return [f"- {pull['title']} (#{pull['number']})" for pull in json.load(response) if pull["merged_at"]]
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")


if len(sys.argv) != 2:
    sys.exit("Name a repository: openchia run examples/release-notes -- OWNER/NAME")
changes = merged_pull_requests(sys.argv[1])
if not changes:
    sys.exit(f"{sys.argv[1]} has no recently merged pull requests.")

listing = "\n".join(changes)
summary = openchia.ask(f"Summarize these changes for users in two sentences:\n{listing}", max_tokens=2000).strip()
notes = f"# {sys.argv[1]}\n\n{summary}\n\n{listing}\n"
(openchia.OUT / "release-notes.md").write_text(notes)
openchia.result({"pull_requests": len(changes)})
print(notes, end="")
