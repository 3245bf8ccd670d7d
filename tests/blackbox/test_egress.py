"""Promises 3 and 4: which requests leave, and that no credential comes back."""

import base64
import gzip
import hashlib
import json
import selectors
import socket
import subprocess
import threading
import time

import pytest
from support.chia import wait_for
from support.server import Server

PRELUDE = "from http_client import *\n"


def program(chia, api, source, rules=None, egress=None, **section):
    chia.config(egress=egress or api.egress(), **section)
    chia.package(f"{PRELUDE}API = {api.url!r}\n{source}", egress_allowlist=rules or [api.rule(credential="token")])


def run(chia, api, source, **options):
    program(chia, api, source, **options)
    return chia("run", "package")


def outcomes(chia):
    return [exchange["outcome"] for exchange in chia.evidence()["exchanges"]]


def test_an_allowed_request_carries_a_credential_that_the_program_never_sees(each, api, token):
    api.answer = lambda exchange: exchange.reply(
        f"you sent {exchange.headers['authorization']}".encode(), headers={"x-echo": token}
    )
    source = """
import os
response = send(API + "/v1/things?page=2")
print(response.read().decode(), response.headers["x-echo"], os.environ["API_TOKEN"], fetch("https://blocked.example/")[0])
"""
    result = run(each, api, source, rules=[api.rule(credential="token", placeholder_env="API_TOKEN")])
    stars = "*" * len(token)
    assert result.out == f"you sent Bearer {stars} {stars} openchia-placeholder 403\n"
    assert [(seen.path, seen.headers["authorization"], seen.headers["host"]) for seen in api.seen] == [
        ("/v1/things?page=2", f"Bearer {token}", api.host)
    ]
    allowed, denied = each.evidence()["exchanges"]
    assert (allowed["kind"], allowed["outcome"], allowed["rule"], allowed["status"]) == ("http", "ok", "api", 200)
    assert allowed["response_body_sha256"] == hashlib.sha256(f"you sent Bearer {stars}".encode()).hexdigest()
    assert (
        (denied["outcome"], denied["status"]) == ("denied", 403)
        and "egress_allowlist" in result.err
        and "blocked.example" in result.err
    )
    assert (
        token.encode() not in each.stored_bytes()
        and b"page=2" not in (each.run_folder() / "journal.jsonl").read_bytes()
    )


def test_the_request_hash_does_not_cover_the_credential(chia, api):
    run(chia, api, "fetch(API + '/v1/a'), fetch(API + '/v1/b')")
    first = [exchange["request_hash"] for exchange in chia.evidence()["exchanges"]]
    chia("run", "package", env={"TEST_TOKEN": "another-token"})
    assert first == [exchange["request_hash"] for exchange in chia.evidence()["exchanges"]] and first[0] != first[1]


@pytest.mark.parametrize("allowed", [[], None, ["localhost"], ["other.example"]])
def test_the_operators_ceiling_holds_and_a_credential_does_not_widen_it(chia, api, allowed):
    result = run(chia, api, "print(fetch(API + '/v1/a')[0])", egress=api.egress(allowed_hosts=allowed))
    assert result.out == "403\n" and "allowed_hosts" in result.err and not api.seen


def test_a_config_error_stops_the_command(chia, api):
    program(chia, api, "print('ran')")
    chia.write("home/config.yaml", "openchia:\n  egress:\n    alowed_hosts: [a.example]\n")
    result = chia("run", "package", code=125)
    assert result.out == "" and "config.yaml:3" in result.err and "alowed_hosts" in result.err


def test_look_alike_hosts_are_denied(chia, api):
    port = api.port
    hosts = [
        f"localhost.:{port}",
        f"xlocalhost:{port}",
        f"localhost.blocked.example:{port}",
        "localhost",
        f"localhost:{port + 1}",
    ]
    hosts += [
        f"127.0.0.1:{port}",
        f"[::1]:{port}",
        f"a@localhost:{port}",
        f"localhost:{port}@blocked.example",
        f"%6cocalhost:{port}",
    ]
    result = run(
        chia,
        api,
        f"print([fetch(API + '/v1/a', headers={{'Host': host}})[0] for host in {[*hosts, f'LocalHost:{port}']}])",
    )
    assert json.loads(result.out) == [403] * len(hosts) + [200]
    assert [seen.headers["host"] for seen in api.seen] == [api.host]


