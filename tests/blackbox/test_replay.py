"""Replay and resume."""

import base64
import json
import os
import socket
import threading
import time

import pytest
from support import lab, provider
from support.runs import prepare, rich_run

SAME = "every request matched; the outputs are the same"


def test_a_replay_needs_no_network_credential_or_approval_and_says_what_it_is(each, api, model):
    live = rich_run(each, api, model)
    recorded, seen = each.evidence(), (len(api.seen), len(model.seen))
    each("revoke", "package"), each.config()
    replay = each("replay", "last", "--out", "again", env={"TEST_TOKEN": ""})
    assert replay.raw == live.raw and SAME in replay.err and (len(api.seen), len(model.seen)) == seen
    assert (each.folder / "again/answer.txt").read_text() == "hello"

    evidence = each.evidence()
    assert (evidence["replay_of"], evidence["hosts"], evidence["spend"]) == (recorded["run"], {}, {})
    assert [exchange["response_hash"] for exchange in evidence["exchanges"]] == [
        exchange["response_hash"] for exchange in recorded["exchanges"]
    ]
    assert "REPLAY" in each("verify", "last").out and "(replay)" in each("runs").out
    each("verify", "last", "--output", "again/answer.txt", code=1)
    assert b"urn:openchia:replay:v1" in base64.b64decode(
        json.loads((each.run_folder() / "seal.json").read_text())["payload"]
    )


def test_a_bundle_replays_on_another_machine(chia, api, model, make_chia):
    live, other = rich_run(chia, api, model), make_chia()
    chia("export", "last", "-o", "full.tar", "--with-content"), chia("export", "last", "-o", "bare.tar")
    key = ["--key", other.write("key.pem", chia("key").raw)]
    assert "--with-content" in other("replay", chia.folder / "bare.tar", *key, code=125).err
    assert "not trusted" in other("replay", chia.folder / "full.tar", code=125).err
    assert other("replay", chia.folder / "full.tar", *key).raw == live.raw


def test_a_real_models_run_replays_byte_for_byte_with_its_server_gone(chia):
    lab.need(os.environ.get("LAB_MODEL"), "the model server")
    # Other tests share the server, so this run reaches it through a door that can be shut.
    door = socket.create_server(("127.0.0.1", 0))
    host = f"127.0.0.1:{door.getsockname()[1]}"

    def forward():
        client, server = (
            door.accept()[0],
            socket.create_connection(("127.0.0.1", int(os.environ["LAB_MODEL"].rsplit(":", 1)[1]))),
        )
        for source, sink in [(client, server), (server, client)]:
            threading.Thread(
                target=lambda source=source, sink=sink: [
                    sink.sendall(piece) for piece in iter(lambda: source.recv(65536), b"")
                ],
                daemon=True,
            ).start()

    threading.Thread(target=forward, daemon=True).start()
    route = {"api_mode": "chat_completions", "base_url": f"http://{host}/v1", "model": "smollm2", "credential": "key"}
    chia.config(
        egress={"credentials": {"key": {"kind": "env", "variable": "KEY", "hosts": [host]}}}, models={"writer": route}
    )
    chia.package(
        "from http_client import *\nprint(call(stream=True, temperature=1.5, max_tokens=30))", models={"writer": {}}
    )
    live = chia("run", "package", env={"KEY": "lab-key"})
    door.close()
    assert chia("run", "package", env={"KEY": "lab-key"}).out.startswith("(502")
    assert "[DONE]" in live.out and chia("replay", chia.json("runs")[1]["run"]).raw == live.raw


def test_equal_requests_match_in_order_and_concurrent_ones_finish_as_they_did(chia, api, model):
    def answer(exchange):
        time.sleep(float(exchange.path[4:]))
        exchange.reply(str(len(api.seen)).encode())

    api.answer = answer
    source = """
from concurrent.futures import *
from http_client import *
print([fetch(API + "/v1/0")[1] for _ in range(3)])
pool = ThreadPoolExecutor()
print([done.result() for done in as_completed(pool.submit(lambda pause=pause: fetch(f"{API}/v1/{pause}") and pause) for pause in [0.6, 0.2, 0.4])])
"""
    prepare(chia, api, model, source)
    assert chia("run", "package").out == chia("replay", "last").out == "['1', '2', '3']\n[0.2, 0.4, 0.6]\n"


