"""Model calls: the gate, the routes and the meter."""

import json
import time

import pytest
from support import provider
from support.provider import configure, route
from support.server import Server

APIS = ["chat/completions", "responses", "messages"]


def run(chia, source, *flags, code=0, **slot):
    chia.package(f"from http_client import *\n{source}", models={"writer": slot})
    return chia("run", "package", *flags, code=code)


def calls(chia, *requests, **slot):
    """Makes each call, given as `call`'s arguments, and gives the statuses and the bodies."""
    return json.loads(run(chia, f"print(json.dumps([call(**request) for request in {list(requests)!r}]))", **slot).out)


def test_a_call_is_served_metered_and_recorded(each, model, token):
    configure(each, model)
    requests = [
        {"path": path, "stream": stream, "headers": {"x-api-key": "mine", "OpenAI-Organization": "mine"}}
        for path in APIS
        for stream in [False, True]
    ]
    answers = calls(each, *requests)
    assert all(status == 200 and "hello" in body for status, body in answers)
    assert {
        (seen.json["model"], seen.headers["authorization"], "mine" in str(seen.headers)) for seen in model.seen
    } == {("real-model", f"Bearer {token}", False)}
    evidence = each.evidence()
    assert evidence["spend"] == {"writer": {"calls": 6, "tokens": 720, "usd": "0.00234", "reserved_tokens": 0}}
    for exchange in evidence["exchanges"]:
        (attempt,), (settled,) = exchange["attempts"], exchange["settlements"]
        assert (exchange["kind"], exchange["rule"], attempt["model_asked"], settled["model_served"]) == (
            "model",
            "writer",
            "writer",
            "served-model",
        )
        assert (settled["basis"], settled["charged"]["usd"]) == ("reported", provider.TURN_USD)
    assert token.encode() not in each.stored_bytes()


def test_the_usage_chunk_reaches_only_a_client_that_asked_for_it(chia, model):
    configure(chia, model)
    (_, plain), (_, asked) = calls(chia, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}})
    assert '"choices": []' not in plain and plain.endswith("[DONE]\n\n") and '"choices": []' in asked
    assert chia.evidence()["spend"]["writer"]["tokens"] == 240


def test_cache_writes_have_their_own_prices(chia, model):
    usage = {
        "input_tokens": 0,
        "output_tokens": 0,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_1h_input_tokens": 100},
    }
    model.answer = lambda exchange: exchange.reply({"usage": usage})
    configure(chia, model)
    calls(chia, {"path": "messages"})
    # 200 at 1.25 times $2, and 100 at twice that.
    assert chia.evidence()["spend"]["writer"]["usd"] == "0.0009"


def test_embeddings_are_metered_and_counting_tokens_is_free(chia, model):
    configure(chia, model)
    answers = calls(
        chia, {"path": "messages/count_tokens"}, {"path": "embeddings"}, {"path": "embeddings"}, max_calls=1
    )
    assert [status for status, _ in answers] == [200, 200, 403] and "max_tokens" not in model.seen[0].json
    assert chia.evidence()["spend"]["writer"] == {"calls": 1, "tokens": 7, "usd": "0.000014", "reserved_tokens": 0}


def test_counting_tokens_has_a_ceiling_too(chia, model):
    configure(chia, model)
    answers = calls(chia, *[{"path": "messages/count_tokens"}] * 11, max_calls=1)
    assert [status for status, _ in answers] == [200] * 10 + [403]


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


