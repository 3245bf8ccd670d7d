"""A client of `openchia serve`."""

import json
from http.client import HTTPConnection
from pathlib import Path


class Served:
    def __init__(self, chia, *flags):
        self.process = chia.start("--json", "serve", "--listen", "127.0.0.1:0", *flags)
        said = json.loads(b"".join(iter(self.process.stdout.readline, b"}\n")) + b"}")
        self.url, self.pages, self.token = said["url"], said["pages"], Path(said["token_file"]).read_text()

    def send(self, method, path, body=None, **headers):
        connection = HTTPConnection(self.url.removeprefix("http://"))
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, content, {"Authorization": f"Bearer {self.token}", **headers})
        return connection.getresponse()

    def __call__(self, method, path, body=None, status=200, **headers):
        response = self.send(method, path, body, **headers)
        text = response.read()
        assert response.status == status, text
        return json.loads(text)

    def exec(self, status=200, **body):
        return self("POST", "/v1/exec", body, status)