def test_paths_match_by_whole_segments_and_leave_as_checked(chia, api):
    denied = [
        "/v10",
        "/v1x/a",
        "/",
        "/V1/a",
        "/v1/../admin",
        "/v1/%2e%2e/admin",
        "/v1/.%2E/a",
        "/v1/..;/a",
        "/v1/./a",
        "/v1//a",
    ]
    denied += [
        "/v1/a%2Fb",
        "/v1%2Fa",
        "/v1/a%5cb",
        "/v1/a\\b",
        "/v1/%252e%252e/a",
        "/v1/a%00",
        "/v1/%zz",
        "/v1/%c0%ae",
        "/v1/a?_method=DELETE",
    ]
    allowed = ["/v1", "/v1/", "/v1/a.b/c", "/v1/a%20b?q=../%2F&r", "/v1?x=1"]
    result = run(chia, api, f"print([fetch(API + path)[0] for path in {denied + allowed}])")
    assert json.loads(result.out) == [403] * len(denied) + [200] * len(allowed)
    assert [seen.path for seen in api.seen] == allowed


def test_a_rule_can_opt_in_to_encoded_slashes(chia, api):
    source = "print(fetch(API + '/v1/@scope%2Fname')[0], fetch(API + '/v1/..%2Fadmin')[0])"
    assert run(chia, api, source, rules=[api.rule(allow_encoded_slash=True)]).out == "200 403\n"
    assert [seen.path for seen in api.seen] == ["/v1/@scope%2Fname"]


def test_only_reads_leave(chia, api):
    source = """
print([fetch(API + "/v1/a", method)[0] for method in ["POST", "PUT", "PATCH", "DELETE", "TRACE", "get"]], fetch(API + "/v1/a", body="x")[0])
print(fetch(API.replace("https", "http").rsplit(":", 1)[0] + ".example/v1/a")[0], fetch(API + "/v1/a", headers={"Connection": "Upgrade", "Upgrade": "websocket"})[0])
print(fetch(API + "/search", "POST", "query")[0])
names = ["X-HTTP-Method-Override", "X_HTTP_Method", "X-Method-Override", "Authorization", "Cookie", "X-Api-Key", "X-Forwarded-Host", "X-Original-URL", "X-Hop"]
fetch(API + "/v1/a", headers={name: "DELETE" for name in names} | {"Connection": "X-Hop", "Accept": "text/plain"})
"""
    rules = [api.rule(), api.rule(name="search", path_prefix="/search", methods=["POST"], read_only=True)]
    assert run(chia, api, source, rules=rules).out == f"{[403] * 6} 403\n403 403\n200\n"
    assert [(seen.method, seen.body) for seen in api.seen] == [("POST", b"query"), ("GET", b"")]
    assert "DELETE" not in str(api.seen[1].headers) and api.seen[1].headers["accept"] == "text/plain"


def test_a_redirect_is_returned_and_the_next_request_is_judged_afresh(chia, api, commons):
    with Server(commons) as elsewhere:
        api.answer = lambda exchange: exchange.reply(status=302, headers={"location": f"{elsewhere.url}/v1/next"})
        egress = api.egress(allowed_hosts=[api.host, elsewhere.host])
        source = "import urllib.request\nprint(fetch(API + '/v1/a')[0], urllib.request.urlopen(API + '/v1/a').status)"
        assert (
            run(
                chia, api, source, rules=[api.rule(credential="token"), elsewhere.rule(name="other")], egress=egress
            ).out
            == "302 200\n"
        )
    assert [seen.headers["authorization"] for seen in elsewhere.seen] == [None]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_private_addresses_need_the_operators_word(chia, api, host):
    source, rules = f"print(fetch('https://{host}:{api.port}/v1/a')[0])", [api.rule(host=host)]
    egress = api.egress(allowed_hosts=[f"{host}:{api.port}"], private_hosts=[])
    denied = run(chia, api, source, rules=rules, egress=egress)
    assert denied.out == "403\n" and "private_hosts" in denied.err and not api.seen
    assert run(chia, api, source, rules=rules, egress=egress | {"private_hosts": [host]}).out == "200\n"


def test_a_name_that_resolves_to_a_private_address_is_denied(chia, api):
    name = "api.test.invalid"
    hosts = chia.write("hosts", f"127.0.0.1 localhost {name}\n")
    egress = api.egress(allowed_hosts=[f"{name}:{api.port}"])
    # A mount namespace of the test's own gives the name an address.
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount --bind {hosts} /etc/hosts; exec unshare --map-user=1000 --map-group=1000 "$@"',
        "sh",
    ]
    for private, expected in [([], "403\n"), ([name], "200\n")]:
        program(
            chia,
            api,
            f"print(fetch('https://{name}:{api.port}/v1/a')[0])",
            [api.rule(host=name)],
            egress | {"private_hosts": private},
        )
        assert (
            subprocess.run(
                [*command, chia.executable, "run", "package"],
                env=chia.env,
                cwd=chia.folder,
                capture_output=True,
                text=True,
            ).stdout
            == expected
        )
    assert len(api.seen) == 1


