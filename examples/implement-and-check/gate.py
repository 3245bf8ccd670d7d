"""Runs the tests on a copy, with no model and no network."""

import os
import subprocess

import openchia

done = subprocess.run(
    os.environ["TEST_COMMAND"], shell=True, cwd="/workspace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
)
openchia.hand_back(passed=done.returncode == 0, log=done.stdout[-20_000:])
