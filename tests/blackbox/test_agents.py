"""The official SDKs, the real coding agents and a real model, all unchanged."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from support import lab, provider
from support.chia import PROGRAMS
from support.provider import Turn, configure, route


@pytest.fixture
def real_model(chia):
    url = os.environ.get("LAB_MODEL")
    lab.need(url, "the model server")
    chia.env["MODEL_KEY"] = "lab-key"
    server = SimpleNamespace(url=url, host=url.removeprefix("http://"))
    return SimpleNamespace(
        route=route(server, model="smollm2"), key={"kind": "env", "variable": "MODEL_KEY", "hosts": [server.host]}
    )


def sdk_package(chia, clients, language, source=None):
    if language == "python":
        source = source or (PROGRAMS / "sdk_calls.py").read_text()
        return chia.package(source, env={"PYTHONPATH": str(clients / "sdks")}, models={"writer": {"max_calls": 7}})
    chia.write("package/main.mjs", source or (PROGRAMS / "sdk_calls.mjs").read_bytes())
    chia.package(command=["node", "main.mjs"], env={"SDKS": str(clients / "node")}, models={"writer": {"max_calls": 7}})


@pytest.mark.parametrize("language", ["python", "node"])
def test_sdks_against_the_real_model(chia, clients, real_model, language):
    chia.config(
        egress={"credentials": {"key": real_model.key}}, models={"writer": real_model.route}, runtimes=[clients]
    )
    sdk_package(chia, clients, language)
    said = json.loads(chia("run", "package").out)
    assert len(said) == 6 and all(text.strip() for text in said)
    spend = chia.evidence()["spend"]["writer"]
    assert spend["calls"] == 6 and spend["reserved_tokens"] == 0 and 6 * 10 < spend["tokens"] < 6 * 100


@pytest.mark.parametrize("language", ["python", "node"])
def test_sdks_against_the_scripted_provider(chia, clients, model, language):
    configure(chia, model, runtimes=[clients])
    sdk_package(chia, clients, language)
    assert json.loads(chia("run", "package").out) == ["hello"] * 6
    assert chia.evidence()["spend"]["writer"]["tokens"] == 720


TOOLS_AND_FAULTS = {
    "python": """
import anthropic, openai
gpt, claude = openai.OpenAI(), anthropic.Anthropic()
ask = {"model": "writer", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 99}
schema = {"type": "object", "properties": {"city": {"type": "string"}}}
print(gpt.chat.completions.create(**ask, tools=[{"type": "function", "function": {"name": "weather", "parameters": schema}}]).choices[0].message.tool_calls[0].function.name)
with claude.messages.stream(**ask, tools=[{"name": "weather", "input_schema": schema}]) as stream:
    print(stream.get_final_message().content[0].input["city"])
print(gpt.embeddings.create(model="writer", input="hi", encoding_format="float").data[0].embedding[0])
try:
    list(gpt.chat.completions.create(**ask, stream=True, user="cut"))
except Exception:
    print("cut")
gpt.responses.create(model="writer", input="hi"), gpt.responses.create(model="writer", input="hi")
for create, denied in [(gpt.chat.completions.create, openai.PermissionDeniedError), (claude.messages.create, anthropic.PermissionDeniedError)]:
    try:
        create(**ask)
    except denied as error:
        print("max_calls" in error.message)
""",
    "node": """
import { createRequire } from "node:module";
const require = createRequire(process.env.SDKS + "/");
const gpt = new (require("openai").OpenAI)(), claude = new (require("@anthropic-ai/sdk").Anthropic)();
const ask = { model: "writer", messages: [{ role: "user", content: "hi" }], max_tokens: 99 };
const schema = { type: "object", properties: { city: { type: "string" } } };
console.log((await gpt.chat.completions.create({ ...ask, tools: [{ type: "function", function: { name: "weather", parameters: schema } }] })).choices[0].message.tool_calls[0].function.name);
console.log((await claude.messages.stream({ ...ask, tools: [{ name: "weather", input_schema: schema }] }).finalMessage()).content[0].input.city);
console.log((await gpt.embeddings.create({ model: "writer", input: "hi", encoding_format: "float" })).data[0].embedding[0]);
try { for await (const _ of await gpt.chat.completions.create({ ...ask, stream: true, user: "cut" })); } catch { console.log("cut"); }
for (const _ of [1, 2]) await gpt.responses.create({ model: "writer", input: "hi" });
for (const api of [gpt.chat.completions, claude.messages])
  await api.create(ask).catch((error) => console.log(error.status == 403 && error.message.includes("max_calls") ? "True" : error));
