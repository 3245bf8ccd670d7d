# Claude Code does the task in TASK.md on a copy of this folder. The files that it changes are the outputs:
#   openchia run . --out result
# It needs `claude` on PATH and a route named `claude`, which `openchia init --config` writes.
name: "NAME"
# The sandbox is the permission system. Without that flag it exits 0 having changed nothing.
command: [claude, -p, --dangerously-skip-permissions, "Do the task in TASK.md."]
workdir: copy
models:
  claude:
    aliases: ["claude-*"]
    max_calls: 200
    max_tokens: 20000000
    # max_usd: 5   # needs a `price` on the route
