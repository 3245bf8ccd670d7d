#!/bin/sh
set -eu

names=$(ls /inputs)
echo "Hello from the sandbox. Inputs: ${names:-none}"
echo "Files left in /out are the run's outputs." >/out/hello.txt
