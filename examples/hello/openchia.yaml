# No rules and no models, so it needs no approval and no config.
name: hello
command: [sh, hello.sh]
