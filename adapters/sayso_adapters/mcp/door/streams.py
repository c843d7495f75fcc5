"""A response that becomes a stream of events only if something must be said before its end."""

import asyncio
from collections import deque

from aiohttp import web

from sayso_adapters.mcp.wire import one_line

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BACKLOG_BYTES = 4 << 20


class Stream:
    def __init__(self, request: web.BaseRequest) -> None:
        self.response: web.StreamResponse | None = None
        self._request = request

    def send(self, message: bytes) -> None:
        """Never waits. A client that reads too slowly loses notifications, and never its answer."""
        if self.response is None or self._size < _BACKLOG_BYTES:
            self._queue(_event(message))

    def keep_alive(self) -> None:
        """Also sends the headers, which some clients wait only a minute for."""
        if self.response is None or not self._size:
            self._queue(b":\n\n")

    async def finish(self, message: bytes | None) -> web.StreamResponse:
        self._queue(_event(message) if message else b"")
        assert self.response is not None and self._writing
        await self._writing
        return self.response

    def _queue(self, chunk: bytes) -> None:
        if self.response is None:
            self.response = web.StreamResponse(headers=_HEADERS)
            self._backlog: deque[bytes] = deque()
            self._size = 0
            self._writing: asyncio.Task[None] | None = None
        self._backlog.append(chunk)
        self._size += len(chunk)
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write(self.response))

    async def _write(self, response: web.StreamResponse) -> None:
        try:
            await response.prepare(self._request)
            while self._backlog:
                chunk = b"".join(self._backlog)
                self._backlog.clear()
                await response.write(chunk)
                self._size -= len(chunk)
        except ConnectionError:
            self._backlog.clear()


def _event(message: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % one_line(message)
