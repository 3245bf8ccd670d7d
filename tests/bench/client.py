"""The programs that are timed, with and without a sandbox."""

import json
import sys
import time
from http.client import HTTPConnection, HTTPSConnection


def gets(host, path, count):
    connection = HTTPSConnection(host)
    for _ in range(int(count)):
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200 and response.read()


def prompt(size, **fields):
    return json.dumps(
        {
            "model": "writer",
            "messages": [{"role": "user", "content": "word " * (size // 5)}],
            "max_tokens": 50,
            **fields,
        }
    ).encode()


def calls(host, stream):
    """The median milliseconds to the first byte of the answer, for a prompt of 100 KB."""
    connection, times = HTTPConnection(host), []
    for number in range(120):
        body = prompt(100_000, stream=stream == "stream", user=str(number))
        began = time.perf_counter()
        connection.request(
            "POST",
            "/v1/chat/completions",
            body,
            {"content-type": "application/json", "authorization": "Bearer sk-bench-0123456789abcdef0123456789"},
        )
        response = connection.getresponse()
        response.read(1)
        times.append(time.perf_counter() - began)
        assert response.status == 200 and response.read()
    print(sorted(times[20:])[50] * 1000)


def streams(count):
    import asyncio  # Slow to import, which would flatter every sandbox in the other jobs.

    async def one():
        reader, writer = await asyncio.open_connection("127.0.0.1", 80)
        body = prompt(2000, stream=True, user="slow")
        writer.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        await reader.readuntil(b"[DONE]")

    async def everything():
        await asyncio.gather(*(one() for _ in range(int(count))))

    asyncio.run(everything())


globals()[sys.argv[1]](*sys.argv[2:])