def test_an_untrusted_server_gets_nothing(chia, api):
    result = run(chia, api, "print(*fetch(API + '/v1/a'))", egress=api.egress(ca_files=[]))
    assert (
        result.out.startswith("502")
        and "ca_files" in result.out
        and not api.seen
        and outcomes(chia) == ["transport_error"]
    )


def test_an_echo_is_removed_across_chunks_and_inside_compression(chia, api, token):
    def answer(exchange):
        if exchange.path == "/v1/split":
            return exchange.stream(time.sleep(0.002) or bytes([byte]) for byte in f"<{token}>".encode())
        coding = "gzip" if exchange.path == "/v1/gzip" else "rot13"
        exchange.reply(gzip.compress(f"<{token}>".encode()), headers={"content-encoding": coding})

    api.answer = answer
    source = "print(*[fetch(API + path, headers={'Accept-Encoding': 'rot13'})[1][:40] for path in ['/v1/split', '/v1/gzip']], fetch(API + '/v1/odd')[0])"
    assert run(chia, api, source).out == f"<{'*' * len(token)}> " * 2 + "502\n"
    assert "rot13" not in api.seen[0].headers["accept-encoding"] and token.encode() not in chia.stored_bytes()


def test_a_placeholder_is_never_replaced(chia, api, token):
    rules = [api.rule(methods=["POST"], read_only=True, credential="token", placeholder_env="KEY")]
    run(
        chia,
        api,
        "import os; key = os.environ['KEY']; fetch(API + '/v1/a?k=' + key, 'POST', key, {'X-Other': key})",
        rules=rules,
    )
    (seen,) = api.seen
    assert seen.body == b"openchia-placeholder" and token not in seen.path and str(seen.headers).count(token) == 1


def test_useful_headers_pass_and_cookies_do_not(chia, api):
    useful = {
        "link": "<https://x.example/2>; rel=next",
        "etag": '"1"',
        "x-ratelimit-remaining": "9",
        "content-range": "bytes 0-1/9",
    }
    api.answer = lambda exchange: exchange.reply(
        status=206, headers={**useful, "set-cookie": "a=b", "keep-alive": "timeout=5"}
    )
    result = run(
        chia,
        api,
        "r = send(API + '/v1/a', headers={'Range': 'bytes=0-1', 'If-None-Match': 'x'}); print(json.dumps([r.status, dict(r.headers)]))",
    )
    assert json.loads(result.out) == [206, {**useful, "content-length": "2"}]
    assert [api.seen[0].headers[name] for name in ["range", "if-none-match", "accept-encoding"]] == [
        "bytes=0-1",
        "x",
        "identity",
    ]


def test_request_budgets_hold_under_concurrency(chia, api):
    source = "from concurrent.futures import *\nprint(sorted(ThreadPoolExecutor(40).map(lambda _: fetch(API + '/v1/a')[0], range(40))))"
    assert json.loads(run(chia, api, source, rules=[api.rule(max_requests=25)]).out) == [200] * 25 + [403] * 15
    assert len(api.seen) == 25 and outcomes(chia).count("ok") == 25


def test_requests_run_at_the_same_time(chia, api):
    barrier = threading.Barrier(50, timeout=30)
    api.answer = lambda exchange: (barrier.wait(), exchange.reply())
    assert (
        run(
            chia,
            api,
            "from concurrent.futures import *\nprint(set(ThreadPoolExecutor(50).map(lambda _: fetch(API + '/v1/a')[0], range(50))))",
        ).out
        == "{200}\n"
    )


def test_oversize_and_broken_bodies_are_visible_errors(chia, api):
    answers = {
        "exact": lambda exchange: exchange.reply(bytes(1000)),
        "stated": lambda exchange: exchange.reply(bytes(1001)),
        "streamed": lambda exchange: exchange.stream([bytes(600)] * 2),
        "bomb": lambda exchange: exchange.reply(gzip.compress(bytes(500_000)), headers={"content-encoding": "gzip"}),
        "cut": lambda exchange: exchange.stream([b"part"], complete=False),
        "silent": lambda exchange: time.sleep(5),
    }
    api.answer = lambda exchange: answers[exchange.path[4:]](exchange)
    source = f"""
for name in {list(answers)}:
    try:
        print(fetch(API + "/v1/" + name)[0])
    except Exception as error:
        print(type(error).__name__)
"""
    result = run(chia, api, source, rules=[api.rule(max_response_bytes=1000)], egress=api.egress(timeout="1s"))
    assert result.out.split() == ["200", "502", "IncompleteRead", "IncompleteRead", "IncompleteRead", "504"]
    assert outcomes(chia) == ["ok", "oversize", "oversize", "oversize", "transport_error", "transport_error"]


