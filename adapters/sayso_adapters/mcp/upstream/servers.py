"""The configured servers: the pipeline's target, and the way to them for requests that are no calls."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sayso.broker import Broker
from sayso.config.settings import ServerSettings
from sayso.ports import CANCELLED, CANCELLED_UNSENT, Caller, Refusal, Result, Tracer
from sayso.sessions import SessionKey
from sayso_adapters.mcp import spans
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.listeners import Listeners, Scope
from sayso_adapters.mcp.upstream import relay
from sayso_adapters.mcp.upstream.children import Children
from sayso_adapters.mcp.upstream.dialer import Dialer
from sayso_adapters.mcp.upstream.greeting import START_SECONDS
from sayso_adapters.mcp.upstream.lease import Lease
from sayso_adapters.mcp.upstream.link import Cancelled, Link
from sayso_adapters.mcp.upstream.server import Server
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Trouble
from sayso_adapters.mcp.wire import Members, Message
from sayso_policies.values import Call

if TYPE_CHECKING:
    from aiohttp import ClientSession

_T = TypeVar("_T")
_ALONE_SECONDS, _AMONG_OTHERS_SECONDS, _SLUGGISH_SECONDS = 30.0, 5.0, 0.5
_RESET = 'Note from Sayso: the server "{}" was restarted before this call, and has lost what it kept from earlier ones.'


class Servers:
    """With `only`, no other server is started."""

    def __init__(self, broker: Broker, tracer: Tracer | None = None, only: Iterable[str] | None = None) -> None:
        self.running: dict[str, Server] = {}
        self.listeners = Listeners()
        self.listeners.on_open = self._client_listens
        self._broker, self._tracer = broker, tracer
        self._only = None if only is None else set(only)
        self._retiring: list[Server] = []
        self._children = Children()
        self._http: ClientSession | None = None
        self._closed = False
        broker.listeners.append(self._follow_config)
        broker.sessions.on_end.append(lambda key: self.disconnect(key, tell=key[2] is not None))
        self._follow_config()

    async def invoke(self, call: Call, caller: Caller) -> Result:
        exchange = caller if isinstance(caller, Exchange) else Exchange.standing_in(call, caller)
        name, method, params = relay.request_of(call, exchange)
        try:
            return await _past_expiry(lambda: self._invoke(name, method, params, call, exchange))
        except Cancelled:
            return CANCELLED
        except NotSent as trouble:
            return Refusal("UNAVAILABLE", unavailable(name, trouble), "upstream").result()
        except Lost as trouble:
            return Refusal("OUTCOME_UNKNOWN", f'The call went to "{name}", but {trouble}.', "upstream").result()

    async def forward(self, name: str, method: str, params: Mapping[str, Any], exchange: Exchange) -> Message:
        """A request that reads a list or the like, and so needs no decision. Raises `Trouble`."""
        return await _past_expiry(lambda: self._forward(name, method, params, exchange))

    @asynccontextmanager
    async def leased(self, name: str, exchange: Exchange) -> AsyncIterator[tuple[Lease, Link]]:
        server = self._server(name)
        lease = server.acquire(exchange)
        try:
            link = await asyncio.shield(lease.opening)
            await lease.prepare(link, exchange, for_call=False)
            yield lease, link
        finally:
            server.done(lease, exchange)

    async def locate(self, server: str) -> str | None:
        await self.first_look([server], START_SECONDS)
        if server in self._broker.pins or server not in self.running:
            return None
        return unavailable(server, self.running[server].health.trouble or "it is still starting")

    async def first_look(self, names: Iterable[str], seconds: float) -> None:
        """Wait for these servers to answer or fail, but no longer than `seconds` from when each was started."""
        for health in [self.running[name].health for name in names if name in self.running]:
            if not health.tried.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(health.tried.wait(), health.began + seconds - time.monotonic())

    def in_scope(self, exchange: Exchange) -> list[str]:
        return [
            name
            for name in self._broker.catalog.prefixes
            if exchange.client.server in (None, name) and name in self.running
        ]

    async def briefly_await(self, exchange: Exchange, names: Collection[str]) -> None:
        """Give servers that have never answered time to start, and less of it if that holds up others."""
        if names:
            await self.first_look(names, _AMONG_OTHERS_SECONDS)
            others = any(name in self._broker.greetings for name in self.in_scope(exchange))
            await self.first_look(() if others else names, _ALONE_SECONDS)

    async def each(self, exchange: Exchange, method: str, work: Mapping[str, Coroutine[Any, Any, _T]]) -> dict[str, _T]:
        """The results of asking several servers at once, without those that keep the others waiting."""
        tasks = {name: self._server(name).spawn(job) for name, job in work.items()}
        sluggish, began = {name: self.running[name].health.sluggish for name in tasks}, time.monotonic()
        patience = _AMONG_OTHERS_SECONDS if len(self.in_scope(exchange)) > 1 else _ALONE_SECONDS
        if prompt := [task for name, task in tasks.items() if method not in sluggish[name]]:
            await asyncio.wait(prompt, timeout=patience)
        if late := [task for task in tasks.values() if not task.done() and task not in prompt]:
            await asyncio.wait(late, timeout=_SLUGGISH_SECONDS)

        def ended(slow: set[str], _: object) -> None:
            if time.monotonic() - began < patience:
                slow.discard(method)

        for name, task in tasks.items():
            if task.done():
                sluggish[name].discard(method)
            else:
                sluggish[name].add(method)
                task.add_done_callback(partial(ended, sluggish[name]))
        return {name: task.result() for name, task in tasks.items() if task.done()}

    async def open(self, names: Iterable[str], exchange: Exchange) -> None:
        """Open this client's links to these servers, without waiting long for any."""

        async def one(name: str) -> None:
            with suppress(Trouble):
                async with self.leased(name, exchange):
                    await asyncio.sleep(0)

        await self.each(exchange, "tools/list", {name: one(name) for name in names})

    def failures(self, exchange: Exchange) -> list[str]:
        """Why those of this client's servers that are down are down. It is for people, not for the model."""
        causes = {name: self.running[name].failure(exchange) for name in self.in_scope(exchange)}
        return [f'server "{name}": {cause}' for name, cause in causes.items() if cause]

    def tell(self, home: SessionKey, method: str, params: Members | None) -> None:
        """Pass a legacy client's notification to the servers that are its own."""
        for _, lease in self._own(home):
            if lease.link and lease.opening.done() and not lease.link.modern:
                lease.link.notify(method, params)

    def update_subscriptions(self, names: Iterable[str], exchange: Exchange) -> None:
        """Let open links drop the subscriptions that nobody wants any more."""
        for server in (self.running[name] for name in names if name in self.running):
            if (lease := server.lease_of(exchange)) and lease.subscriptions:
                server.spawn(lease.subscriptions.update())

    def disconnect(self, home: SessionKey, *, tell: bool = False) -> None:
        """Close a session's own links."""
        for server, lease in self._own(home):
            server.release(lease, tell=tell)

    def homes(self, agent: str, connection: str) -> set[SessionKey]:
        """The sessions, of whichever subject, whose links are those of one connection."""
        scopes = {lease.key.scope for server in self.running.values() for lease in server.leases}
        return {scope for scope in scopes if isinstance(scope, tuple) and scope[::2] == (agent, connection)}

    async def close(self) -> None:
        self._closed = True
        servers, self.running = [*self.running.values(), *self._retiring], {}
        await asyncio.gather(*(server.close() for server in servers))
        if self._http:
            await self._http.close()
        self._children.close()

    async def _invoke(self, name: str, method: str, params: dict[str, Any], call: Call, exchange: Exchange) -> Result:
        server, pin = self._server(name), self._broker.catalog.pins.get(call.tool)
        lease = server.acquire(exchange)
        try:
            link = lease.opening.result() if lease.opening.done() else await asyncio.shield(lease.opening)
            await lease.prepare(link, exchange, for_call=True)
            if exchange.gone:
                return CANCELLED_UNSENT
            now = self._broker.catalog.pins.get(call.tool)
            if now and now.changed and not (pin and pin.changed):
                raise NotSent("it has just changed this tool's definition, so the call will need approval")
            marked = link.modern and server.settings.url and now and b"x-mcp-header" in now.pinned.text
            headers = relay.param_headers(now.pinned.table("inputSchema"), call.args) if marked and now else {}
            lease.served = link.transport.stateful
            return await self._send(server, link, method, params, exchange, headers)
        except Lost as trouble:
            if lease.link and lease.link.ending:
                server.was_reset(exchange.home)  # This answer says so.
            else:
                server.health.note(trouble)
            raise
        finally:
            server.done(lease, exchange)

    async def _send(
        self,
        server: Server,
        link: Link,
        method: str,
        params: dict[str, Any],
        exchange: Exchange,
        headers: dict[str, str],
    ) -> Result:
        async def converse(meta: Mapping[str, Any]) -> tuple[Message, Result]:
            reset = method == "tools/call" and server.was_reset(exchange.home)
            response = await relay.converse(
                server.name, link, method, params, server.settings.timeout, meta, exchange, headers
            )
            structured = response.result.get("structuredContent") if response.result else None
            notice = _RESET.format(server.name) if reset else None
            return response, relay.result_of(
                server.name, relay.for_client(method, response, link, exchange), structured, notice
            )

        meta = relay.meta_of(exchange, link)
        if self._tracer is None:
            return (await converse(meta))[1]
        name, attributes = spans.describe(method, params.get("name", params.get("uri")), link.version)
        attributes |= {**link.transport.attributes, "sayso.call.id": exchange.call_id or ""}
        with self._tracer.span(name, attributes, "client") as span:
            response, result = await converse(meta | span.carrier())
            span.annotate({"jsonrpc.request.id": bytes(response.id).decode()})
            spans.conclude(span, result)
            return result

    async def _forward(self, name: str, method: str, params: Mapping[str, Any], exchange: Exchange) -> Message:
        async with self.leased(name, exchange) as (_, link):
            timeout = min(self._server(name).settings.timeout, START_SECONDS)
            response = await link.request(method, params, timeout, relay.meta_of(exchange, link), exchange)
            return relay.for_client(method, response, link, exchange)

    def _server(self, name: str) -> Server:
        if (server := self.running.get(name)) is None:
            raise NotSent("Sayso is stopping" if self._closed else "it is no longer configured")
        return server

    def _own(self, home: Scope) -> list[tuple[Server, Lease]]:
        return [(server, lease) for server in self.running.values() for lease in server.leases_of(home)]

    def _client_listens(self, home: Scope) -> None:
        for _, lease in self._own(home):
            lease.arrived()

    def _follow_config(self) -> None:
        if self._closed:
            return
        broker = self._broker
        wanted = {n: s for n, s in broker.config.settings.servers.items() if self._only is None or n in self._only}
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
                dialer = Dialer(name, settings, broker, self._children, self._pool)
                self.running[name] = Server(name, settings, broker, self.listeners, dialer)
                if name in retired:
                    self.running[name].succeed(retired[name])
        self.listeners.announce_tools()

    def _pool(self) -> "ClientSession":
        from sayso_adapters.http.client import connection_pool

        self._http = self._http or connection_pool()
        return self._http


async def _past_expiry(request: Callable[[], Awaitable[_T]]) -> _T:
    try:
        return await request()
    except Expired:  # The server turned it away unread, so it can go once more on a new session.
        return await request()


def unavailable(name: str, why: Trouble | str) -> str:
    return f'The server "{name}" is not available: {why}.'


def _connection(settings: ServerSettings) -> dict[str, Any]:
    """The settings that a running server cannot take a change of."""
    return settings.model_dump(exclude={"prefix", "timeout", "strict"})