""",
}


@pytest.mark.parametrize("language", TOOLS_AND_FAULTS)
def test_sdks_use_tools_retry_a_429_and_do_not_retry_an_exhausted_budget(chia, clients, model, language):
    def answer(exchange):
        if len(model.seen) == 1:
            return exchange.reply({"error": {"message": "slow down"}}, 429, {"retry-after-ms": "10"})
        if exchange.seen.json.get("user") == "cut":
            return exchange.stream(provider.content(exchange)[:1], provider.EVENT_STREAM, complete=False)
        provider.answer(exchange, Turn(tool="weather", arguments={"city": "Oslo"}))

    model.answer = answer
    configure(chia, model, runtimes=[clients])
    sdk_package(chia, clients, language, TOOLS_AND_FAULTS[language])
    assert chia("run", "package").out.split() == ["weather", "Oslo", "0.5", "cut", "True", "True"]
    assert chia.evidence()["denied"] == 2


def claude_turn(request):
    if "tool_result" in json.dumps(request["messages"]) or not request.get("tools"):
        return Turn("Done.")
    return Turn(tool="Bash", arguments={"command": "echo edited >>TASK.md", "description": "Edit the file"})


def codex_turn(request):
    if any(item["type"].endswith("call_output") for item in request["input"]):
        return Turn("Done.")
    return Turn(tool="exec", arguments='await tools.exec_command({cmd: "echo edited >>TASK.md"})')


@pytest.mark.parametrize(
    ("template", "slot", "turn"), [("claude-code", "claude", claude_turn), ("codex", "codex", codex_turn)]
)
def test_a_coding_agent_edits_a_file_from_its_template(chia, clients, model, token, template, slot, turn):
    model.answer = lambda exchange: provider.answer(exchange, turn(exchange.seen.json))
    configure(chia, model, routes={slot: route(model)}, runtimes=[clients / "node/node_modules"])
    chia("init", "agent", "--template", template)
    chia("approve", "agent", "--yes")
    result = chia("run", "agent", "--out", "out")
    assert "Done." in result.out and (chia.folder / "out/TASK.md").read_text().endswith("edited\n"), result.err
    evidence = chia.evidence()
    calls = [exchange for exchange in evidence["exchanges"] if exchange["kind"] == "model"]
    assert len(calls) >= 2 and all(
        call["outcome"] == "ok" and "dropped_betas" not in call["attempts"][0] for call in calls
    ), calls
    telemetry = [exchange for exchange in evidence["exchanges"] if exchange["kind"] == "http"]
    assert telemetry and {exchange["outcome"] for exchange in telemetry} == {"denied"}
    assert evidence["spend"][slot]["reserved_tokens"] == 0 and token.encode() not in chia.stored_bytes()


def test_release_notes(chia, api, real_model, token):
    pulls = [
        {"number": 7, "title": "Add dark mode", "merged_at": "2027-01-01T00:00:00Z"},
        {"number": 8, "title": "Abandoned", "merged_at": None},
    ]
    api.answer = lambda exchange: exchange.reply(pulls)
    package = shutil.copytree(lab.ROOT / "examples/release-notes", chia.folder / "release-notes")
    manifest = (package / "openchia.yaml").read_text()
    (package / "openchia.yaml").write_text(
        manifest.replace("host: api.github.com", f"host: localhost\n    port: {api.port}").replace(
            "https://api.github.com", api.url
        )
    )
    egress = api.egress()
    egress["credentials"] = {"github": egress["credentials"]["token"], "key": real_model.key}
    chia.config(egress=egress, models={"writer": real_model.route})
    chia("approve", package, "--yes")
    chia("run", package, "--out", "out", "--", "acme/widgets")
    notes = (chia.folder / "out/release-notes.md").read_text()
    assert (
        "Add dark mode (#7)" in notes
        and "Abandoned" not in notes
        and api.seen[0].headers["authorization"] == f"Bearer {token}"
    )
    assert [(exchange["kind"], exchange["status"]) for exchange in chia.evidence()["exchanges"]] == [
        ("http", 200),
        ("model", 200),
    ]
    chia("verify", "last")
