"""The tools that a client is shown: the contracts and pinned tools that its agent may call, and its servers list."""

import asyncio
from contextlib import suppress

from sayso.broker import Broker
from sayso.catalog import Catalog
from sayso_adapters.mcp import eras, wire
from sayso_adapters.mcp.door.contracts import definition
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream.server import Server
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_audit.store import StoreUnavailable

_REREAD_SECONDS = 0.02
_MAX_CACHED = 4096


class ToolLists:
    def __init__(self, broker: Broker, servers: Servers) -> None:
        self._broker, self._servers = broker, servers
        self._catalog: Catalog | None = None
        self._names: dict[str, list[str]] = {}
        self._texts: dict[object, bytes] = {}

    async def learn(self, exchange: Exchange) -> None:
        """Some servers list other tools for other capabilities or folders. Ask those not yet asked for the like."""
        servers, names = self._servers, self._servers.in_scope(exchange)
        await servers.briefly_await(exchange, [name for name in names if name in self._broker.catalog.unseen])
        running = [servers.running[name] for name in names if name in servers.running]
        leases = [(server, server.lease_of(exchange)) for server in running]
        if reading := [task for server, lease in leases if lease and (task := server.views.poll(lease))]:
            await asyncio.wait(reading, timeout=_REREAD_SECONDS)  # A client hears of what takes longer.
        strangers = [
            server.name for server in running if server.health.tried.is_set() and server.view(exchange) is None
        ]
        for server in running:
            if not server.health.tried.is_set():
                server.linger(self._learn_later(server, exchange))
        await servers.open(strangers, exchange)
        if self._broker.catalog.contracts and not exchange.client.server:
            with suppress(StoreUnavailable):  # No call can be made either.
                await self._broker.showings.show(
                    exchange.client.agent, exchange.home[2], self._broker.catalog.contracts
                )

    def parts(self, exchange: Exchange) -> tuple[bytes, ...]:
        """The contracts' definitions and each server's, as the inside of a JSON array."""
        if (catalog := self._broker.catalog) is not self._catalog or len(self._texts) > _MAX_CACHED:
            self._catalog, self._names, self._texts = catalog, {}, {}
            for name in catalog.pins:
                self._names.setdefault(name.partition(".")[0], []).append(name)
        client = exchange.client
        parts = [self._contracts(catalog, exchange)] if catalog.contracts and not client.server else []
        for server in self._servers.in_scope(exchange):
            view = self._servers.running[server].view(exchange)
            key = (server, client.agent, client.server, exchange.profile.modern, view)
            if key not in self._texts:
                offered = catalog.offered(client.agent)
                names = self._names.get(server, ()) if view is None else (f"{server}.{own}" for own in view)
                self._texts[key] = b",".join(self._text(catalog, name, exchange) for name in names if name in offered)
            parts.append(self._texts[key])
        return tuple(filter(None, parts))

    async def _learn_later(self, server: Server, exchange: Exchange) -> None:
        """A server that is still starting is listed from its pins, and may have other tools for this client."""
        await server.health.tried.wait()
        if self._broker.sessions.in_use(exchange.home) and server.view(exchange) is None:
            await self._servers.open([server.name], exchange)

    def _contracts(self, catalog: Catalog, exchange: Exchange) -> bytes:
        agent = exchange.client.agent
        majors = self._broker.showings.to_show(agent, exchange.home[2], catalog.contracts)
        if (key := (agent, majors.hash)) not in self._texts:
            picked = (catalog.contracts.pick(name, agent, None, major) for name, major in majors.by_name.items())
            shown = (one for one in picked if one and one.served and catalog.offers(agent, catalog.tool_of(one)))
            self._texts[key] = b",".join(self._broker.redactor.for_agent(definition(one)) for one in shown)
        return self._texts[key]

    def _text(self, catalog: Catalog, name: str, exchange: Exchange) -> bytes:
        text = eras.tool_for(exchange.profile, self._broker.redactor.for_agent(catalog.pins[name].pinned.text))
        if exchange.client.server:
            return text
        return wire.encode((wire.members(text) or {}) | {"name": wire.raw(catalog.exposed[name])})
