"""The MCP door over the private socket, for `sayso stdio`: a greeting, then one message a line each way."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, cast

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sayso import __version__
from sayso.broker import Broker
from sayso.sessions import Session, SessionKey
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door import envelope
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.door.streams import BACKLOG_BYTES
from sayso_adapters.mcp.exchange import Client, Exchange, profile_of
from sayso_adapters.mcp.framing import Lines, Oversize
from sayso_adapters.mcp.wire import Members, RpcError
from sayso_adapters.relay import GOODBYE, NOTICE
from sayso_policies.conditions import suggest_or_list

log = logging.getLogger("sayso")

_MAX_REQUESTS, _MAX_HELD = 1024, 64
_RENEW_SECONDS = 3.0


class _Hello(Struct):
    """Fields that a newer relay adds are ignored, so that it can still ask this broker to yield."""

    version: str
    session: str
    cwd: str
    server: str | None = None
    agent: str | None = None
    key: str | None = None
    replay: list[str] = []  # The requests that set up its session with an earlier broker.


class Relays:
    """`yields` is asked whether the broker will make way for a newer version."""

    def __init__(self, broker: Broker, door: Door, yields: Callable[[], bool]) -> None:
        self.broker, self.door, self.yields = broker, door, yields
        self.attached: set[_Relay] = set()
        self.draining = False

    def accept(self) -> asyncio.Protocol:
        return _Relay(self)

    async def close(self) -> None:
        """Say goodbye once every request that was taken has its answer. A relay sends the others to the next broker."""
        if tasks := [task for relay in self.attached for task in relay.tasks]:
            await asyncio.wait(tasks, timeout=5)
        for relay in list(self.attached):
            relay.leave(clean=not relay.tasks)
        for _ in range(200):
            if self.attached:
                await asyncio.sleep(0.01)


class _Relay(asyncio.Protocol):
    def __init__(self, relays: Relays) -> None:
        self._relays, self._broker, self._door = relays, relays.broker, relays.door
        self._bounds = relays.broker.config.settings.bounds
        self._lines = Lines(self._bounds.message_size)
        self._client: Client | None = None
        self._held: dict[SessionKey, Session] = {}  # A relay that is attached keeps its sessions, and their servers.
        self._key: str | None = None
        self._standing = False
        self._renewing: list[asyncio.Task[None]] = []
        self._reported: list[str] = []
        self.tasks: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._relays.attached.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._relays.attached.discard(self)
        if self._client:
            self._door.goodbye(self._client.agent, self._client.connection or "")
        for session in self._held.values():
            self._broker.sessions.leave(session)

    def pause_writing(self) -> None:
        self._transport.pause_reading()  # A client that takes no answers gets to ask for no more.

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if self._transport.is_closing():
                return
            if isinstance(line, Oversize):
                text = f"the message is larger than {self._bounds.message_size:,} bytes; see bounds.message_size"
                self._write(
                    RpcError(protocol.INVALID_REQUEST, text).answer.to(Raw(wire.sniff_id(line.edges) or b"null"))
                )
            elif self._client is None:
                self._greeted(line)
            elif line.strip() and not (self._relays.draining and _is_request(line)):
                self._spawn(self._line(line))

    def leave(self, *, clean: bool) -> None:
        if clean:
            self._write(GOODBYE)
        self._transport.close()

    def _greeted(self, line: bytes) -> None:
        try:
            hello = msgspec.json.decode(line, type=_Hello)
            if self._relays.draining or (_order(hello.version) > _order(__version__) and self._relays.yields()):
                self._write(b'{"leaving":true}')
                self._transport.close()
                return
            agent = self._agent(hello)
        except (msgspec.DecodeError, ValueError) as error:
            self._write(wire.encode({"error": str(error)}))
            self._transport.close()
            return
        self._client = Client(agent, hello.server, hello.session, profile_of(protocol.UNSTATED), {}, hello.cwd)
        self._key = hello.key
        notices = [f"{problem}; the last good config is in force" for problem in self._broker.reload_problems]
        self._write(wire.encode({"version": __version__, "notices": notices}))
        for request in hello.replay:
            task = self._spawn(self._message(request.encode()))
            if wire.value(wire.at(request.encode(), "method"), str) == "resources/subscribe":
                self._renewing.append(task)

    def _agent(self, hello: _Hello) -> str:
        """Only this user can open the socket, and could as well read the keys. So a key is needed only to choose."""
        config = self._broker.config
        if hello.server is not None and hello.server not in config.settings.servers:
            raise ValueError(
                f'there is no server "{hello.server}"{suggest_or_list(hello.server, config.settings.servers)}'
            )
        holder = None if hello.key is None else self._broker.keys.agent(hello.key)
        if hello.key is not None and (holder is None or hello.agent not in (None, holder)):
            raise ValueError(f"SAYSO_KEY is not the key of {'that' if hello.agent else 'an'} agent")
        agent = holder or hello.agent or config.settings.anonymous
        if agent is None and len(config.agents) > 1:
            raise ValueError(f"say which agent this is, with --agent: {', '.join(config.agents)}")
        if agent is not None and agent not in config.agents:
            raise ValueError(f'there is no agent "{agent}"{suggest_or_list(agent, config.agents)}')
        return agent or next(iter(config.agents))

    async def _line(self, line: bytes) -> None:
        assert self._client
        if self._renewing:  # A call could set off an update that the server has not yet been asked for.
            await asyncio.wait(self._renewing, timeout=_RENEW_SECONDS)
            self._renewing = []
        try:
            if (batch := envelope.split(line, self._client.profile.version)) is None:
                answer = await self._message(line)
            else:
                answers = b",".join(filter(None, await asyncio.gather(*map(self._message, batch))))
                answer = answers and b"[%b]" % answers
        except RpcError as error:
            answer = error.answer.to(wire.NULL)
        if answer:
            self._write(answer)

    async def _message(self, data: bytes) -> bytes | None:
        assert self._client
        id, client = None, self._client
        try:
            message = envelope.read(data, self._bounds.json_depth)
            id = message.id if message.method and message.id else wire.NULL
            meta = envelope.check_shape(message)
            if not message.id or message.method is None:
                self._door.notified(message, client)
                return None
            if len(self.tasks) > _MAX_REQUESTS:
                raise RpcError(protocol.REFUSED, f"more than {_MAX_REQUESTS} requests are under way")
            if self._key is not None and self._broker.keys.agent(self._key) != client.agent:
                raise RpcError(protocol.REFUSED, "SAYSO_KEY is no longer this agent's key")
            if protocol.VERSION in meta:
                client = replace(client, profile=envelope.modern_profile(message, meta, None))
            elif message.method == "initialize":
                client = self._client = replace(client, profile=envelope.legacy_profile(message))
            exchange = self._exchange(client, message.params or {}, meta)
            answer = await self._door.answer(message, exchange)
        except RpcError as error:
            # The client waits by id, so even a message that cannot be read is answered under its own.
            return error.answer.to(id or Raw(wire.sniff_id(data[:256] + data[-256:]) or b"null"))
        except Exception:  # The boundary with the door.
            log.exception("a request failed inside Sayso")
            return RpcError(protocol.INTERNAL_ERROR, "Sayso failed; its output has the cause").answer.to(
                id or wire.NULL
            )
        if message.method in ("initialize", "server/discover", "tools/list"):
            self._report(self._door.failures(exchange))
        if message.method == "initialize" and not (self._standing or self._transport.is_closing()):
            self._standing = True
            self._spawn(self._door.stand(self._exchange(client, {}, {})))
        if answer is None and self._relays.draining and message.method in protocol.NAMED_BY:
            # Without an answer the relay would take the call for one that was never begun.
            answer = RpcError(protocol.REFUSED, "OUTCOME_UNKNOWN: Sayso stopped before this call was answered.").answer
        # The relay renews a subscription with the next broker, so its client must not hear that it ended.
        ended = message.method == "subscriptions/listen" and self._relays.draining
        return answer.to(message.id) if answer and not ended else None

    def _report(self, failures: list[str]) -> None:
        """To the client's log, where a server that it had launched itself would have said why it failed."""
        for failure in failures:
            if failure not in self._reported:
                self._write(NOTICE + failure.encode(errors="replace"))
        self._reported = failures

    def _exchange(self, client: Client, params: Members, meta: Members) -> Exchange:
        exchange = self._door.exchange(client, params, meta, self._notify)
        if exchange.home not in self._held and not self._transport.is_closing():
            self._held[exchange.home] = self._broker.sessions.enter(exchange.home)
            if len(self._held) > _MAX_HELD:
                self._broker.sessions.leave(self._held.pop(next(iter(self._held))))
        return exchange

    def _notify(self, message: bytes) -> bool:
        return self._transport.get_write_buffer_size() < BACKLOG_BYTES and self._write(message)

    def _write(self, message: bytes) -> bool:
        if self._transport.is_closing():
            return False
        self._transport.write(wire.one_line(message) + b"\n")
        return True

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[None]":
        task = asyncio.get_running_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


def _is_request(line: bytes) -> bool:
    fields = wire.members(line)
    return fields is None or {"id", "method"} <= fields.keys()


def _order(version: str) -> list[int]:
    return [int(part) if part.isdigit() else 0 for part in version.split(".")]
