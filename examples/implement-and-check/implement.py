"""The only Episode whose changes to the workspace are kept."""

import openchia
from agent import work

given = openchia.handoff()
prompt = f"Do this task in the current repository.\n\n{given['brief'].read_text()}"
if feedback := given["feedback"].read_text(errors="replace"):
    prompt += f"\n\nAn earlier attempt is in the working tree. This is what came of it:\n\n{feedback}"
work(prompt)
