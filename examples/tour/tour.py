#!/usr/bin/env python3
"""The allowed path, offline: a local HTTPS API, a throwaway home, an approval, a run and its evidence.

It needs Python and OpenSSL. It uses $OPENCHIA, or `openchia` on PATH, or else builds this checkout.
"""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOKEN = secrets.token_hex(16)


class Weather(BaseHTTPRequestHandler):
    """Wants the token, and carelessly repeats it."""

    def do_GET(self) -> None:
        sent = self.headers["Authorization"]
        body = json.dumps({"forecast": "snow", "you_sent": sent}).encode()
        self.send_response_only(200 if sent == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(folder: Path) -> int:
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 1"
    for words in [
        "-subj /CN=tour -keyout ca.key -out ca.pem",
        "-subj /CN=localhost -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
    ]:
        subprocess.run(f"{new} {words}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "api.pem", folder / "api.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Weather)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def tour(folder: Path) -> None:
    port = serve(folder)
    package = folder / "package"
    package.mkdir()
    for name in ["openchia.yaml", "main.py"]:
        (package / name).write_text((HERE / "package" / name).read_text().replace("8443", str(port)))
    config = f"""openchia:
  egress:
    allowed_hosts: ["localhost:{port}"]
    private_hosts: [localhost]
    ca_files: [ca.pem]
    credentials:
      weather: {{kind: env, variable: WEATHER_TOKEN, hosts: ["localhost:{port}"]}}
"""
    (folder / "config.yaml").write_text(config)
    print(f"The operator's config.yaml:\n\n{config}", end="")

    installed = os.environ.get("OPENCHIA") or shutil.which("openchia")
    openchia = (
        [installed]
        if installed
        else ["cargo", "run", "-q", "--release", f"--manifest-path={HERE}/../../Cargo.toml", "--"]
    )
    env = {**os.environ, "OPENCHIA_HOME": str(folder), "WEATHER_TOKEN": TOKEN}
    for command in ["show package", "approve package --yes", "run package", "evidence last", "verify last"]:
        print(f"\n$ openchia {command}", flush=True)
        subprocess.run([*openchia, *command.split()], cwd=folder, env=env, stdin=subprocess.DEVNULL, check=True)


with tempfile.TemporaryDirectory() as name:
    tour(Path(name))
