"""A run that has one of everything, for the tests of evidence."""

from . import provider

SOURCE = """
import openchia, sys
from http_client import *
print(fetch(API + "/v1/things?secret=query"), fetch(API + "/v1/search", "POST", "needle")[0], fetch("https://blocked.example/x")[0])
first = openchia.ask("What is " + open("/inputs/topic").read() + "?")
messages = [{"role": "user", "content": "Go on."}]
print(first, call("messages", stream=True, messages=messages)[0], sys.stdin.read(), sys.argv[1:])
open("/out/answer.txt", "w").write(first)
open("/out/large.bin", "wb").write(bytes(range(256)) * 260)
openchia.result({"said": first})
"""


def prepare(chia, api, model, source=SOURCE, **slot):
    egress = api.egress()
    egress["credentials"]["key"] = {"kind": "env", "variable": "TEST_TOKEN", "hosts": [model.host]}
    chia.config(egress=egress, models={"writer": provider.route(model)})
    chia.write("topic.txt", "chia")
    rules = [api.rule(credential="token", methods=["GET", "POST"], read_only=True)]
    chia.package(f"API = {api.url!r}\n{source}", egress_allowlist=rules, models={"writer": slot}, accepts_args=True)


def rich_run(chia, api, model, **options):
    prepare(chia, api, model)
    return chia(
        "run", "package", "--input", "topic=topic.txt", "--out", "out/{run}", "--", "word", stdin=b"piped", **options
    )
