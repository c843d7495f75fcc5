"""A closed loop of `echo` calls on loopback. Each carries its own text, and counts only if that text comes back."""

import asyncio
import itertools
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

_serial = itertools.count(1)


@dataclass(frozen=True)
class Measure:
    calls: int  # With the warm-up's.
    cpu_us: float
    backend_us: float
    median_ms: float
    rss_mb: float


class Connection:
    """One keep-alive connection, with one MCP session on it."""

    async def open(self, port, path, key):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
        self.head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
            "Accept: application/json, text/event-stream\r\n" + (f"Authorization: Bearer {key}\r\n" if key else "")
        ).encode()
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "load", "version": "1"}}
        headers, _ = await self.request("initialize", hello)
        self.head += b"MCP-Protocol-Version: 2025-11-25\r\nMcp-Session-Id: %s\r\n" % headers[b"mcp-session-id"]
        await self.post({"method": "notifications/initialized"})
        return self

    async def call(self, size):
        n = next(_serial)
        text = f"call {n} ".ljust(size, "x")
        if (echoed := await self.echo({"text": text, "n": n})) != text:
            raise RuntimeError(f"wrong answer: {str(echoed)[:300]}")

    async def echo(self, arguments):
        _, result = await self.request("tools/call", {"name": "echo", "arguments": arguments})
        return result if result.get("isError") else result["content"][0]["text"]

    async def close(self):
        self.writer.write(self.head.replace(b"POST", b"DELETE", 1) + b"\r\n")
        await self.reader.readuntil(b"\r\n\r\n")
        self.writer.close()

    async def request(self, method, params):
        id = next(_serial)
        headers, body = await self.post({"id": id, "method": method, "params": params})
        reply = msgspec.json.decode(body.rpartition(b"data:")[2] if b"stream" in headers[b"content-type"] else body)
        if reply.get("id") != id or "result" not in reply:
            raise RuntimeError(f"wrong reply: {body[:300]!r}")
        return headers, reply["result"]

    async def post(self, message):
        return await self.send(self.head, msgspec.json.encode({"jsonrpc": "2.0", **message}))

    async def send(self, head, body):
        self.writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        _, *lines = (await self.reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        if b"transfer-encoding" not in headers:
            return headers, await self.reader.readexactly(int(headers.get(b"content-length", 0)))
        chunks = []
        while size := int(await self.reader.readline(), 16):
            chunks.append((await self.reader.readexactly(size + 2))[:-2])
        await self.reader.readline()
        return headers, b"".join(chunks)


async def measure(pid, port, path, key, connections, size, seconds, kind=Connection):
    async with asyncio.timeout(seconds + 90):
        clients = await asyncio.gather(*(kind().open(port, path, key) for _ in range(connections)))
        warm_up = await _run(clients, size, 0) + await _run(clients, size, 0.5)
        before, backend_before, _ = usage(pid)
        latencies = await _run(clients, size, seconds)
        after, backend_after, rss = usage(pid)
        await asyncio.gather(*(client.close() for client in clients))
    cpu_us, backend_us = (spent / len(latencies) * 1e6 for spent in (after - before, backend_after - backend_before))
    return Measure(len(warm_up) + len(latencies), cpu_us, backend_us, statistics.median(latencies) * 1e3, rss)


async def _run(clients, size, seconds):
    latencies, end = [], time.perf_counter() + seconds

    async def work(client):
        while True:
            began = time.perf_counter()
            await client.call(size)
            latencies.append(time.perf_counter() - began)
            if began > end:
                return

    await asyncio.gather(*map(work, clients))
    return latencies


def usage(root):
    """The CPU seconds of a process and its descendants, those of the backend apart, and the former's resident MB."""
    ticks = backend = pages = 0
    todo = [Path(f"/proc/{root}")]
    while todo:
        process = todo.pop()
        try:
            stat = (process / "stat").read_text().rpartition(")")[2].split()
            if any(arg.endswith(b"backend.py") for arg in (process / "cmdline").read_bytes().split(b"\0")[:2]):
                backend += int(stat[11]) + int(stat[12])
            else:
                ticks, pages = ticks + int(stat[11]) + int(stat[12]), pages + int(stat[21])
                todo += [Path(f"/proc/{pid}") for f in process.glob("task/*/children") for pid in f.read_text().split()]
        except OSError:
            continue
    second = os.sysconf("SC_CLK_TCK")
    return ticks / second, backend / second, pages * os.sysconf("SC_PAGE_SIZE") / 2**20
