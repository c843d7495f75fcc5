"""How Sayso introduces itself: as the server, on an endpoint for one, and otherwise as all of them together."""

from sayso.broker import Broker
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.wire import Members

_CHANGING = {"listChanged": True}
# Servers come and go with a reload, so the endpoint for all of them offers what any might.
_EVERYTHING = {
    "tools": _CHANGING,
    "prompts": _CHANGING,
    "resources": _CHANGING | {"subscribe": True},
    "logging": {},
    "completions": {},
}


async def introduction(broker: Broker, servers: Servers, exchange: Exchange) -> Members:
    """`capabilities`, `serverInfo` and perhaps `instructions`."""
    names, own = servers.in_scope(exchange), exchange.client.server
    await servers.briefly_await(exchange, [name for name in names if name not in broker.greetings])
    if own and own not in broker.greetings and exchange.client.cwd and servers.failures(exchange):
        await servers.open([own], exchange)  # It may start only in this client's folder.
    greetings = {
        name: wire.members(broker.greetings[name].encode()) or {} for name in names if name in broker.greetings
    }
    for name in greetings.keys() & servers.running.keys():
        if known := servers.running[name].known(exchange):  # As it was to the last client like this one.
            greetings[name] = wire.members(known.greeting) or {}
    ours = {"capabilities": wire.raw(_EVERYTHING), "serverInfo": wire.raw(protocol.IDENTITY)}
    if own in greetings:
        capabilities = wire.members(greetings[own].get("capabilities")) or {}
        if "tools" in capabilities:  # The policy can change the list even if the server cannot.
            capabilities["tools"] = wire.raw({**(wire.members(capabilities["tools"]) or {}), **_CHANGING})
        return ours | greetings[own] | {"capabilities": wire.raw(capabilities)}
    offered = {broker.catalog.tools[name].server for name in broker.catalog.offered(exchange.client.agent)}
    texts = {name: wire.value(greetings[name].get("instructions"), str) for name in greetings if name in offered}
    sections = [text if len(names) == 1 else _section(name, text, broker) for name, text in texts.items() if text]
    return ours | ({"instructions": wire.raw("\n\n".join(sections))} if sections else {})


def _section(server: str, text: str, broker: Broker) -> str:
    prefix = broker.catalog.prefixes.get(server)
    note = f' (its tools and prompts start with "{prefix}")' if prefix else ""
    return f'# The server "{server}"{note}\n\n{text}'
