"""One HTTP/1.1 connection. llhttp parses it; this keeps its requests in order and its buffers bounded.

A general-purpose server would cost a call as much CPU as the policy and the log together.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import httptools

from sayso_adapters.http.messages import JSON, Rejected, Request, Response

# Gives None when it has streamed its response.
Handle = Callable[[Request], Awaitable[Response | None]]

_HEAD_BYTES = 64 << 10
_UNASKED_BODY_BYTES = 256 << 10
_SILENCE_SECONDS = 30.0  # In the middle of a message, in either direction.
_IDLE_SECONDS = 3600.0  # Longer than a reverse proxy keeps a connection.
_LINGER_SECONDS = 5.0
_STATUS = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_JSON_LINE = b"content-type: application/json\r\n"


class Connection(asyncio.Protocol):
    def __init__(self, handle: Handle, everyone: set["Connection"]) -> None:
        self._handle, self._everyone = handle, everyone
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._upgrade_head = b"", b""
        self._headers: dict[str, str] = {}
        self._unparsed = 0
        self._receiving: Request | None = None
        self._queue: deque[Request] = deque()  # The first is the one being answered.
        self.task: asyncio.Task[None] | None = None
        self._closing = self._write_paused = self._served = False
        self._active, self._last_backlog = time.monotonic(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote, self.local = (str((transport.get_extra_info(end) or [""])[0]) for end in ("peername", "sockname"))
        self._everyone.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.task:
            self._queue[0].leave()
        else:
            self._everyone.discard(self)
        del self._parser  # It refers back to us.

    def data_received(self, data: bytes) -> None:
        if self._closing and self._receiving is None:
            return
        self._active = time.monotonic()
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400, "this is not HTTP/1.1")
        if self._unparsed > _HEAD_BYTES:
            self._refuse(431, "the headers are too large")

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._next()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode().lower(), value.decode(errors="surrogateescape").rstrip(" \t")
        self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        parser, url, headers = self._parser, self._url, self._headers
        self._url, self._headers, self._unparsed = b"", {}, 0
        if parser.should_upgrade():
            headers["connection"] = "keep-alive" if parser.should_keep_alive() else "close"
            headers.pop("proxy-connection", None)
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            head = b"%b %b HTTP/1.1\r\n%b\r\n" % (parser.get_method(), url, lines.encode(errors="surrogateescape"))
            self._upgrade_head = b"" if head.startswith(b"CONNECT") else head
            return
        path = url.partition(b"?")[0].decode(errors="replace")
        method, version = parser.get_method().decode(), parser.get_http_version()
        keep_alive = version == "1.1" and parser.should_keep_alive()
        self._receiving = Request(self, method, unquote(path) if "%" in path else path, version, headers, keep_alive)
        self._queue.append(self._receiving)
        if len(self._queue) > 2:
            self._transport.pause_reading()
        self._next()

    def on_body(self, part: bytes) -> None:
        self._unparsed = 0
        if (request := self._receiving) and not request.gone:
            request.parts.append(part)
            request.size += len(part)
            if request.arrival:
                request.wake()
            elif request.size > _UNASKED_BODY_BYTES:  # Its key may not even have been checked yet.
                self._transport.pause_reading()

    def on_message_complete(self) -> None:
        request, self._receiving = self._receiving, None
        self._headers, self._unparsed = {}, 0  # Trailers are dropped.
        if request:
            request.complete = True
            request.wake()
            if request.gone:
                self._transport.close()

    def invite_body(self, request: Request) -> None:
        if request.headers.pop("expect", None) and request.version == "1.1":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._resume_reading()

    def stream(self, request: Request, headers: Mapping[str, str], chunk: bytes) -> bool:
        if request.gone or not self._queue or self._queue[0] is not request:
            return False
        chunked = request.version == "1.1"
        data = b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked and chunk else chunk
        if not request.streaming:
            request.streaming = True
            data = self._head(request, 200, headers, b"transfer-encoding: chunked\r\n" * chunked) + data
        self._write(data)
        return True

    def backlog(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    def check(self, now: float) -> None:
        """Drop a client that has stalled. Called every few seconds."""
        waiting = self._transport.get_write_buffer_size()
        if waiting != self._last_backlog and not waiting > self._last_backlog > 0:
            self._active = now
        self._last_backlog = waiting
        stalled = waiting or self._unparsed or not self._served or (self._receiving and self._receiving.arrival)
        if self.task and not (waiting or (self._receiving and self._receiving.arrival)):
            self._active = now
        elif now - self._active > (_SILENCE_SECONDS if stalled else _IDLE_SECONDS):
            self._transport.abort()

    def finish(self) -> None:
        """Close, after the answer that is under way."""
        self._closing = True
        if not self.task:
            self._transport.close()

    def _next(self) -> None:
        if self._queue and not (self.task or self._write_paused or self._transport.is_closing()):
            self.task = self._loop.create_task(self._answer(self._queue[0]))

    async def _answer(self, request: Request) -> None:
        response = await self._handle(request)
        if request.streaming or response is None:
            self._write(b"0\r\n\r\n" if request.version == "1.1" else b"")
        else:
            length = b"" if response.status == 204 else b"content-length: %d\r\n" % len(response.body)
            head = self._head(request, response.status, response.headers, length)
            self._write(head if request.method == "HEAD" else head + response.body)
        self._queue.popleft()
        self.task, self._served = None, True
        if request.gone:
            self._everyone.discard(self)
        elif not request.complete and request is self._receiving:
            # Closing on unread data would reset the connection before the client could read why.
            request.gone = self._closing = True
            self._resume_reading()
            self._loop.call_later(_LINGER_SECONDS, self._transport.close)
        elif self._closing or not request.keep_alive:
            self._transport.close()
        else:
            self._resume_reading()
            self._next()

    def _head(self, request: Request, status: int, headers: Mapping[str, str], framing: bytes) -> bytes:
        lines = _JSON_LINE if headers is JSON else "".join(f"{k}: {v}\r\n" for k, v in headers.items()).encode()
        last = self._closing or not (request.keep_alive and request.complete)
        return b"%b%b%b%b\r\n" % (_STATUS[status], lines, framing, b"connection: close\r\n" * last)

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _resume_reading(self) -> None:
        if len(self._queue) <= 2 and not self._transport.is_closing():
            self._transport.resume_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every POST. llhttp stops there, so it gets the request without the offer."""
        head, self._upgrade_head = self._upgrade_head, b""
        if not head:
            self._refuse(400, "this is not a forward proxy")
            return
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _refuse(self, status: int, text: str) -> None:
        """Nothing more can be read from this connection."""
        broken, self._receiving, self._unparsed = self._receiving, None, 0
        if not self._queue:
            response = Rejected(status, text).response
            length = b"content-length: %d\r\nconnection: close\r\n\r\n" % len(response.body)
            self._write(_STATUS[status] + _JSON_LINE + length + response.body)
        self.finish()
        if broken:
            self._transport.close()
