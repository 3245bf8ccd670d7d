name: "NAME"
command: [node, main.mjs]

# What the program may reach. Each needs `openchia approve` and an entry in the operator's config.yaml.
# egress_allowlist:
#   - {name: github, host: api.github.com, path_prefix: /repos/acme, methods: [GET]}
# models:
#   writer: {max_calls: 10}