REMOTE = "https://blocked.example/a"
REFUSED = [
    ("web_search_options", {"web_search_options": {}}),
    ("plugins", {"plugins": [{"id": "web"}]}),
    ("models", {"models": ["other"]}),
    ("priority", {"service_tier": "priority"}),
    ("remote_urls", {"messages": user({"type": "image_url", "image_url": {"url": REMOTE}})}),
    ("remote_urls", {"messages": user({"type": "image_url", "image_url": REMOTE})}),
    ("remote_urls", {"messages": user({"type": "file", "file": {"file_data": REMOTE}})}),
    ("file_id", {"messages": user({"type": "file", "file": {"file_id": "file-1"}})}),
    ("Type", {"tools": [{"type": "function", "Type": "web_search"}]}),
    ("web_search", {"path": "responses", "tools": [{"type": "web_search"}]}),
    (
        "mcp",
        {
            "path": "responses",
            "input": [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}],
        },
    ),
    ("code_interpreter", {"path": "responses", "tools": [{"type": "code_interpreter"}]}),
    ("hosted_shell", {"path": "responses", "tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
    ("Type", {"path": "responses", "tools": [{"Type": "shell"}]}),
    ("previous_response_id", {"path": "responses", "previous_response_id": "resp_1"}),
    ("conversation", {"path": "responses", "conversation": "conv_1"}),
    ("item_reference", {"path": "responses", "input": [{"id": "msg_1"}]}),
    (
        "remote_urls",
        {
            "path": "responses",
            "input": [{"type": "function_call_output", "output": [{"type": "input_file", "file_url": REMOTE}]}],
        },
    ),
    ("mcp_servers", {"path": "messages", "mcp_servers": [{"url": REMOTE}]}),
    ("fallbacks", {"path": "messages", "fallbacks": [{"model": "other"}]}),
    ("web_fetch_20250910", {"path": "messages", "tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}),
    (
        "code_execution_20250825",
        {
            "path": "messages",
            "messages": user(
                {
                    "type": "tool_addition",
                    "tool": {"type": "tool_definition", "definition": {"type": "code_execution_20250825"}},
                }
            ),
        },
    ),
    (
        "remote_urls",
        {
            "path": "messages",
            "messages": user(
                {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": REMOTE}}]}
            ),
        },
    ),
]


def test_the_gate_refuses_by_name_unless_the_route_admits(chia, model):
    configure(chia, model)
    requests = [request for _, request in REFUSED]
    for (name, request), (status, body) in zip(REFUSED, calls(chia, *requests)):
        error = json.loads(body)
        assert status == 403 and f"`{name}`" in error["error"]["message"], request
        assert (error.get("type") == "error") == (request.get("path") == "messages")
    assert not model.seen
    configure(chia, model, routes={"writer": route(model, admit=[name for name, _ in REFUSED])})
    assert {status for status, _ in calls(chia, *requests)} == {200}


def test_the_gate_passes_what_stays_inline_unchanged(chia, model):
    schema = {
        "type": "object",
        "properties": {"url": {"type": "string"}, "b": {"type": "array"}, "a": {"enum": [0.1, 2**63]}},
    }
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        "cache_control": {"type": "ephemeral"},
    }
    used = {"type": "tool_use", "id": "1", "name": "get", "input": {"url": REMOTE, "type": "anything"}}
    requests = [
        {
            "tools": [{"type": "function", "function": {"name": "get", "parameters": schema}}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        },
        {
            "messages": user(
                {"type": "text", "text": REMOTE},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            )
        },
        {
            "path": "responses",
            "text": {"format": {"type": "json_schema", "schema": schema}},
            "input": [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"}],
        },
        {
            "path": "messages",
            "tools": [{"name": "get", "input_schema": schema}, {"type": "bash_20250124", "name": "bash"}],
            "thinking": {"type": "adaptive"},
        },
        {"path": "messages", "messages": user(picture, used, {"type": "thinking", "thinking": "x", "signature": "y"})},
    ]
    configure(chia, model)
    assert {status for status, _ in calls(chia, *requests)} == {200}
    for request, seen in zip(requests, model.seen):
        assert all(json.dumps(seen.json[key]) == json.dumps(value) for key, value in request.items() if key != "path")


def test_duplicate_keys_mean_one_thing_and_unknown_betas_are_dropped(chia, model):
    configure(chia, model)
    body = '{"model":"writer","messages":[],"tools":[{"type":"web_search_20250305"}],"tools":[]}'
    betas = {"anthropic-beta": "interleaved-thinking-2025-05-14, mcp-client-2025-11-20"}
    run(chia, f"fetch('http://127.0.0.1/v1/messages?beta=true', 'POST', {body!r}, {betas!r})")
    (seen,) = model.seen
    assert b"web_search" not in seen.body and (seen.path, seen.headers["anthropic-beta"]) == (
        "/v1/messages?beta=true",
        "interleaved-thinking-2025-05-14",
    )
    assert chia.evidence()["exchanges"][0]["attempts"][0]["dropped_betas"] == ["mcp-client-2025-11-20"]


def test_a_bad_request_is_refused_by_field_and_costs_nothing(chia, model):
    configure(chia, model)
    bad = {
        "model": {"model": 5},
        "messages": {"messages": "hi"},
        "max_tokens": {"max_tokens": -1},
        "stream": {"stream": "yes"},
        "n": {"n": 10**9},
    }
    for field, (status, body) in zip(bad, calls(chia, *bad.values())):
        assert status == 400 and f"`{field}`" in body
    source = "url = 'http://127.0.0.1/v1/responses'\nprint([fetch(url, 'POST', body)[0] for body in ['{', '[]', '{\"a\":' + '[' * 9999, ' ' * (33 << 20)]], call()[0])"
    assert run(chia, source, max_calls=1).out == "[400, 400, 400, 413] 200\n" and len(model.seen) == 1


def test_aliases_usual_hosts_and_the_list_of_models(chia, model):
    configure(chia, model)
    requests = [
        {"model": "gpt-5", "origin": "https://api.openai.com"},
        {"path": "messages", "origin": "https://api.anthropic.com"},
        {"model": "o3"},
    ]
    requests.append({"origin": "https://api.openai.com", "web_search_options": {}})
    assert [status for status, _ in calls(chia, *requests, aliases=["gpt-*"])] == [200, 200, 403, 403]
    assert [exchange["attempts"][0]["model_asked"] for exchange in chia.evidence()["exchanges"][:2]] == [
        "gpt-5",
        "writer",
    ]
    listed = run(
        chia,
        "print(*[[model['id'] for model in json.loads(fetch(origin + '/v1/models')[1])['data']] for origin in ['http://127.0.0.1', 'https://api.openai.com']])",
    )
    assert listed.out == "['writer'] ['writer']\n" and len(model.seen) == 2


def test_there_is_no_translation_between_apis(chia, model):
    configure(chia, model, routes={"writer": route(model, api_mode="chat_completions")})
    ((status, body),) = calls(chia, {"path": "messages"})
    assert (
        status == 403
        and "called through anthropic_messages, but its route speaks chat_completions" in body
        and not model.seen
    )


def test_a_missing_route_is_found_before_launch(chia):
    assert "has no route" in run(chia, "print('ran')", code=125).err and chia.json("runs") == []


def test_a_routes_credential_is_never_injected_for_a_rule(chia, model):
    configure(chia, model, egress={"allowed_hosts": [model.host], "private_hosts": ["localhost"]})
    chia.package("", egress_allowlist=[model.rule(credential="key")])
    assert "pays for model calls" in chia("run", "package", code=125).err


def test_azures_header_and_query(chia, model, token):
    azure = route(model, base_url=f"{model.url}/openai/deployments/mine?api-version=2024-10-21")
    configure(chia, model, routes={"writer": azure}, credential={"header": "api-key", "scheme": ""})
    calls(chia, {})
    (seen,) = model.seen
    assert (seen.path, seen.headers["api-key"], seen.headers["authorization"]) == (
        "/openai/deployments/mine/chat/completions?api-version=2024-10-21",
        token,
        None,
    )


def test_plain_http_goes_only_to_private_hosts(chia, model):
    configure(chia, model, routes={"writer": route(model, base_url="http://models.example/v1", credential=None)})
    assert "uses plain http to models.example" in chia("models", code=1).err


def test_a_providers_error_passes_in_its_own_shape_and_costs_nothing(chia, model, token):
    model.answer = lambda exchange: exchange.reply(
        {"error": {"message": f"bad key {token}"}}, 429, {"retry-after": "7"}
    )
    configure(chia, model)
    result = run(
        chia,
        "r = send('http://127.0.0.1/v1/responses', 'POST', '{\"model\": \"writer\"}'); print(r.status, r.headers['retry-after'], json.load(r)['error']['message'])",
    )
    assert result.out == f"429 7 bad key {'*' * len(token)}\n" and chia.evidence()["spend"]["writer"]["tokens"] == 0


@pytest.mark.parametrize("fault", ["down", 429, 500])
def test_fallbacks_are_tried_in_order_and_recorded(chia, model, fault):
    with Server(
        answer=lambda exchange: exchange.reply({}, fault, {"retry-after": "60"} if fault == 429 else {})
    ) as first:
        routes = {
            "writer": route(first, fallbacks=["other_api", "spare"]),
            "other_api": route(first, api_mode="responses"),
            "spare": route(model, model="spare-model"),
        }
        configure(chia, first, model, routes=routes)
        if fault == "down":
            first.__exit__()
        assert [status for status, _ in calls(chia, {}, {}, max_calls=2)] == [200, 200]
    tried = [[attempt["route"] for attempt in exchange["attempts"]] for exchange in chia.evidence()["exchanges"]]
    assert tried == [["writer", "spare"], ["spare"] if fault == 429 else ["writer", "spare"]]
    assert chia.evidence()["spend"]["writer"]["tokens"] == 240 and model.seen[0].json["model"] == "spare-model"


def test_an_unusable_fallback_is_passed_over_and_leaves_the_failure_worth_retrying(chia, model):
    with Server(answer=lambda exchange: exchange.reply({}, 503)) as first:
        for fallbacks, status in [(["strict"], 502), (["strict", "spare"], 200)]:
            routes = {
                "writer": route(first, fallbacks=fallbacks, admit=["store_it"]),
                "spare": route(model, admit=["store_it"]),
            }
            configure(chia, first, model, routes=routes | {"strict": route(model)})
            assert calls(chia, {"store_it": True})[0][0] == status
    assert chia.evidence()["hosts"][first.host]["failed"] == 1


def test_a_request_of_countless_objects_is_refused(chia, model):
    configure(chia, model)
    source = "body = '{\"model\": \"writer\", \"x\": [' + ','.join(['{\"\":' * 100 + '1' + '}' * 100] * 11_000) + ']}'"
    out = run(chia, f"{source}\nprint(fetch('http://127.0.0.1/v1/responses', 'POST', body), call()[0])").out
    assert "more than 1000000 values" in out and out.endswith(" 200\n")


FAULTS = {
    "stalls": lambda exchange: time.sleep(3),
    "stalls midway": lambda exchange: exchange.stream(
        (time.sleep(3 * index) or piece for index, piece in enumerate(provider.content(exchange))),
        provider.EVENT_STREAM,
    ),
    "disconnects": lambda exchange: exchange.stream(
        provider.content(exchange)[:1], provider.EVENT_STREAM, complete=False
    ),
    "ends early": lambda exchange: exchange.stream(provider.content(exchange)[:1], provider.EVENT_STREAM),
    "sends a broken event": lambda exchange: exchange.stream(
        [provider.content(exchange)[0], b"data: {broken\n\n"], provider.EVENT_STREAM
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_provider_gives_a_visible_error_and_keeps_the_reservation(chia, model, fault):
    model.answer = lambda exchange: (
        FAULTS[fault](exchange) if exchange.seen.json.get("stream") else provider.answer(exchange)
    )
    # A fallback is tried only before the first byte.
    fallbacks = [] if fault == "stalls" else ["spare"]
    configure(chia, model, routes={"writer": route(model, timeout="1s", fallbacks=fallbacks), "spare": route(model)})
    source = "try:\n    print(call('messages', stream=True, max_tokens=500)[0])\nexcept Exception as error:\n    print(type(error).__name__)\nprint(call()[0])"
    result = run(chia, source)
    assert (
        result.out == ("504" if fault == "stalls" else "IncompleteRead") + "\n200\n"
        and "a reservation, not reported usage" in result.err
    )
    broken = chia.evidence()["exchanges"][0]
    (attempt,), (settled,) = broken["attempts"], broken["settlements"]
    assert (broken["outcome"], settled["basis"], settled["charged"]) == (
        "transport_error",
        "reservation",
        attempt["reserved"],
    )


def test_events_may_be_split_anywhere_and_end_in_crlf(chia, model):
    def answer(exchange):
        stream = b"".join([b": comment\n\n", *provider.content(exchange)]).replace(b"\n", b"\r\n")
        exchange.stream((stream[at : at + 7] for at in range(0, len(stream), 7)), provider.EVENT_STREAM)

    model.answer = answer
    configure(chia, model)
    calls(chia, *({"path": path, "stream": True} for path in APIS))
    assert chia.evidence()["spend"]["writer"]["tokens"] == 360


def test_models_lists_and_tests_the_routes(chia, model):
    with Server(answer=lambda exchange: exchange.reply({"error": "no such model"}, 404)) as wrong:
        configure(chia, model, wrong, routes={"good": route(model), "bad": route(wrong, api_mode="responses")})
        assert "real-model" in chia("models").out and not model.seen
        assert chia("models", "good", "--test").out.count("ok in") == 4
        assert "no such model" in chia.json("models", "--test", code=1)[0]["tests"][0]["error"]


@pytest.mark.parametrize("api_mode", ["chat_completions", "responses", "anthropic_messages"])
def test_ask_speaks_the_routes_api(chia, model, api_mode):
    configure(chia, model, routes={"writer": route(model, api_mode=api_mode)})
    source = "import openchia\nprint(openchia.ask('hi', system='be brief'))\ntry: openchia.ask('again')\nexcept openchia.Error as error: print(error.status, error)"
    out = run(chia, source, max_calls=1).out
    assert out.startswith("hello\n403 openchia: the slot `writer` has no room") and b"be brief" in model.seen[0].body


def test_the_python_module(each, model):
    configure(each, model)
    each.write("notes.txt", "an input")
    source = """
import openchia
openchia.progress("working", 1, 2)
openchia.ask("hi")
openchia.result({"read": openchia.inputs()["notes"].read_text(), "left": openchia.budget()})
"""
    run(each, source, "--input", "notes=notes.txt", "--budget", "1", max_calls=3, max_tokens=10_000, max_usd=0.5)
    left = {"usd": "0.99961", "models": {"writer": {"calls": 2, "tokens": 9880, "usd": "0.49961"}}, "requests": {}}
    assert each.evidence()["result"] == {"read": "an input", "left": left}
