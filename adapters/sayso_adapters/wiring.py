"""Joining the core to its doors, targets and store."""

import asyncio
import gc
import logging
import signal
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
from sayso_adapters.http.access import screen
from sayso_adapters.http.listener import Listener, bind
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.door.streamable import StreamableDoor
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_audit.sqlite import SqliteStore
from sayso_audit.store import StoreUnavailable
from sayso_policies.lint import may_name

log = logging.getLogger("sayso")

_FIRST_CHECK_SECONDS = 8.0
_LOOK_SECONDS = 30.0
_DRAIN_SECONDS = 5.0
_FLUSH_SECONDS = 3.0


async def serve(config: Config, opened: Callable[[Broker], None], ready: Callable[[str], None]) -> None:
    """Run a broker until SIGTERM or SIGINT. `ready` is told its address once it takes calls."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    state = StateDir(config.state_dir)
    async with AsyncExitStack() as stack:
        stack.enter_context(state.owned(patience=1.0))
        sock = stack.enter_context(bind(*config.settings.address))
        broker = await stack.enter_async_context(_broker(config, state))
        opened(broker)
        tracer = _tracer(broker, stack)
        servers = Servers(broker, tracer)
        stack.push_async_callback(servers.close)
        # A server that has never been seen gets a moment to answer, if conditions are to be checked against it.
        patterns = [pattern for rule in config.policy.rules if rule.when for pattern in rule.tools]
        named = [name for name in broker.catalog.unseen if any(may_name(pattern, name) for pattern in patterns)]
        await servers.first_look(named, _FIRST_CHECK_SECONDS)
        if broker.catalog.errors:  # The pins may only be older than the rules.
            await servers.first_look(config.settings.servers, _FIRST_CHECK_SECONDS)
        await broker.start()

        pipeline = Pipeline(broker, broker.journal, broker.sessions, broker.repeats, servers, tracer)
        mcp, admin = StreamableDoor(broker, Door(broker, pipeline, servers, tracer), servers), Admin(broker, servers)
        routes = {"mcp": mcp.handle, "admin": admin.handle, "healthz": admin.healthy, "readyz": admin.ready}
        listener = Listener(routes, lambda request: screen(request, broker))
        await listener.start(sock)
        chores = [
            asyncio.create_task(upkeep.forever(c))
            for c in (
                partial(upkeep.reload_on_save, broker),
                partial(upkeep.tidy, broker),
                mcp.keep_alive,
                listener.drop_stalled,
            )
        ]
        gc.freeze()  # What was loaded stays, so the collector need not walk it again and again.
        gc.set_threshold(20_000)
        state.announce(url := _url(sock))
        ready(url)
        await stopping.wait()

        for chore in chores:
            chore.cancel()
        listener.stop_accepting()
        mcp.end_listening()
        await broker.journal.idle(_DRAIN_SECONDS)
        await servers.close()
        await listener.close(_DRAIN_SECONDS)
        with suppress(StoreUnavailable):
            await broker.journal.stop()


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
