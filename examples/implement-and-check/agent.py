"""Runs the coding agent that speaks the API of this Episode's route, so that the config alone picks the vendor."""

import json
import os
import subprocess
import sys
from urllib.request import urlopen

# The sandbox is the permission system. Without these flags either agent exits 0 having changed nothing.
CLAUDE = ["claude", "-p", "--dangerously-skip-permissions"]
CODEX = ["codex", "exec", "--dangerously-bypass-approvals-and-sandbox", '--config=web_search="disabled"']
CODEX += [
    '--config=model_provider="openchia"',
    '--config=model_providers.openchia={name="openchia", base_url="http://127.0.0.1/v1", env_key="OPENAI_API_KEY"}',
]


def work(prompt: str) -> str:
    """Returns the agent's last message."""
    with urlopen(f"{os.environ['OPENCHIA_API']}/v1/models") as answer:
        (slot,) = json.load(answer)["data"]
    agent = {"anthropic_messages": CLAUDE, "responses": CODEX}
    command = next((agent[api] for api in slot["apis"] if api in agent), None)
    if not command:
        sys.exit(f"the route `{slot['id']}` speaks neither anthropic_messages nor responses")
    try:
        done = subprocess.run(command, cwd="/workspace", input=prompt, text=True, stdout=subprocess.PIPE)
    except FileNotFoundError:
        sys.exit(
            f"`{command[0]}` is not in the sandbox: add its folder to openchia.runtimes, or use an image that has it"
        )
    print(done.stdout)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout
