"""For test programs: requests exactly as given, with nothing tidied or followed."""

import json
from http.client import HTTPConnection, HTTPSConnection


def send(url, method="GET", body=None, headers=()):
    scheme, _, host, *path = url.split("/", 3)
    connection = (HTTPSConnection if scheme == "https:" else HTTPConnection)(host)
    connection.request(method, "/" + "".join(path), body, dict(headers))
    return connection.getresponse()


def fetch(*arguments, **options):
    response = send(*arguments, **options)
    return response.status, response.read().decode()


def call(path="chat/completions", headers=(), origin="http://127.0.0.1", **fields):
    """A model call. Gives the status and the text of the answer."""
    prompt = (
        {"input": "hi"} if path in ("responses", "embeddings") else {"messages": [{"role": "user", "content": "hi"}]}
    )
    return fetch(f"{origin}/v1/{path}", "POST", json.dumps({"model": "writer", **prompt, **fields}), headers)
