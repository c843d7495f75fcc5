"""One configured server: its links, shared as the config says."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, Literal

from sayso.broker import Broker
from sayso.config.settings import ServerSettings
from sayso_adapters.mcp import protocol
from sayso_adapters.mcp.exchange import Exchange, Profile, profile_of
from sayso_adapters.mcp.listeners import Listeners, Scope
from sayso_adapters.mcp.upstream.dialer import Dialer
from sayso_adapters.mcp.upstream.health import Health
from sayso_adapters.mcp.upstream.lease import SPARE, Key, Lease
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.subscriptions import Subscriptions
from sayso_adapters.mcp.upstream.transport import Lost, NotSent, Trouble
from sayso_adapters.mcp.upstream.views import View, Views

log = logging.getLogger("sayso")

_PLAIN = profile_of(protocol.LEGACY[-1])
# A shared link cannot speak for one client. It leaves out roots, which would be one client's for all.
_SHARED = profile_of(protocol.LEGACY[-1], b'{"elicitation":{"form":{},"url":{}},"sampling":{}}')


class Server:
    def __init__(
        self, name: str, settings: ServerSettings, broker: Broker, listeners: Listeners, dialer: Dialer
    ) -> None:
        self.name, self.settings, self.listeners = name, settings, listeners
        self.health = Health(name, lambda text: broker.redactor.text(text))
        self._broker, self._dialer = broker, dialer
        self._leases: dict[Key, Lease] = {}
        self._variants: set[frozenset[str]] = set()
        self._draining: set[Lease] = set()
        self.views = Views(name, dialer, self.health, listeners, self.spawn)
        self._reset: OrderedDict[Scope, None] = OrderedDict()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waits: set[asyncio.Task[Any]] = set()
        self._before: Server | None = None
        self._retired = False
        self._looking = self.linger(self._look(0))

    @property
    def links(self) -> int:
        return len(self._leases) + len(self._draining)

    @property
    def state(self) -> Literal["starting", "up", "down"]:
        if any(lease.view is not None for lease in self._leases.values()):  # Though it may fail in some folder.
            return "up"
        return "starting" if not self.health.tried.is_set() else "down" if self.health.trouble else "up"

    @property
    def finished(self) -> bool:
        return not self.links and not self._tasks

    def succeed(self, before: "Server") -> None:
        """Take the place of this server as it was configured before."""
        self._before, self._reset = before, before._reset
        for lease in before._draining:
            self.linger(self._revive(lease.key, lease.profile, lease.cwd, 0.1))

    def lease_of(self, exchange: Exchange) -> Lease | None:
        return self._leases.get(self._key(exchange))

    def failure(self, exchange: Exchange) -> str | None:
        """Why it does not start for this client. Until it has started for one like it, the first look stands in."""
        if (lease := self.lease_of(exchange)) and lease.view is not None:
            return None
        return self.health.failure(self._cwd(exchange)) or (None if self.known(exchange) else self.health.failure(None))

    def view(self, exchange: Exchange) -> tuple[str, ...] | None:
        """The tools that the server lists for this client, if that is known without asking."""
        lease = self.lease_of(exchange)
        if lease and lease.view is not None:
            return lease.view
        known = self.known(exchange)
        return known.tools if known else None

    def known(self, exchange: Exchange) -> View | None:
        return self.views.known(self._profile(exchange), self._cwd(exchange))

    def acquire(self, exchange: Exchange) -> Lease:
        """The client's lease, to be given back with `done`. Raises `NotSent` while the server is resting."""
        if (lease := self._leases.get(key := self._key(exchange))) is None:
            profile, cwd, spare = self._profile(exchange), self._cwd(exchange), self._leases.get(SPARE)
            modern = exchange.profile.modern and (self.settings.share == "session" or bool(self.settings.url))
            if spare and self._suits(spare, profile, cwd, modern):
                lease = self._leases[key] = self._leases.pop(SPARE)
                lease.key = key
            else:
                lease = self._open(key, profile, cwd, modern, spare)
                if isinstance(key.variant, frozenset) and self._leases[Key(key.scope)].served:
                    self._reset[key.scope] = None  # The session's second process has none of the first one's state.
        lease.callers.append(exchange)
        lease.arrived()
        return lease

    def done(self, lease: Lease, exchange: Exchange) -> None:
        lease.left(exchange)
        if lease.released and not lease.callers:
            self.spawn(self._close(lease))

    def was_reset(self, scope: Scope) -> bool:
        """Whether state that this session counts on was lost. It is told once."""
        return bool(self._reset) and self._reset.pop(scope, True) is None

    @property
    def leases(self) -> Iterable[Lease]:
        return self._leases.values()

    def leases_of(self, scope: Scope) -> list[Lease]:
        keys = (Key(scope, variant) for variant in (None, *self._variants))
        return [self._leases[key] for key in keys if key in self._leases]

    def release(self, lease: Lease, *, tell: bool) -> "asyncio.Task[None] | None":
        """Close a link when its calls are over."""
        del self._leases[lease.key]
        lease.released = True
        self._draining.add(lease)
        if tell and lease.served and lease.private:
            self._reset[lease.key.scope] = None
            if len(self._reset) > self._broker.config.settings.bounds.sessions:
                self._reset.popitem(last=False)
        return None if lease.callers else self.spawn(self._close(lease))

    def retry(self) -> None:
        """Try a server that is down now, whatever its pause."""
        self.health.end_rests()
        self._dialer.forget_token()
        self._looking.cancel()
        self._looking = self.linger(self._look(0))

    def retire(self) -> None:
        self._retired = True
        for task in self._waits:
            task.cancel()
        for lease in list(self._leases.values()):
            self.release(lease, tell=True)

    async def close(self) -> None:
        self.retire()
        while self._tasks or self._draining:
            for lease in self._draining:
                if lease.link:
                    lease.link.ended(Lost("Sayso is stopping"))
                lease.close()
                for exchange in lease.callers:
                    if exchange.asking and exchange.on_gone:  # Ends the wait, though the client has not left.
                        exchange.on_gone()
            await asyncio.sleep(0.01)

    def tools_changed(self, lease: Lease) -> None:
        self.views.changed(lease)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def linger(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """A task that mostly sleeps, and that retiring ends."""
        task = self.spawn(work)
        self._waits.add(task)
        task.add_done_callback(self._waits.discard)
        return task

    def _key(self, exchange: Exchange) -> Key:
        share, profile = self.settings.share, exchange.profile
        if share != "session":
            # A process is shared across eras. An HTTP server that has both is spoken to in each.
            modern = profile.modern == self._dialer.eras.get(profile.modern, True) if self.settings.url else None
            return Key(None if share == "all" else exchange.home[0], modern)
        lease = self._leases.get(key := Key(exchange.home))
        # A legacy link's capabilities are fixed, and a modern client's may grow with any request.
        if lease and not profile.questions <= lease.profile.questions and not (lease.link and lease.link.modern):
            self._variants.add(profile.questions)
            return Key(exchange.home, profile.questions)
        return key

    def _profile(self, exchange: Exchange) -> Profile:
        return exchange.profile if self.settings.share == "session" else _SHARED

    def _cwd(self, exchange: Exchange) -> str | None:
        settings = self.settings
        return (
            exchange.client.cwd if settings.command and settings.cwd is None and settings.share == "session" else None
        )

    def _suits(self, spare: Lease, profile: Profile, cwd: str | None, modern: bool) -> bool:
        eras = self._dialer.eras
        wanted = eras.get(True, True) if modern else not eras.get(False, True)
        has = spare.link.modern if spare.link and spare.opening.done() else bool(self.settings.url)
        same = (spare.profile.capabilities, spare.cwd) == (profile.capabilities, cwd)
        return same and has == wanted and (profile.modern or profile.version == spare.profile.version)

    async def _look(self, pause: float) -> None:
        """Start the server and read its tools, trying until some link to it is open."""
        await asyncio.sleep(pause)
        profile = _PLAIN if self.settings.share == "session" else _SHARED
        while not self.health.tried.is_set() or self.health.trouble or (pause and not self._leases):
            with suppress(Trouble):
                lease = self._leases.get(SPARE) or next(iter(self._leases.values()), None)
                lease = lease or self._open(SPARE, profile, None, bool(self.settings.url), None)
                await asyncio.shield(lease.opening)
                return
            await asyncio.sleep(max(self.health.rest(None), 0.05))

    async def _revive(self, key: Key, profile: Profile, cwd: str | None, pause: float) -> None:
        """Open a link again for as long as its clients have subscriptions on it."""
        while True:
            await asyncio.sleep(max(pause, self.health.rest(cwd)))
            if key in self._leases or not self.listeners.uris(self.name, key.scope):
                return
            with suppress(Trouble):
                await asyncio.shield(self._open(key, profile, cwd, profile.modern, self._leases.get(SPARE)).opening)
                return

    def _open(self, key: Key, profile: Profile, cwd: str | None, modern: bool, replaced: Lease | None) -> Lease:
        self.health.require_rested(cwd)
        most = self._broker.config.settings.bounds.processes
        if self.settings.command and not replaced and len(self._leases) >= most:
            if not (idle := [lease for lease in self._leases.values() if self._is_idle(lease)]):
                raise NotSent(f"all {len(self._leases)} of its processes are in use; see bounds.processes")
            replaced = min(idle, key=lambda lease: lease.used)
        lease = self._leases[key] = Lease(self, key, profile, cwd)
        # A server that can run only once must be gone first.
        closing = self.release(replaced, tell=True) if replaced else None
        lease.opening = self.spawn(self._greet(lease, modern, closing if self.settings.command else None))
        return lease

    def _is_idle(self, lease: Lease) -> bool:
        scope = lease.key.scope
        live = isinstance(scope, tuple) and self._broker.sessions.in_use(scope)
        return lease.opening.done() and not lease.callers and not live

    async def _greet(self, lease: Lease, modern: bool, after: "asyncio.Task[None] | None") -> Link:
        try:
            if after:
                await asyncio.shield(after)
            while self._before and any(not old.callers for old in self._before._draining):
                await asyncio.sleep(0.01)
            self._before = None
            link, greeting = await self._dialer.open(lease, modern)
            lease.subscriptions = Subscriptions(
                link, lambda: self.listeners.uris(self.name, lease.key.scope), lambda: self.tools_changed(lease)
            )
            renewing = self.spawn(lease.subscriptions.update())
            if link.modern:  # A legacy server's subscriptions may fail or hang without failing the link.
                await asyncio.wait([renewing])
            await self.views.read_first(lease, link, greeting)
            if lease.whole or self.name not in self._broker.greetings:
                await self._broker.greeted(self.name, greeting)
        except Trouble as trouble:
            if not lease.released:
                self.health.failed(lease.cwd, trouble)
                self.release(lease, tell=False)
                self._keep_looking(lease.cwd, self.health.rest(lease.cwd))
            raise NotSent(str(trouble)) from None
        self.health.started(lease.cwd)
        self.listeners.announce_tools(None if lease.whole else lease.key.scope)
        link.on_end = lambda: self._ended(lease, link)
        if link.ending:
            self._ended(lease, link)
        return link

    def _ended(self, lease: Lease, link: Link) -> None:
        if not lease.released and link.ending:
            pause = self.health.died(link.ending, time.monotonic() - lease.began)
            self.release(lease, tell=True)
            self.linger(self._revive(lease.key, lease.profile, lease.cwd, pause))
            if lease.whole or not lease.private:
                self._keep_looking(None, pause)

    def _keep_looking(self, cwd: str | None, pause: float) -> None:
        if cwd is None and self._looking.done() and not self._retired:
            self._looking = self.linger(self._look(pause))

    async def _close(self, lease: Lease) -> None:
        while not lease.opening.done():
            if lease.link:
                lease.link.ended(Lost("it was stopped"))
            await asyncio.wait([lease.opening], timeout=0.05)
        lease.close()
        if lease.link:
            await asyncio.sleep(0)  # Lets the end of its subscription go out first.
            await lease.link.transport.close()
            lease.link.ended(Lost("it was stopped"))
        self._draining.discard(lease)

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Trouble):
            log.error('server "%s": a fault in Sayso', self.name, exc_info=error)
