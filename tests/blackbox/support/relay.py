"""Stands between openchia and the lab's API server, so that a test can answer for it, edit a request or cut the line."""

import asyncio
import json
import re
import ssl
import threading
from urllib.parse import urlsplit


class Relay:
    def __init__(self, namespace, meddle=lambda line, body: body):
        """`meddle` returns the body to pass on, or a status to answer with."""
        self.meddle, self.writers, self.loop = meddle, [], asyncio.new_event_loop()
        self.target = urlsplit(namespace.settings["clusters"][0]["cluster"]["server"])
        self.server = self.loop.run_until_complete(asyncio.start_server(self.serve, "127.0.0.1", 0))
        settings = json.loads(json.dumps(namespace.settings))
        settings["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"}
        self.kubeconfig = json.dumps(settings)
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def cut(self):
        self.loop.call_soon_threadsafe(lambda: [writer.transport.abort() for writer in self.writers])

    async def copy(self, reader, writer):
        try:
            while piece := await reader.read(1 << 16):
                writer.write(piece)
                await writer.drain()
        except OSError:
            pass
        writer.close()

    async def serve(self, reader, writer):
        unchecked = ssl._create_unverified_context()
        answers, onward = await asyncio.open_connection(self.target.hostname, self.target.port, ssl=unchecked)
        self.writers += [writer, onward]
        back = asyncio.create_task(self.copy(answers, writer))
        try:
            while b"upgrade: websocket" not in (head := await reader.readuntil(b"\r\n\r\n")):
                length = re.search(rb"content-length: (\d+)", head)
                body = self.meddle(
                    head.split(b"\r\n")[0].decode(), await reader.readexactly(int(length[1]) if length else 0)
                )
                if isinstance(body, int):
                    writer.write(b"HTTP/1.1 %d No\r\nretry-after: 1\r\ncontent-length: 9\r\n\r\nslow down" % body)
                else:
                    onward.write(re.sub(rb"content-length: \d+", b"content-length: %d" % len(body), head) + body)
            onward.write(head)
        except (asyncio.IncompleteReadError, OSError):
            pass
        await self.copy(reader, onward)
        await back
