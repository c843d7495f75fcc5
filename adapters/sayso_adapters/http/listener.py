"""The listening socket, and the routes behind it."""

import asyncio
import errno
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping

from sayso_adapters.http.connection import Connection
from sayso_adapters.http.messages import Rejected, Request, Response

log = logging.getLogger("sayso")

# Takes the request, and the rest of its path below the route.
Handler = Callable[[Request, str], Awaitable[Response | None]]

_CHECK_SECONDS = 5.0


class ListenError(Exception):
    pass


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "the name is not known"
        advice = "stop what holds the port, or " * (error.errno == errno.EADDRINUSE)
        raise ListenError(f'cannot listen on {host}:{port}: {cause}; {advice}change "listen"') from None


class Listener:
    """`routes` are by the first segment of the path. `screen` may reject any request."""

    def __init__(self, routes: Mapping[str, Handler], screen: Callable[[Request], None]) -> None:
        self._routes, self._screen = routes, screen
        self._connections: set[Connection] = set()

    async def start(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: Connection(self._handle, self._connections), sock=sock, backlog=1024
        )

    async def drop_stalled(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for connection in list(self._connections):
                connection.check(time.monotonic())

    def stop_accepting(self) -> None:
        self._server.close()
        for connection in list(self._connections):
            connection.finish()

    async def close(self, patience: float) -> None:
        """Wait for the last answers to go out."""
        deadline = time.monotonic() + patience
        while self._connections and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _handle(self, request: Request) -> Response | None:
        try:
            self._screen(request)
            first, _, rest = request.path[1:].partition("/")
            if (handler := self._routes.get(first)) is None:
                raise Rejected(404, "nothing is served here; MCP is at /mcp, and contracts at /tools/NAME")
            return await handler(request, rest.rstrip("/"))
        except Rejected as rejected:
            return rejected.response
        except Exception:  # The boundary with every door.
            log.exception("a request failed inside Sayso")
            return Rejected(500, "Sayso failed; its output has the cause").response
