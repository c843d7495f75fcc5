"""The configured servers, as the pipeline's target."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sayso.broker import Broker
from sayso.config.settings import ServerSettings
from sayso.pipeline import CANCELLED, CANCELLED_UNSENT
from sayso.ports import Caller, Refusal, Result, Tracer
from sayso.sessions import SessionKey, session_key
from sayso_adapters.mcp import spans
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream import relay
from sayso_adapters.mcp.upstream.children import Children
from sayso_adapters.mcp.upstream.greeting import START_SECONDS
from sayso_adapters.mcp.upstream.link import Cancelled, Link
from sayso_adapters.mcp.upstream.server import Server
from sayso_adapters.mcp.upstream.stdio import Stdio
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Transport
from sayso_policies.values import Call

if TYPE_CHECKING:
    from aiohttp import ClientSession

_RESET = 'Note from Sayso: the server "{}" was restarted before this call, and has lost what it kept from earlier ones.'


class Servers:
    """With `only`, no other server is started."""

    def __init__(self, broker: Broker, tracer: Tracer | None = None, only: Iterable[str] | None = None) -> None:
        self.running: dict[str, Server] = {}
        self._broker, self._tracer = broker, tracer
        self._only = None if only is None else set(only)
        self._retiring: list[Server] = []
        self._children = Children()
        self._pool: ClientSession | None = None
        self._closed = False
        broker.listeners.append(self._follow_config)
        broker.sessions.on_end.append(self._session_left_memory)
        self._follow_config()

    async def invoke(self, call: Call, caller: Caller) -> Result:
        exchange = caller if isinstance(caller, Exchange) else Exchange({}, {}, False, lambda _: None, {})
        name = call.tool.partition(".")[0]
        try:
            try:
                return await self._invoke(name, call, exchange)
            except Expired:  # The server turned the call away unread, so it can go once more on a new session.
                return await self._invoke(name, call, exchange)
        except Cancelled:
            return CANCELLED
        except NotSent as trouble:
            return Refusal("UNAVAILABLE", f'The server "{name}" is not available: {trouble}.', "upstream").result()
        except Lost as trouble:
            return Refusal("OUTCOME_UNKNOWN", f'The call went to "{name}", but {trouble}.', "upstream").result()

    async def locate(self, server: str) -> str | None:
        await self.first_look([server], START_SECONDS)
        if server in self._broker.pins or server not in self.running:
            return None
        return f'The server "{server}" is not available: {self.running[server].trouble or "it is still starting"}.'

    async def first_look(self, names: Iterable[str], seconds: float) -> None:
        """Wait for these servers to answer or fail, but no longer than `seconds` from when each was started."""
        for server in [self.running[name] for name in names if name in self.running]:
            if not server.tried.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(server.tried.wait(), server.began + seconds - time.monotonic())

    def disconnect(self, agent: str, session: str) -> None:
        """Close the links of a session whose client has said that it is done."""
        for server in self.running.values():
            if server.settings.share == "session":
                server.release(lambda key: key[0] == agent and key[2:] == (session,), tell=False)

    async def close(self) -> None:
        self._closed = True
        servers, self.running = [*self.running.values(), *self._retiring], {}
        await asyncio.gather(*(server.close() for server in servers))
        if self._pool:
            await self._pool.close()
        self._children.close()

    async def _invoke(self, name: str, call: Call, exchange: Exchange) -> Result:
        if (server := self.running.get(name)) is None:
            raise NotSent("Sayso is stopping" if self._closed else "it is no longer configured")
        key = server.key_for(session_key(call.agent, call.subject, call.session))
        pin = self._broker.catalog.pins.get(call.tool)
        lease = server.acquire(key, exchange.modern)
        try:
            link = lease.opening.result() if lease.opening.done() else await asyncio.shield(lease.opening)
            if exchange.gone:
                return CANCELLED_UNSENT
            now = self._broker.catalog.pins.get(call.tool)
            if now and now.changed and not (pin and pin.changed):
                raise NotSent("it has just changed this tool, so the call must be decided again")
            marked = link.modern and server.settings.url and now and b"x-mcp-header" in now.pinned.text
            headers = relay.param_headers(now.pinned.table("inputSchema"), call.args) if marked and now else {}
            lease.served = link.transport.stateful
            notice = _RESET.format(name) if server.was_reset(key) else None
            return await self._send(link, server.settings.timeout, call, exchange, headers, notice)
        except Lost as trouble:
            if not (lease.link and lease.link.ending):
                server.note(trouble)
            else:
                server.was_reset(key)  # This answer says so.
            raise
        finally:
            server.done(lease)

    async def _send(
        self, link: Link, timeout: float, call: Call, exchange: Exchange, headers: dict[str, str], notice: str | None
    ) -> Result:
        params, meta = relay.call_params(call, exchange), relay.call_meta(exchange, link.modern)
        if self._tracer is None:
            return relay.result_of(
                await link.request("tools/call", params, timeout, meta, exchange, headers), exchange, notice
            )
        name, attributes = spans.describe("tools/call", params["name"], link.version)
        with self._tracer.span(
            name, {**attributes, **link.transport.attributes, "sayso.call.id": call.id}, "client"
        ) as span:
            response = await link.request("tools/call", params, timeout, meta | span.carrier(), exchange, headers)
            result = relay.result_of(response, exchange, notice)
            span.annotate({"jsonrpc.request.id": bytes(response.id).decode()})
            spans.conclude(span, result)
            return result

    def _follow_config(self) -> None:
        if self._closed:
            return
        config = self._broker.config
        wanted = {n: s for n, s in config.settings.servers.items() if self._only is None or n in self._only}
        retired: dict[str, Server] = {}
        for name, server in list(self.running.items()):
            if name in wanted and _connection(wanted[name]) == _connection(server.settings):
                server.settings = wanted[name]
            else:
                retired[name] = self.running.pop(name)
                server.retire()
        self._retiring = [*(old for old in self._retiring if not old.finished), *retired.values()]
        for name, settings in wanted.items():
            if name not in self.running:
                self.running[name] = Server(name, settings, config.lacking.get(name), self._broker, self._transport)
                if name in retired:
                    self.running[name].succeed(retired[name])

    def _transport(self, settings: ServerSettings) -> Transport:
        config = self._broker.config
        limit = config.settings.bounds.message_size
        if not settings.url:
            return Stdio(settings, config.path, self._children, limit)
        from sayso_adapters.mcp.upstream.streamable import Streamable, connection_pool

        self._pool = self._pool or connection_pool()
        return Streamable(settings, self._pool, limit)

    def _session_left_memory(self, key: SessionKey) -> None:
        for server in self.running.values():
            server.release_key(key, tell=key[2] is not None)


def _connection(settings: ServerSettings) -> dict[str, Any]:
    """The settings that a running server cannot take a change of."""
    return settings.model_dump(exclude={"prefix", "timeout"})