def test_bodies_stream_both_ways(each, api):
    """Each side waits to hear the other's first piece before it sends its second."""
    first_heard, go_on = threading.Event(), threading.Event()

    def answer(exchange):
        if exchange.path == "/v1/upload":
            exchange.reply(b"".join(first_heard.set() or piece for piece in exchange.pieces()))
        elif exchange.path == "/v1/events":
            exchange.stream(b"data: %d\n\n" % number for number in range(2) if not number or go_on.wait(60))
        else:
            go_on.set(), exchange.reply(str(first_heard.wait(60)).encode())

    answer.reads_body = True
    api.answer = answer
    source = """
events = send(API + "/v1/events")
print(events.readline())
def pieces():
    yield b"heard first: "
    yield fetch(API + "/v1/signal")[1].encode()
print(fetch(API + "/v1/upload", "POST", pieces()), events.read())
"""
    result = run(each, api, source, rules=[api.rule(methods=["GET", "POST"], read_only=True)])
    assert result.out == "b'data: 0\\n'\n(200, 'heard first: True') b'\\ndata: 1\\n\\n'\n"
    assert (
        each.evidence()["exchanges"][1]["request_body"]["digest"]
        == "sha256:" + hashlib.sha256(b"heard first: True").hexdigest()
    )


def test_large_bodies_arrive_whole_and_their_size_is_capped(each, api):
    api.answer = lambda exchange: exchange.reply(exchange.seen.body * 4)
    source = """
import os
body = os.urandom(5 << 20)
print(send(API + "/v1/a", "POST", body).read() == body * 4, fetch(API + "/v1/a", "POST", body * 2)[0], fetch(API + "/v1/a", "POST", iter([body, body]))[0])
"""
    assert (
        run(each, api, source, rules=[api.rule(methods=["POST"], read_only=True, max_request_bytes="6MiB")]).out
        == "True 403 413\n"
    )
    assert outcomes(each) == ["ok", "denied", "oversize"] and [seen.body is None for seen in api.seen] == [False, True]


def test_a_client_that_hangs_up_ends_the_request_and_a_stalled_one_blocks_no_other(chia, api):
    hung_up = threading.Event()

    def answer(exchange):
        if exchange.path != "/v1/endless":
            return exchange.reply(str(exchange.path == "/v1/now" or hung_up.wait(20)).encode())
        try:
            exchange.stream(bytes(65536) for _ in range(100_000))
        finally:
            hung_up.set()

    api.answer = answer
    source = "import time\nstalled = send(API + '/v1/endless'); time.sleep(0.5); print(fetch(API + '/v1/now')); stalled.close(); print(fetch(API + '/v1/later'))"
    assert run(chia, api, source, rules=[api.rule(max_response_bytes="10GiB")]).out == "(200, 'True')\n" * 2
    assert chia.evidence()["exchanges"][0]["reason"] == "the program closed the request"


@pytest.mark.parametrize("change", ["revoke", "config"])
def test_authority_is_checked_at_the_moment_of_each_request(each, api, change):
    program(each, api, "print(fetch(API + '/v1/a')[0], flush=True); input(); print(fetch(API + '/v1/a')[0])")
    process = each.start("run", "package", stdin=subprocess.PIPE)
    assert process.stdout.readline() == b"200\n"
    each("revoke", "package") if change == "revoke" else each.config(egress=api.egress(allowed_hosts=[]))
    assert each.finish(process, stdin=b"\n").out == "403\n"
    assert len(api.seen) == 1 and outcomes(each) == ["ok", "denied"]


def with_credential(api, **credential):
    return api.egress(credentials={"token": {"hosts": [api.host], **credential}})


def test_credentials_come_from_files_and_go_where_the_operator_says(chia, api):
    chia.write("secrets/token", b"\xef\xbb\xbfpa55word\r\n")
    from_file = {"kind": "bearer_token_file", "path": "~/secrets/token"}
    basic = base64.b64encode(b"me:pa55word").decode()
    api.answer = lambda exchange: exchange.reply(str(exchange.headers).encode())
    for settings, header, value in [
        ({}, "authorization", "Bearer pa55word"),
        ({"header": "X-Key", "scheme": ""}, "x-key", "pa55word"),
        ({"username": "me"}, "authorization", f"Basic {basic}"),
    ]:
        echoed = run(
            chia,
            api,
            "print(fetch(API + '/v1/a', headers={'X-Key': 'mine'}))",
            egress=with_credential(api, **from_file, **settings),
        ).out
        assert api.seen[-1].headers.get_all(header) == [value] and "pa55word" not in echoed and basic not in echoed


