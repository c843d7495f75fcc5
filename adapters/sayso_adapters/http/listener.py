"""The listening socket, and the few things that every HTTP door needs."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

log = logging.getLogger("sayso")

# Takes the request, and the rest of its path below the route.
Handler = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]

_BODY_SILENCE_SECONDS = 30.0
_quiet = logging.Logger("sayso.http")  # aiohttp would print a traceback, and the bytes, for each malformed request.
_quiet.disabled = True


class ListenError(Exception):
    pass


class Rejected(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers or {}


class _Connection(web.RequestHandler):
    """Tells a handler that its client has gone, where aiohttp could only cancel it in mid-commit."""

    __slots__ = ("on_lost",)

    def __init__(self, server: web.Server) -> None:
        self.on_lost: Callable[[], None] | None = None
        super().__init__(
            server, loop=asyncio.get_running_loop(), access_log=_quiet, logger=_quiet, auto_decompress=False
        )

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.on_lost:
            self.on_lost()


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "the name is not known"
        raise ListenError(f'cannot listen on {host}:{port}: {cause}; stop what holds it, or change "listen"') from None


class Listener:
    """`routes` are by the first segment of the path. `screen` may reject any request."""

    def __init__(self, routes: Mapping[str, Handler], screen: Callable[[web.BaseRequest], None]) -> None:
        self._routes, self._screen = routes, screen
        self._web = web.Server(self._handle)

    async def start(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Connection(self._web), sock=sock, backlog=1024)

    def stop_accepting(self) -> None:
        self._server.close()
        self._web.pre_shutdown()

    async def close(self, patience: float) -> None:
        await self._web.shutdown(patience)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._screen(request)
            first, _, rest = request.path[1:].partition("/")
            if (handler := self._routes.get(first)) is None:
                raise Rejected(404, "nothing is served here; MCP is at /mcp")
            return await handler(request, rest.rstrip("/"))
        except Rejected as rejected:
            return json_response({"error": str(rejected)}, rejected.status, rejected.headers)
        except Exception:  # The boundary with every door.
            log.exception("a request failed inside Sayso")
            return json_response({"error": "Sayso failed; its output has the cause"}, 500)
        finally:
            if isinstance(connection := request.protocol, _Connection):
                connection.on_lost = None


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), content_type="application/json", headers=headers
    )


def on_disconnect(request: web.BaseRequest, callback: Callable[[], None]) -> None:
    if request.transport is None:
        callback()
    elif isinstance(connection := request.protocol, _Connection):
        connection.on_lost = callback


async def read_json(request: web.BaseRequest, limit: int) -> bytes:
    """The body. Demanding its type keeps a web page's plain form from being a request."""
    headers, content = request.headers, request.content
    if not headers.get("Content-Type", "").lower().startswith("application/json"):
        raise Rejected(415, "the Content-Type must be application/json")
    if headers.get("Content-Encoding", "identity") != "identity":
        raise Rejected(415, "compressed bodies are not supported")
    parts, size = [], 0
    try:
        if (request.content_length or 0) <= limit:
            if "Expect" in headers and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while size <= limit:
                if content.is_eof():
                    parts.append(content.read_nowait())
                else:
                    async with asyncio.timeout(_BODY_SILENCE_SECONDS):
                        parts.append(await content.readany())
                size += len(parts[-1])
                if content.at_eof() and size <= limit:
                    return b"".join(parts)
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise Rejected(400, "the body did not arrive whole") from None
    raise Rejected(413, f"the message is larger than {limit:,} bytes; see bounds.message_size")
