name: release-notes
command: [python3, main.py]
accepts_args: true
env: {GITHUB_API: "https://api.github.com"}
egress_allowlist:
  - name: github
    host: api.github.com
    path_prefix: /repos   # narrow it to /repos/YOUR_ORGANIZATION
    methods: [GET]
    max_requests: 5
    max_response_bytes: 8MiB
    credential: github
models:
  writer: {max_calls: 1, max_tokens: 20000}
