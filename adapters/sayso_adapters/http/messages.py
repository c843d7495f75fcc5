"""A request as a door sees it, and a response as a door gives it."""

import asyncio
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import msgspec
from msgspec import Struct

JSON: Mapping[str, str] = MappingProxyType({"content-type": "application/json"})


class Response(Struct, frozen=True, gc=False):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = JSON


class Rejected(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, {**JSON, **(headers or {})}

    @property
    def response(self) -> Response:
        return json_response({"error": str(self)}, self.status, self.headers)


class Channel(Protocol):
    """The connection that a request came on."""

    remote: str
    local: str

    def invite_body(self, request: "Request") -> None: ...

    def stream(self, request: "Request", headers: Mapping[str, str], chunk: bytes) -> bool:
        """Send part of a 200 response whose length is not known. False once the request is over."""

    def backlog(self) -> int:
        """How many bytes the client has yet to take."""


class Request:
    """`headers` have lower-case names, and the values of a repeated one are joined by commas."""

    __slots__ = (
        "_on_gone",
        "arrival",
        "channel",
        "complete",
        "gone",
        "headers",
        "keep_alive",
        "method",
        "parts",
        "path",
        "size",
        "streaming",
        "version",
    )

    def __init__(
        self, channel: Channel, method: str, path: str, version: str, headers: dict[str, str], keep_alive: bool
    ) -> None:
        self.channel, self.method, self.path, self.version = channel, method, path, version
        self.headers, self.keep_alive = headers, keep_alive
        self.parts: list[bytes] = []
        self.size = 0
        self.complete = self.gone = self.streaming = False
        self.arrival: asyncio.Future[None] | None = None  # Set while the handler waits for more of the body.
        self._on_gone: Callable[[], None] | None = None

    async def read_json(self, limit: int) -> bytes:
        """The body. Demanding its type keeps a web page's plain form from being a request."""
        headers = self.headers
        if not headers.get("content-type", "").lower().startswith("application/json"):
            raise Rejected(415, "the Content-Type must be application/json")
        if headers.get("content-encoding", "identity") != "identity":
            raise Rejected(415, "compressed bodies are not supported")
        while not self.complete and max(self.size, int(headers.get("content-length", 0))) <= limit:
            if self.gone:
                raise Rejected(400, "the body did not arrive whole")
            self.arrival = asyncio.get_running_loop().create_future()
            self.channel.invite_body(self)
            await self.arrival
        if self.size > limit or not self.complete:
            raise Rejected(413, f"the message is larger than {limit:,} bytes; see bounds.message_size")
        parts, self.parts = self.parts, []
        return b"".join(parts)

    def on_gone(self, callback: Callable[[], None]) -> None:
        """Call back if the client hangs up. The handler itself is never cancelled, since it may be in mid-commit."""
        self._on_gone = callback
        if self.gone:
            callback()

    def wake(self) -> None:
        if self.arrival:
            self.arrival.set_result(None)
            self.arrival = None

    def leave(self) -> None:
        self.gone = True
        self.wake()
        if self._on_gone:
            self._on_gone()


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] = JSON) -> Response:
    return Response(status, msgspec.json.encode(value), headers)
