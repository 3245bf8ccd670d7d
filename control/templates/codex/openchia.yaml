# Codex does the task in TASK.md on a copy of this folder. The files that it changes are the outputs:
#   openchia run . --out result </dev/null   (Codex waits while stdin is an open pipe)
# It needs `codex` on PATH and a route named `codex`, which `openchia init --config` writes.
name: "NAME"
command:
  - codex
  - exec
  # The sandbox is the permission system. Without these flags it exits 0 having changed nothing.
  - --skip-git-repo-check
  - --dangerously-bypass-approvals-and-sandbox
  # Codex ignores OPENAI_BASE_URL.
  - --config=model_provider="openchia"
  - --config=model_providers.openchia={name="openchia", base_url="http://127.0.0.1/v1", env_key="OPENAI_API_KEY"}
  # A search at the provider would be a way around the allowlist, so the gate refuses it.
  - --config=web_search="disabled"
  - Do the task in TASK.md.
workdir: copy
models:
  codex:
    aliases: ["gpt-*"]
    max_calls: 200
    max_tokens: 20000000
    # max_usd: 5   # needs a `price` on the route
