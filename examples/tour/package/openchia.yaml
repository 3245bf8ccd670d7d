name: tour
command: [python3, main.py]
egress_allowlist:
  - name: weather
    host: localhost
    port: 8443   # the tour puts its server's port here
    path_prefix: /forecast
    methods: [GET]
    credential: weather
