# One agent changes your repository, its tests judge that, and another agent reviews it, round after round:
#   openchia run . --workspace ~/project --input task=TASK.md && openchia apply last
# README.md says what the config needs.
name: implement-and-check
episodes:
  - local_id: task
    goal: Change the repository until its tests pass and the reviewer agrees.
    unit: One round.
    command: [python3, task.py]
    max_units: 5  # the round limit
  - local_id: round
    parent: task
    goal: Implement, test and review once.
    command: [python3, round.py]
    receives: {artifacts: [brief, feedback]}
    returns:
      artifacts: [feedback]
      states: {verdict: [accepted, tests_failed, changes_requested]}
  - local_id: implement
    parent: round
    goal: Do the task, or answer the feedback.
    command: [python3, implement.py]
    workspace: write
    receives: {artifacts: [brief, feedback]}
    models:
      implementer: {aliases: ["claude-*", "gpt-*"], max_calls: 500, max_tokens: 50000000}
  - local_id: test
    parent: round
    goal: Run the project's tests.
    command: [python3, gate.py]
    env: {TEST_COMMAND: python3 -m unittest}  # yours goes here
    workspace: copy
    returns: {flags: [passed], artifacts: [log]}
  - local_id: review
    parent: round
    goal: Judge the diff.
    command: [python3, review.py]
    workspace: read
    receives: {artifacts: [brief]}
    returns: {flags: [agrees], artifacts: [review]}
    models:
      reviewer: {aliases: ["claude-*", "gpt-*"], max_calls: 200, max_tokens: 20000000}