def test_failures_replay_as_failures(chia, api, model):
    api.answer = lambda exchange: exchange.stream([b"part"], complete=False)
    prepare(
        chia,
        api,
        model,
        "from http_client import *\ntry: fetch(API + '/v1/a')\nexcept Exception as error: print(repr(error))",
    )
    assert "IncompleteRead" in chia("run", "package").out and SAME in chia("replay", "last").err


def test_changed_code_against_an_old_record_is_a_regression_test(chia, api, model):
    rich_run(chia, api, model)
    run, main = chia.evidence()["run"], chia.folder / "package/main.py"
    original = main.read_text()
    main.write_text("# Tidied.\n" + original)
    assert SAME in chia("replay", run, "--package", "package").err
    main.write_text(original.replace("write(first)", "write(first.upper())"))
    assert (
        "every request matched; the output answer.txt differs"
        in chia("replay", run, "--package", "package", code=1).err
    )
    main.write_text(original.replace("Go on.", "Stop now."))
    changed = chia("replay", run, "--package", "package", code=1).err
    assert (
        "POST 127.0.0.1/v1/messages differs from exchange" in changed
        and '-      "content": "Go on."' in changed
        and '+      "content": "Stop now."' in changed
    )
    main.write_text(original.replace('fetch(API + "/v1/search", "POST", "needle")[0]', "200"))
    assert "/v1/search) was never asked for" in chia("replay", run, "--package", "package", code=1).err


def interrupted_run(chia, server, at, answer):
    """Kills the host when the server has received its request number `at`."""
    server.answer = lambda exchange: process.kill() if len(server.seen) == at else answer(exchange)
    process = chia.start("run", "package")
    chia.finish(process, -9)


def test_resume_replays_and_then_goes_live_with_the_budget_that_was_left(chia, api, model):
    source = "import openchia\nfrom http_client import *\nprint([call(user=str(n), max_tokens=500)[0] for n in range(5)], openchia.budget()['models']['writer']['tokens'])"
    prepare(chia, api, model, source, max_calls=5, max_tokens=10_000)
    interrupted_run(chia, model, 3, provider.answer)
    first = chia.evidence()
    kept = first["spend"]["writer"]["reserved_tokens"]

    chia("revoke", "package")
    assert "needs approval" in chia("resume", "last", code=125).err
    chia("approve", "package", "--yes")
    assert chia("resume", "last").out == f"[200, 200, 200, 200, 403] {10_000 - 4 * 120 - kept}\n" and kept > 500
    assert [seen.json["user"] for seen in model.seen] == ["0", "1", "2", "2", "3"]
    assert chia.evidence()["predecessor"]["resumed"]["run"] == first["run"]
    assert (
        "already resumed" in chia("resume", first["run"], code=125).err
        and "nothing to resume" in chia("resume", "last", code=125).err
    )


@pytest.mark.parametrize("body", ["'x'", "iter([b'x'] * 3)"])
def test_an_unanswered_post_is_sent_again_only_when_asked(chia, api, model, body):
    prepare(
        chia,
        api,
        model,
        f"from http_client import *\nfor path in 'abc': assert fetch(API + '/v1/' + path, 'POST', {body})[0] == 200",
    )
    interrupted_run(chia, api, 2, lambda exchange: exchange.reply())
    assert "--resend" in chia("resume", "last", code=1).err and len(api.seen) == 2
    chia("resume", "last", "--resend")
    assert [seen.path[-1] for seen in api.seen] == ["a", "b", "b", "c"] and len({seen.body for seen in api.seen}) == 1


def test_a_replay_holds_only_so_much_of_the_bodies_that_it_compares(chia, api, model):
    prepare(chia, api, model, "from http_client import *\nfetch(API + '/v1/a', 'POST', 'x')")
    chia("run", "package")
    # Each body lacks its last byte, so none can be let go of.
    hoarder = """
        import time
        from http.client import *
        held = []
        for _ in range(60):
            held.append(connection := HTTPConnection("a.example", timeout=1))
            try:
                connection.request("POST", "/", bytes((4 << 20) - 1), {"content-length": str(4 << 20)})
            except TimeoutError:
                break
        print("sent", flush=True)
        time.sleep(60)
    """
    chia.package(hoarder, folder="hoarder", approve=False)
    process = chia.start("replay", "last", "--package", "hoarder")
    assert process.stdout.readline() == b"sent\n"
    time.sleep(1)
    with open(f"/proc/{process.pid}/status") as status:
        (held,) = (int(line.split()[1]) >> 10 for line in status if line.startswith("RssAnon"))
    assert 120 < held < 180
