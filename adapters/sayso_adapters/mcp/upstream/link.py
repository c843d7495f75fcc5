"""One connection to a server: its era, and the requests under way on it.

Ids and progress tokens are our own, so that clients who share a link can never be taken for each other.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Raw, Struct

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange, Profile
from sayso_adapters.mcp.framing import Oversize
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Transport, Trouble
from sayso_adapters.mcp.wire import Answer, Members, Message, RpcError

_NO_HEADERS: Mapping[str, str] = {}


class Cancelled(Exception):
    """The caller left, and the server has been told."""


class Ear(Protocol):
    def heard(self, message: Message, during: Exchange | None) -> None:
        """A server's own request or notification. `during` is the request that it belongs to, where that is known."""

    def given_up(self, exchange: Exchange) -> None:
        """The server may go on speaking of a request that nobody waits for."""


class _Pending(Struct):
    answer: asyncio.Future[Message]
    exchange: Exchange | None
    is_call: bool
    timeout: float
    timer: asyncio.TimerHandle


class Link:
    """It introduces itself as `profile`. `mask` hides credentials from clients."""

    def __init__(self, transport: Transport, profile: Profile, ear: Ear, mask: Callable[[bytes], bytes]) -> None:
        self.transport, self.profile = transport, profile
        self.version: str | None = None
        self.modern = False
        self.capabilities: Members = {}
        self.ending: Trouble | None = None
        self.on_end: Callable[[], None] = lambda: None
        self._ear, self._mask = ear, mask
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}

    @property
    def exchanges(self) -> list[Exchange]:
        """The clients' requests that the server is working on, oldest first."""
        return [pending.exchange for pending in self._pending.values() if pending.exchange]

    def offers(self, capability: str, feature: str | None = None) -> bool:
        found = self.capabilities.get(capability, wire.NULL)
        return found != wire.NULL if feature is None else wire.value(wire.at(found, feature), bool) is True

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
            profile = exchange.profile if exchange else self.profile
            meta[protocol.VERSION], meta[protocol.CAPABILITIES] = self.version, Raw(profile.capabilities)
            meta[protocol.CLIENT_INFO] = Raw(profile.info)
        data = wire.request(id, method, {**params, "_meta": meta} if meta else params)
        self.transport.send(data, id, self.headers(method, params, headers))
        timer = self._loop.call_later(timeout, self._late, id)
        pending = self._pending[id] = _Pending(
            self._loop.create_future(), exchange, method in protocol.NAMED_BY, timeout, timer
        )
        if exchange:
            exchange.on_gone = lambda: self._give_up(id, Cancelled())
        try:
            return await pending.answer
        except asyncio.CancelledError:
            self._call_off(id)
            raise
        finally:
            pending.timer.cancel()
            del self._pending[id]

    def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        self._post(wire.request(None, method, params))

    def respond(self, id: Raw, answer: Answer) -> None:
        self._post(answer.to(id))

    def headers(
        self, method: str = "", params: Mapping[str, Any] = _NO_HEADERS, more: Mapping[str, str] = _NO_HEADERS
    ) -> Mapping[str, str]:
        headers = {"MCP-Protocol-Version": self.version} if self.version else {}
        if self.modern and method:
            headers |= {"Mcp-Method": method, **more}
            if key := protocol.NAMED_BY.get(method):
                headers["Mcp-Name"] = protocol.to_header(params[key])
        return headers

    def received(self, data: bytes | Oversize, during: int | None = None) -> None:
        if isinstance(data, Oversize):
            self._unreadable(data.edges, during, "its answer was larger than bounds.message_size")
            return
        try:
            message = wire.parse(data)
        except RpcError as error:
            for part in wire.elements(data) or () if data.lstrip().startswith(b"[{") else ():
                self.received(bytes(part), during)  # 2025-03-26 allows a batch.
            # Many servers print other things on their output. Only what looks like an answer fails a call.
            self._unreadable(data[:256] + data[-256:], None, f"its answer was {error}")
            return
        # A finished call's content is masked as it is settled, and can be large. All else is masked here.
        pending = self._pending.get(wire.value(message.id, int) or 0) if message.method is None else None
        settled = pending and pending.is_call and "inputRequests" not in (message.result or ())
        if not settled and (masked := self._mask(data)) is not data:
            message = wire.parse(masked)
        if message.method is None:
            self._answered(message, during)
        elif message.method == "notifications/progress":
            self._progress(message.params or {})
        elif message.method == "ping" and message.id:
            self.respond(message.id, Answer(b"{}"))
        else:
            pending = self._pending.get(during or 0)
            self._ear.heard(message, pending.exchange if pending else None)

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

    def _answered(self, message: Message, during: int | None) -> None:
        id = wire.value(message.id, int)
        if id is not None and during in (None, id) and self.awaits(id):
            if message.result is not None or message.error is not None:
                self._pending[id].answer.set_result(message)
            elif message.jsonrpc:
                self.failed(id, Lost("its answer had neither a result nor an error"))

    def _post(self, data: bytes) -> None:
        try:
            if not self.ending:
                self.transport.send(data, None, self.headers())
        except NotSent:
            pass  # Nothing waits on a notification or a response.

    def _progress(self, params: Members) -> None:
        id = wire.value(params.get("progressToken"), int) or 0
        if (pending := self._pending.get(id)) and pending.exchange:
            self._renew(id)
            if token := pending.exchange.meta.get("progressToken"):
                pending.exchange.send(wire.request(None, "notifications/progress", params | {"progressToken": token}))

    def _renew(self, id: int) -> None:
        pending = self._pending[id]
        pending.timer.cancel()
        pending.timer = self._loop.call_later(pending.timeout, self._late, id)

    def _late(self, id: int) -> None:
        if self.awaits(id):
            if (exchange := self._pending[id].exchange) and exchange.asking:  # It is the server that waits.
                self._renew(id)
            else:
                self._give_up(id, Lost(f"it did not answer within {self._pending[id].timeout:g} s"))

    def _give_up(self, id: int, why: Exception) -> None:
        if self.awaits(id):
            self.failed(id, why)
            self._call_off(id)

    def _call_off(self, id: int) -> None:
        if exchange := self._pending[id].exchange:
            self._ear.given_up(exchange)
        if not (self.transport.abandon(id) and self.modern) and self.version:
            self.notify("notifications/cancelled", {"requestId": id})

    def _unreadable(self, edges: bytes, during: int | None, why: str) -> None:
        if during is None and b'"method"' not in edges[:64]:
            during = wire.value(Raw(wire.sniff_id(edges) or b"null"), int)
        if during is not None:
            self.failed(during, Lost(why))