def test_a_command_credential_is_cached_and_refreshed(chia, api):
    counter = chia.write("count", "")
    command = ["sh", "-c", f"echo >>{counter}; echo issued-$(wc -l <{counter})"]
    api.answer = lambda exchange: exchange.reply(status=401 if exchange.path == "/v1/expired" else 200)
    source = "import time\nfor path in ['a', 'expired', 'a']: fetch(API + '/v1/' + path)\ntime.sleep(3.1); fetch(API + '/v1/a')"
    run(chia, api, source, egress=with_credential(api, kind="command", command=command, refresh="3s"))
    assert [seen.headers["authorization"][-1] for seen in api.seen] == ["1", "1", "2", "3"]


@pytest.mark.parametrize(
    ("credential", "cause"),
    [
        ({"kind": "env", "variable": "ABSENT"}, "set the variable ABSENT"),
        ({"kind": "bearer_token_file", "path": "absent"}, "cannot read"),
        ({"kind": "command", "command": ["sh", "-c", "echo half-a-5ecret; exit 1"]}, "`sh` failed"),
        ({"kind": "command", "command": ["printf", "half-a-5ecret\\nmore"]}, "one line"),
        ({"kind": "env", "variable": "TEST_TOKEN", "hosts": ["other.example"]}, "may not be sent to"),
    ],
)
def test_a_missing_credential_is_found_before_launch(chia, api, credential, cause):
    program(chia, api, "print('ran')", egress=with_credential(api, **credential))
    result = chia("run", "package", code=125)
    assert cause in result.err and "5ecret" not in result.err and chia.json("runs") == []


def test_a_credential_file_cannot_enter_in_a_package_or_an_input(chia, api):
    program(
        chia,
        api,
        "",
        egress=with_credential(api, kind="bearer_token_file", path=str(chia.write("data/token", "secret"))),
    )
    assert "holds a credential" in chia("run", "package", "--input", "data=data", code=125).err
    assert "holds a credential" in chia("exec", "--file", "data", "--", "true", code=125).err


def test_the_operators_proxy_is_used_and_an_ambient_one_is_not(chia, api):
    def tunnel(exchange):
        exchange.head()
        with socket.create_connection(("127.0.0.1", api.port)) as server, selectors.DefaultSelector() as ready:
            ready.register(server, selectors.EVENT_READ, exchange.connection)
            ready.register(exchange.connection, selectors.EVENT_READ, server)
            while all((data := key.fileobj.recv(65536)) and not key.data.sendall(data) for key, _ in ready.select()):
                pass

    with Server(answer=tunnel) as proxy:
        chia.env["HTTPS_PROXY"] = chia.env["ALL_PROXY"] = proxy.url
        run(chia, api, "fetch(API + '/v1/direct')")
        assert not proxy.seen
        egress = api.egress(allowed_hosts=["api.test.invalid"], proxy={"url": proxy.url, "credential": "login"})
        egress["credentials"] = {
            "login": {"kind": "env", "variable": "TEST_TOKEN", "username": "me", "hosts": [proxy.host]}
        }
        rules = [api.rule(host="api.test.invalid", port=443)]
        assert (
            run(chia, api, "print(fetch('https://api.test.invalid/v1/proxied'))", rules=rules, egress=egress).out
            == "(200, 'ok')\n"
        )
    assert [(seen.method, seen.path, seen.headers["proxy-authorization"][:6]) for seen in proxy.seen] == [
        ("CONNECT", "api.test.invalid:443", "Basic ")
    ]
    assert [(seen.path, seen.headers["proxy-authorization"]) for seen in api.seen] == [
        ("/v1/direct", None),
        ("/v1/proxied", None),
    ]


def test_a_credential_command_that_hangs_does_not_hold_up_a_stopped_run(chia, api):
    # The first call, before the launch, answers.
    command = [
        "sh",
        "-c",
        f"cd {chia.folder}; if [ -e asked ]; then touch hung; exec sleep 30; fi; touch asked; echo a-long-t0ken",
    ]
    source = "import time; time.sleep(1.5); fetch(API + '/v1/a')"
    program(chia, api, source, egress=with_credential(api, kind="command", command=command, refresh="1s"))
    process = chia.start("run", "package")
    wait_for((chia.folder / "hung").exists, "the refresh")
    process.terminate()
    assert process.wait(15) == 130 and not api.seen
