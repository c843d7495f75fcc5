"""A client and one of its requests: what the door hands to the servers' side."""

from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from sayso.ports import Caller
from sayso.sessions import SessionKey, session_key
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.wire import Answer, Members
from sayso_policies.values import Call

_TASKS = "io.modelcontextprotocol/tasks"


class Profile(Struct, frozen=True, cache_hash=True):
    """What a client has said of itself, as JSON text. `questions` are the methods that it can be asked."""

    version: str
    modern: bool
    capabilities: bytes
    questions: frozenset[str]
    info: bytes


@lru_cache(maxsize=256)
def profile_of(version: str, capabilities: bytes = b"{}", info: bytes | None = None) -> Profile:
    offered = without_tasks(wire.members(capabilities) or {})
    questions = frozenset(
        method for method, name in protocol.QUESTIONS.items() if offered.get(name, wire.NULL) != wire.NULL
    )
    text = wire.encode(dict(sorted(offered.items())))
    return Profile(version, version in protocol.MODERN, text, questions, info or wire.encode(protocol.IDENTITY))


def without_tasks(capabilities: Members) -> Members:
    """A task's result comes back by another request, past the pipeline, so neither side is told of them."""
    kept = {name: value for name, value in capabilities.items() if name != "tasks"}
    if (extensions := wire.members(kept.get("extensions"))) and extensions.pop(_TASKS, None):
        kept["extensions"] = wire.raw(extensions)
    return kept


class Client(Struct, frozen=True):
    """Who sent a request, as far as its transport tells. `server` is set on an endpoint for one server."""

    agent: str
    server: str | None
    connection: str | None  # Its MCP session, or its relay.
    profile: Profile
    headers: Mapping[str, str]
    cwd: str | None = None


class Unreachable(Exception):
    """A question did not get to the client, and may be put to it another way."""


class Exchange(Caller):
    """A request, or a stream that a client holds open. `params` and `meta` are as the client wrote them.

    `home` is the session that its servers' links belong to. `ask` puts a server's question to the client, by the
    server's name, the method and its parameters.
    """

    ask: Callable[["Exchange", str, str, Members], Awaitable[Answer]] | None = None
    level: str | None = None  # The least severe log messages that it takes.
    call_id: str | None = None
    asking = 0

    def __init__(
        self,
        client: Client,
        params: Members,
        meta: Members,
        send: Callable[[bytes], bool],
        subject: dict[str, Any],
        session: str | None,
        home: SessionKey,
    ) -> None:
        super().__init__(client.headers)
        self.client, self.profile, self.params, self.meta, self.send = client, client.profile, params, meta, send
        self.subject, self.session, self.home = subject, session, home

    @classmethod
    def standing_in(cls, call: Call, caller: Caller) -> "Exchange":
        """For a caller at another door, whose contract needs a server."""
        client = Client(call.agent, None, None, profile_of(protocol.LEGACY[-1]), caller.headers)
        exchange = cls._quiet(client, call.subject, call.session, session_key(call.agent, call.subject, call.session))
        caller.on_gone = exchange.leave
        return exchange

    def detached(self) -> "Exchange":
        """It has the same links to servers, but sends them nothing of this request, and takes no questions."""
        return self._quiet(self.client, self.subject, self.session, self.home)

    @classmethod
    def _quiet(cls, client: Client, subject: dict[str, Any], session: str | None, home: SessionKey) -> "Exchange":
        return cls(client, {"arguments": wire.NULL}, {}, lambda _: False, subject, session, home)

    def takes(self, level: str | None) -> bool:
        """A legacy client takes every log message until it sets a level, and a modern one none."""
        if self.level is None or level not in protocol.LEVELS:
            return self.level is not None or not self.profile.modern
        return protocol.LEVELS.index(level) >= protocol.LEVELS.index(self.level)


class Framing(Struct, frozen=True):
    """How a server framed a result's content."""

    error: int | None = None  # The code, if it is a JSON-RPC error and not a result.
    asked_by: str | None = None  # The server, if it is asking a modern client for input.
