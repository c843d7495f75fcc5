"""One connection to a server: its era, and the requests under way on it.

Ids and progress tokens are our own, so that clients who share a link can never be taken for each other.
"""

import asyncio
import itertools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.framing import Oversize
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Transport, Trouble
from sayso_adapters.mcp.wire import Members, Message, RpcError

_REPLY_ID = re.compile(rb'^\s*\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"id"\s*:\s*(\d{1,18})\s*,\s*"(?!method)')
_TRAILING_ID = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$')
_NO_HEADERS: Mapping[str, str] = {}


class Cancelled(Exception):
    """The caller left, and the server has been told."""


class _Pending(Struct):
    answer: asyncio.Future[Message]
    exchange: Exchange | None
    timeout: float
    timer: asyncio.TimerHandle


class Link:
    """`notified` hears the server's notifications that belong to no call; `mask` hides credentials from clients."""

    def __init__(
        self, transport: Transport, notified: Callable[["Link", Message], None], mask: Callable[[bytes], bytes]
    ) -> None:
        self.transport = transport
        self.version: str | None = None
        self.modern = False
        self.capabilities: Members = {}
        self.ending: Trouble | None = None
        self.on_end: Callable[[], None] = lambda: None
        self.used = time.monotonic()
        self._notified, self._mask = notified, mask
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}

    async def request(
        self,
        method: str,
        params: Mapping[str, Any],
        timeout: float,
        meta: Mapping[str, Any] | None = None,
        exchange: Exchange | None = None,
        headers: Mapping[str, str] = _NO_HEADERS,
    ) -> Message:
        """The server's response. `timeout` bounds its silence: progress starts it anew."""
        if self.ending:
            raise NotSent(str(self.ending), self.ending.detail)
        id, meta = next(self._ids), dict(meta or ())
        if "progressToken" in meta:
            meta["progressToken"] = id
        if self.modern:
            meta = {protocol.CAPABILITIES: {}, protocol.CLIENT_INFO: protocol.IDENTITY, **meta}
            meta[protocol.VERSION] = self.version
        data = wire.request(id, method, {**params, "_meta": meta} if meta else params)
        self.transport.send(data, id, self._headers(method, params, headers))
        pending = _Pending(
            self._loop.create_future(), exchange, timeout, self._loop.call_later(timeout, self._late, id)
        )
        self._pending[id] = pending
        if exchange:
            exchange.on_gone = lambda: self._give_up(id, Cancelled())
        try:
            return await pending.answer
        finally:
            pending.timer.cancel()
            self._pending.pop(id, None)
            self.used = time.monotonic()

    def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        self._post(wire.request(None, method, params))

    def received(self, data: bytes | Oversize, during: int | None = None) -> None:
        if isinstance(data, Oversize):
            self._unreadable(data.edges, during, "its answer was larger than bounds.message_size")
            return
        try:
            message = wire.parse(data)
        except RpcError as error:
            # Many servers print other things on their output. Only what looks like an answer fails a call.
            self._unreadable(data[:256] + data[-256:], None, f"its answer was {error}")
            return
        if message.method is None:
            id = wire.value(message.id, int)
            pending = self._pending.get(id) if id is not None and during in (None, id) else None
            if pending and not pending.answer.done():
                if message.result is not None or message.error is not None:
                    pending.answer.set_result(message)
                elif message.jsonrpc:
                    pending.answer.set_exception(Lost("its answer had neither a result nor an error"))
        elif message.id:
            self._asked(message)
        elif message.method == "notifications/progress":
            self._progress(message.params or {})
        else:
            self._notified(self, message)

    def awaits(self, id: int) -> bool:
        return id in self._pending and not self._pending[id].answer.done()

    def failed(self, id: int, trouble: Exception) -> None:
        if self.awaits(id):
            self._pending[id].answer.set_exception(trouble)
        if isinstance(trouble, Expired) and not self.ending:
            self.ending = trouble  # The other requests under way will each meet their own fate.
            self.on_end()

    def ended(self, trouble: Trouble) -> None:
        for id in self._pending:
            self.failed(id, Lost(str(trouble), trouble.detail))
        if not self.ending:
            self.ending = trouble
            self.on_end()

    def _headers(self, method: str, params: Mapping[str, Any], more: Mapping[str, str]) -> Mapping[str, str]:
        headers = {"MCP-Protocol-Version": self.version} if self.version else {}
        if self.modern and method:
            headers |= {"Mcp-Method": method, **more}
            if key := protocol.NAMED_BY.get(method):
                headers["Mcp-Name"] = protocol.to_header(params[key])
        return headers

    def _post(self, data: bytes) -> None:
        try:
            if not self.ending:
                self.transport.send(data, None, self._headers("", {}, _NO_HEADERS))
        except NotSent:
            pass  # Nothing waits on a notification or a response.

    def _asked(self, message: Message) -> None:
        refusal = RpcError(protocol.METHOD_NOT_FOUND, "this client does not take that request")
        self._post(wire.result(message.id, b"{}") if message.method == "ping" else wire.error(message.id, refusal.body))

    def _progress(self, params: Members) -> None:
        id = wire.value(params.get("progressToken"), int) or 0
        if (pending := self._pending.get(id)) and pending.exchange and "progressToken" in pending.exchange.meta:
            pending.timer.cancel()
            pending.timer = self._loop.call_later(pending.timeout, self._late, id)
            params["progressToken"] = pending.exchange.meta["progressToken"]
            pending.exchange.send(self._mask(wire.request(None, "notifications/progress", params)))

    def _late(self, id: int) -> None:
        if self.awaits(id):
            self._give_up(id, Lost(f"it did not answer within {self._pending[id].timeout:g} s"))

    def _give_up(self, id: int, why: Exception) -> None:
        if self.awaits(id):
            self.failed(id, why)
            if not (self.transport.abandon(id) and self.modern) and self.version:
                self.notify("notifications/cancelled", {"requestId": id})

    def _unreadable(self, edges: bytes, during: int | None, why: str) -> None:
        if during is None and (found := _REPLY_ID.search(edges) or _TRAILING_ID.search(edges)):
            during = int(found[1]) if b'"jsonrpc"' in edges and b'"method"' not in edges[:64] else None
        if during is not None:
            self.failed(during, Lost(why))
