"""Joining the core to its doors, targets and store."""

import asyncio
import gc
import logging
import socket
import threading
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from sayso import upkeep
from sayso.broker import Broker
from sayso.config.load import Config
from sayso.pins import Pins
from sayso.pipeline import Pipeline
from sayso.ports import Tracer
from sayso.state import StateDir
from sayso_adapters import telemetry
from sayso_adapters.admin.routes import Admin
from sayso_adapters.handlers.dispatch import Dispatch
from sayso_adapters.http.access import screen
from sayso_adapters.http.listener import Listener, ListenError, bind
from sayso_adapters.lifetime import Lifetime, PrivateSocket
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.door.relays import Relays
from sayso_adapters.mcp.door.streamable import StreamableDoor
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.rest.door import RestDoor
from sayso_audit.sqlite import SqliteStore
from sayso_audit.store import StoreUnavailable
from sayso_policies.lint import may_name

log = logging.getLogger("sayso")

_FIRST_CHECK_SECONDS = 8.0
_LOOK_SECONDS = 30.0
_LAST_ANSWERS_SECONDS = 5.0
_FLUSH_SECONDS = 3.0


async def serve(config: Config, opened: Callable[[Broker], None], ready: Callable[[str], None]) -> None:
    """Run a broker until its lifetime is over. `ready` is told its address once it takes calls."""
    lifetime, state = Lifetime(config.background), StateDir(config.state_dir)
    async with AsyncExitStack() as stack:
        stack.enter_context(state.owned(patience=1.0))
        sock = stack.enter_context(_bind(config))
        broker = await stack.enter_async_context(_broker(config, state))
        opened(broker)
        tracer = _tracer(broker, stack)
        servers = Servers(broker, tracer)
        stack.push_async_callback(servers.close)
        await _start(broker, servers)

        handlers = Dispatch(broker, servers, tracer)
        pipeline = Pipeline(broker, broker.journal, servers, handlers, tracer)
        rest = RestDoor(broker, pipeline, tracer)
        door, admin = Door(broker, pipeline, servers, tracer), Admin(broker, servers, lifetime.over.set)
        mcp, relays = StreamableDoor(broker, door), Relays(broker, door, lifetime.yields)
        routes = {
            "mcp": mcp.handle,
            "tools": rest.handle,
            "openapi.json": rest.describe,
            "admin": admin.handle,
            "healthz": admin.healthy,
            "readyz": admin.ready,
        }
        listener, private = (
            Listener(routes, lambda request: screen(request, broker)),
            PrivateSocket(str(config.path), relays.accept),
        )
        await listener.start(sock)
        await private.open()
        stack.callback(private.close)
        chores = (
            partial(upkeep.reload_on_save, broker),
            partial(upkeep.tidy, broker),
            partial(lifetime.leave_when_idle, broker, lambda: bool(relays.attached) or mcp.used or rest.used),
            mcp.keep_alive,
            listener.drop_stalled,
            private.keep,
        )
        tasks = [asyncio.create_task(upkeep.forever(chore)) for chore in chores]
        gc.freeze()  # What was loaded stays, so the collector need not walk it again and again.
        gc.set_threshold(3000, 3, 3)
        state.announce(url := _url(sock))
        ready(url)
        await lifetime.over.wait()

        for task in tasks:
            task.cancel()
        relays.draining = True
        listener.stop_accepting()
        door.end_listening()
        handlers.drain()
        await broker.journal.idle(lifetime.patience)
        pipeline.stop_waiting()
        await asyncio.gather(servers.close(), handlers.close())
        await asyncio.gather(listener.close(_LAST_ANSWERS_SECONDS), relays.close())
        await broker.journal.idle(1)
        with suppress(StoreUnavailable):
            await broker.journal.stop()


async def _start(broker: Broker, servers: Servers) -> None:
    """Put the policy in force, once the servers that its conditions are to be checked against have had a moment."""
    config = broker.config
    patterns = [pattern for rule in config.policy.rules if rule.when for pattern in rule.tools]
    named = [name for name in broker.catalog.unseen if any(may_name(pattern, name) for pattern in patterns)]
    await servers.first_look(named, _FIRST_CHECK_SECONDS)
    if broker.catalog.errors:  # The pins may only be older than the rules.
        await servers.first_look(config.settings.servers, _FIRST_CHECK_SECONDS)
    await broker.start()


def _bind(config: Config) -> socket.socket:
    try:
        return bind(*config.settings.address)
    except ListenError as error:
        if not config.background:
            raise
        log.warning("%s; relays do not need it, so a free port is taken", str(error).partition(";")[0])
        return bind("127.0.0.1", 0)


async def look(config: Config, names: Collection[str], state: StateDir | None) -> Pins:
    """Start these servers just to read their tools. With no `state`, nothing is kept of it."""
    with TemporaryDirectory() as scratch:
        async with _broker(config, state or StateDir(Path(scratch))) as broker:
            servers = Servers(broker, only=names)
            try:
                await servers.first_look(names, _FIRST_CHECK_SECONDS)
                await servers.first_look(set(names) - broker.pins.keys(), _LOOK_SECONDS)
                for server in servers.running.values():
                    if server.state == "starting":
                        log.error('server "%s": it has not answered in time', server.name)
            finally:
                await servers.close()
            return broker.pins


async def accept(config: Config, tools: Mapping[str, str]) -> None:
    """Accept changed definitions while no broker runs. The caller owns the state folder."""
    async with _broker(config, StateDir(config.state_dir)) as broker:
        await broker.accept(tools, "operator")


@asynccontextmanager
async def _broker(config: Config, state: StateDir) -> AsyncIterator[Broker]:
    store = SqliteStore(state.log)
    try:
        yield await Broker.open(config, state, store)
    finally:
        await store.close()


def _tracer(broker: Broker, stack: AsyncExitStack) -> Tracer | None:
    if not telemetry.wanted(broker.config.settings.tracing):
        return None
    from sayso_adapters.telemetry.tracing import OtelTracer

    tracer = OtelTracer(broker.config.settings.tracing, lambda text: broker.redactor.text(text))

    def flush() -> None:
        thread = threading.Thread(target=tracer.close, daemon=True)  # A dead collector must not hold up the exit.
        thread.start()
        thread.join(_FLUSH_SECONDS)

    stack.callback(flush)
    return tracer


def _url(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
