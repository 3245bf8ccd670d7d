name: survey
accepts_args: true
env: {API: "https://api.openalex.org"}
episodes:
  - local_id: topics
    goal: Find the papers on a subject.
    unit: One search that a model proposed, or the citations of one paper that it found.
    result: The distinct papers.
    command: [python3, topics.py]
    columns: [papers]
    rarefaction: {function: paired_incidence, uncertainty_alpha: 0.05}
    continuation: {function: predicted_credit_upper_bound, max_predicted_marginal_hypervolume: 0.01}
    max_units: 200
    egress_allowlist:
      - {name: search, host: api.openalex.org, path_prefix: /works, methods: [GET], max_requests: 100}
    models:
      writer: {max_calls: 100}
  - local_id: citations
    parent: topics
    goal: Find the papers that cite one paper, and those that cite them.
    unit: The papers that cite one paper.
    result: The distinct papers.
    command: [python3, citations.py]
    columns: [papers]
    continuation: {function: predicted_credit_upper_bound, max_predicted_marginal_hypervolume: 0.05}
    max_units: 10
    receives: {artifacts: [seed]}
    returns: {columns: [papers], artifacts: [titles]}
    egress_allowlist:
      - {name: cited-by, host: api.openalex.org, path_prefix: /works, methods: [GET], max_requests: 1000}
