"""Prompts and resources: the servers' lists as one, and which server a name or a URI belongs to."""

import base64
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from sayso.broker import Broker
from sayso.catalog import exposed_names
from sayso_adapters.mcp import eras, protocol, wire
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.upstream.transport import Trouble
from sayso_adapters.mcp.wire import Members, Message, RpcError

_ALIAS = "sayso://"  # Before SERVER/URI, where two servers list one URI.
_REMEMBERED = 20_000  # Names of one kind, for each server.
_PAGES_TO_SEARCH = 20


class _List(Struct, frozen=True):
    capability: str
    call: str  # What an agent must be able to call to be shown it.
    key: str
    named_by: str


PROMPTS, RESOURCES, TEMPLATES = "prompts/list", "resources/list", "resources/templates/list"
LISTS = {
    PROMPTS: _List("prompts", "prompt", "prompts", "name"),
    RESOURCES: _List("resources", "resource", "resources", "uri"),
    TEMPLATES: _List("resources", "resource", "resourceTemplates", "uriTemplate"),
}


class Directory:
    """Lists are read afresh from each client's own links. What they named is remembered only to route by."""

    def __init__(self, broker: Broker, servers: Servers) -> None:
        self._broker, self._servers = broker, servers
        self._known: dict[tuple[str, str], set[str]] = {}

    def may(self, exchange: Exchange, call: str, server: str) -> bool:
        return f"{call}:{server}" in self._broker.catalog.offered(exchange.client.agent)

    def may_read_all(self, exchange: Exchange, server: str) -> bool:
        policy, tool = self._broker.config.policy, self._broker.catalog.resolve(f"resource:{server}")
        agent = policy.agents.get(exchange.client.agent)
        return bool(agent and tool and (agent.watch or policy.verdicts(agent, tool) == ["allow"]))

    async def page(self, method: str, exchange: Exchange) -> Message:
        """The next page of each server that has one."""
        kind, server = LISTS[method], exchange.client.server
        params = {key: value for key, value in exchange.params.items() if key == "cursor" and value != wire.NULL}
        if server and self.may(exchange, kind.call, server):
            return await self._servers.forward(server, method, params, exchange)
        cursors: Mapping[str, Raw | None] = dict.fromkeys(await self._offering(kind.capability, exchange))
        if params:
            cursors = {name: cursor for name, cursor in _cursors(params["cursor"]).items() if name in cursors}
        pages = await self._read(
            method, {name: c for name, c in cursors.items() if self.may(exchange, kind.call, name)}, exchange
        )
        prompts = self._prompt_names() if method == PROMPTS else {}
        items = [self._shown(method, name, item, prompts) for name, (page, _) in pages.items() for item in page]
        result = {kind.key: wire.raw(items)}
        if more := {name: cursor for name, (_, cursor) in pages.items() if cursor}:
            result["nextCursor"] = wire.raw(base64.urlsafe_b64encode(wire.encode(more)).decode())
        return Message(result=eras.result_for(exchange.profile, method, result))

    async def prompt(self, name: str, exchange: Exchange) -> tuple[str, str]:
        """A prompt's server, or an empty name, and what that server calls it."""
        if exchange.client.server:
            return exchange.client.server, name
        servers = await self._offering("prompts", exchange)
        if name not in self._prompt_names().values():
            await self._search(PROMPTS, servers, exchange)
        for full, exposed in self._prompt_names().items():
            if exposed == name:
                return full.partition(".")[::2]
        prefixes = self._broker.catalog.prefixes
        owners = [server for server in servers if server in prefixes and name.startswith(prefixes[server])]
        return (owners[0], name.removeprefix(prefixes[owners[0]])) if len(owners) == 1 else ("", name)

    async def resource(self, uri: str, exchange: Exchange) -> list[tuple[str, str]]:
        """The servers to try for a URI or a template, each with how it spells it."""
        if exchange.client.server:
            return [(exchange.client.server, uri)]
        servers = await self._offering("resources", exchange)
        owner, _, own = uri.removeprefix(_ALIAS).partition("/")
        if uri.startswith(_ALIAS) and owner in servers:
            return [(owner, own)]
        if len(servers) > 1 and not self._claimants(uri, servers):
            await self._search(RESOURCES, servers, exchange)
            await self._search(TEMPLATES, servers, exchange)
        # A tool's result may link to a resource that no list has, and then each server is tried.
        allowed = [server for server in servers if self.may(exchange, "resource", server)]
        return [(server, uri) for server in self._claimants(uri, servers) or allowed or servers]

    async def _offering(self, capability: str, exchange: Exchange) -> list[str]:
        names, greetings = self._servers.in_scope(exchange), self._broker.greetings
        await self._servers.briefly_await(exchange, [name for name in names if name not in greetings])
        return [name for name in names if wire.at(greetings.get(name, "{}").encode(), "capabilities", capability)]

    async def _read(
        self, method: str, cursors: Mapping[str, Raw | None], exchange: Exchange
    ) -> dict[str, tuple[list[Raw], Raw | None]]:
        async def one(server: str, cursor: Raw | None) -> tuple[list[Raw], Raw | None]:
            result: Members = {}
            with suppress(Trouble):  # One server's failure hides no other's list.
                result = (
                    await self._servers.forward(server, method, {"cursor": cursor} if cursor else {}, exchange)
                ).result or {}
            items = wire.elements(result.get(LISTS[method].key)) or []
            known = self._known.setdefault((method, server), set())
            if len(known) > _REMEMBERED:
                known.clear()
            known.update(filter(None, (_name(method, item) for item in items)))
            return items, result["nextCursor"] if wire.value(result.get("nextCursor"), str) else None

        return await self._servers.each(
            exchange, method, {server: one(server, cursor) for server, cursor in cursors.items()}
        )

    async def _search(self, method: str, servers: list[str], exchange: Exchange) -> None:
        cursors: Mapping[str, Raw | None] = dict.fromkeys(servers)
        for _ in range(_PAGES_TO_SEARCH):
            if not cursors:
                return
            cursors = {
                name: cursor for name, (_, cursor) in (await self._read(method, cursors, exchange)).items() if cursor
            }

    def _claimants(self, uri: str, servers: list[str]) -> list[str]:
        for method in (RESOURCES, TEMPLATES):
            if listing := [server for server in servers if uri in self._known.get((method, server), ())]:
                return listing[:1]
        stems = ((t.partition("{")[0], server) for server in servers for t in self._known.get((TEMPLATES, server), ()))
        fitting = sorted((pair for pair in stems if uri.startswith(pair[0])), key=lambda pair: -len(pair[0]))
        return list(dict.fromkeys(server for _, server in fitting))

    def _prompt_names(self) -> dict[str, str]:
        prefixes = self._broker.catalog.prefixes
        return exposed_names((f"{s}.{name}" for s in prefixes for name in self._known.get((PROMPTS, s), ())), prefixes)

    def _shown(self, method: str, server: str, item: Raw, prompts: Mapping[str, str]) -> object:
        name = shown = _name(method, item)
        if method == PROMPTS:
            shown = prompts.get(f"{server}.{name}", name)
        elif server != next(
            (s for s in self._broker.catalog.prefixes if name in self._known.get((method, s), ())), server
        ):
            shown = f"{_ALIAS}{server}/{name}"
        return item if shown == name else (wire.members(item) or {}) | {LISTS[method].named_by: wire.raw(shown)}


def _name(method: str, item: Raw) -> str | None:
    return wire.value(wire.at(item, LISTS[method].named_by), str)


def _cursors(cursor: Raw) -> Members:
    with suppress(ValueError, msgspec.DecodeError):
        if cursors := wire.members(base64.urlsafe_b64decode(wire.value(cursor, str) or "")):
            return cursors
    raise RpcError(protocol.INVALID_PARAMS, "this is not a cursor that Sayso gave")
