"""Real HTTP clients, unchanged, under every launcher."""

import gzip
import io
import os
import shutil
import socket
import subprocess
import zipfile

import pytest
from support import lab
from support.chia import wait_for

COMMANDS = {
    "curl http/1.1": ["curl", "-sS", "--http1.1", "--compressed", "URL"],
    "curl http/2": [
        "sh",
        "-c",
        'test "$(curl -sS -o /tmp/body -w "%{http_version}" "$0")" = 2 && cat /tmp/body',
        "URL",
    ],
    "urllib": [
        "python3",
        "-c",
        "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end='')",
        "URL",
    ],
    "requests": ["python3", "-c", "import sys, requests; print(requests.get(sys.argv[1]).text, end='')", "URL"],
    "httpx": [
        "python3",
        "-c",
        "import sys, httpx; r = httpx.Client(http2=True).get(sys.argv[1]); assert r.http_version == 'HTTP/2'; print(r.text, end='')",
        "URL",
    ],
    "aiohttp": [
        "python3",
        "-c",
        "import asyncio, sys, aiohttp\nasync def main():\n async with aiohttp.request('GET', sys.argv[1]) as r: print(await r.text(), end='')\nasyncio.run(main())",
        "URL",
    ],
    "node": [
        "node",
        "-e",
        "fetch(process.argv[1]).then((r) => r.text()).then((text) => process.stdout.write(text))",
        "URL",
    ],
    "java": ["java", "-Xshare:off", "-cp", "/inputs/built", "Fetch", "URL"],
    "go": ["/inputs/built/fetch", "URL"],
}


def allow(chia, api, command, **manifest):
    chia.config(egress=api.egress())
    chia.package(
        command=command,
        egress_allowlist=[api.rule(credential="token", methods=["GET", "POST"], read_only=True)],
        **manifest,
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_client(each, api, clients, token, name):
    command = [f"{api.url}/v1/greeting" if word == "URL" else word for word in COMMANDS[name]]
    lab.need(each.launcher.takes_an_image or name == "go" or shutil.which(command[0]), command[0])
    api.answer = lambda exchange: exchange.stream([gzip.compress(b"hello")], {"content-encoding": "gzip"})
    allow(each, api, command, env={"PYTHONPATH": "/inputs/http"})
    needs = {"requests": "http", "httpx": "http", "aiohttp": "http", "java": "built", "go": "built"}.get(name)
    assert each("run", "package", *([f"--input={needs}={clients / needs}"] if needs else [])).out == "hello"
    assert [seen.headers["authorization"] for seen in api.seen] == [f"Bearer {token}"]


@pytest.mark.parametrize("name", ["curl http/2", "node", "java", "go"])
def test_any_name_resolves_and_a_refusal_is_recorded(each, clients, name):
    command = ["https://blocked.example/a" if word == "URL" else word for word in COMMANDS[name]]
    lab.need(each.launcher.takes_an_image or name == "go" or shutil.which(command[0]), command[0])
    assert "no rule names blocked.example" in each("exec", f"--input=built={clients / 'built'}", "--", *command).out


def test_git_clone(each, api):
    root = each.folder / "repositories"
    each.write("repositories/tool/README", "cloned\n")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "safe.directory=*"]
    for words in [["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]]:
        subprocess.run(["git", *identity, *words], cwd=root / "tool", check=True)

    def backend(exchange):
        path, _, query = exchange.path.removeprefix("/v1").partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": exchange.command,
        }
        env |= {
            "CONTENT_TYPE": exchange.headers.get("content-type", ""),
            "GIT_PROTOCOL": exchange.headers.get("git-protocol", ""),
        }
        head, _, body = subprocess.check_output(
            ["git", *identity, "http-backend"], env=os.environ | env, input=exchange.seen.body
        ).partition(b"\r\n\r\n")
        exchange.reply(body, headers=dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    api.answer = backend
    allow(each, api, ["sh", "-c", f"git clone -q {api.url}/v1/tool /tmp/tool && cat /tmp/tool/README"])
    assert each("run", "package").out == "cloned\n" and "POST" in [seen.method for seen in api.seen]


def test_pip_download(each, api):
    lab.need(
        each.launcher.takes_an_image or subprocess.run(["/usr/bin/python3", "-c", "import pip"]).returncode == 0, "pip"
    )
    name, wheel = "tiny-1.0-py3-none-any.whl", io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    index = f'<a href="/v1/files/{name}">{name}</a>'.encode()
    api.answer = lambda exchange: exchange.reply(
        wheel.getvalue() if exchange.path.endswith(".whl") else index, headers={"content-type": "text/html"}
    )
    allow(
        each,
        api,
        [
            "python3",
            "-m",
            "pip",
            "download",
            "-q",
            "--disable-pip-version-check",
            "-i",
            f"{api.url}/v1/simple",
            "-d",
            "/out",
            "tiny",
        ],
    )
    each("run", "package", "--out", "out")
    assert (each.folder / "out" / name).read_bytes() == wheel.getvalue()


def test_http2_to_the_server(chia, api, commons):
    lab.need(shutil.which("nginx"), "nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        api.port, api.host = free.getsockname()[1], f"localhost:{free.getsockname()[1]}"
    settings = chia.write(
        "nginx.conf",
        f"""daemon off; pid {chia.folder}/nginx.pid; events {{}}
        http {{ access_log off; server {{ listen 127.0.0.1:{api.port} ssl http2; return 200 $server_protocol;
          ssl_certificate {commons}/server.pem; ssl_certificate_key {commons}/server.key; }} }}""",
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", settings]) as nginx:
        try:
            wait_for((chia.folder / "nginx.pid").exists, "nginx")
            url = f"https://{api.host}/v1/a"
            allow(chia, api, ["curl", "-sS", "--http1.1", url, "--next", "--http2", "-d", "body", url])
            assert chia("run", "package").out == "HTTP/2.0" * 2
        finally:
            nginx.terminate()
