"""An HTTP or HTTPS server on loopback that remembers what it was sent."""

import json
import ssl
import subprocess
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def make_certificates(folder):
    def openssl(*words):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        subprocess.run(["openssl", "req", "-x509", *key, *words], cwd=folder, check=True, capture_output=True)

    openssl("-subj", "/CN=test CA", "-keyout", "ca.key", "-out", "ca.pem")
    openssl(
        *["-subj", "/CN=localhost", "-keyout", "server.key", "-out", "server.pem", "-CA", "ca.pem", "-CAkey", "ca.key"],
        *[
            "-addext",
            "subjectAltName=DNS:localhost,DNS:api.test.invalid,IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ],
    )
    (folder / "ca.pem").chmod(0o644)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def serve(self):
        self.seen = Seen(self.command, self.path, self.headers)
        self.server.seen.append(self.seen)
        if not getattr(self.server.answer, "reads_body", False):
            self.seen.body = b"".join(self.pieces())
        self.server.answer(self)

    def pieces(self):
        if self.headers.get("transfer-encoding") != "chunked":
            yield self.rfile.read(int(self.headers.get("content-length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def head(self, status=200, headers=()):
        self.send_response_only(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body=b"ok", status=200, headers=()):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"content-type": "application/json", **dict(headers)}
        self.head(status, {"content-length": len(body), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, headers=(), complete=True):
        self.head(200, {"transfer-encoding": "chunked", **dict(headers)})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n" if complete else b"")
        self.close_connection = not complete


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: bytes = None

    @property
    def json(self):
        return json.loads(self.body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, certificates=None, answer=Exchange.reply):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.port, self.seen, self.answer, self.certificates = self.server_port, [], answer, certificates
        self.host = f"localhost:{self.port}"
        self.url = f"http{'s' if certificates else ''}://{self.host}"
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """Tests hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def rule(self, **changes):
        return {
            "name": "api",
            "host": "localhost",
            "port": self.port,
            "path_prefix": "/v1",
            "methods": ["GET", "HEAD"],
            **changes,
        }

    def egress(self, **changes):
        credentials = {"token": {"kind": "env", "variable": "TEST_TOKEN", "hosts": [self.host]}}
        ca_files = [self.certificates / "ca.pem"]
        return {
            "allowed_hosts": [self.host],
            "private_hosts": ["localhost"],
            "ca_files": ca_files,
            "credentials": credentials,
            **changes,
        }
