"""One configured server: its links, shared as the config says, and its health."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from sayso.broker import Broker, TooManyTools
from sayso.config.settings import ServerSettings
from sayso.sessions import SessionKey
from sayso_adapters.mcp import wire
from sayso_adapters.mcp.upstream.greeting import greet, listing
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.transport import Lost, NotSent, Transport, Trouble
from sayso_audit.store import StoreUnavailable

log = logging.getLogger("sayso")

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0
_SPARE = "spare"  # The link that was opened to read the tools. The first caller that it suits takes it over.
_EVERYONE = "all"


class Lease:
    """A link, open or opening, and who is using it."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.link: Link | None = None
        self.opening: asyncio.Task[Link]
        self.users = 0
        self.served = False  # The server may hold state that a client counts on.
        self.released = False


class Server:
    def __init__(
        self,
        name: str,
        settings: ServerSettings,
        lacking: str | None,
        broker: Broker,
        connect: Callable[[ServerSettings], Transport],
    ) -> None:
        self.name, self.settings, self.lacking = name, settings, lacking
        self.trouble: Trouble | None = None  # Why the last attempt to reach it failed, if it did.
        self.last_error: str | None = None
        self.began = time.monotonic()
        self.tried = asyncio.Event()
        self._broker, self._connect = broker, connect
        self._leases: dict[Hashable, Lease] = {}
        self._draining: set[Lease] = set()
        self._reset: OrderedDict[Hashable, None] = OrderedDict()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stale: set[Link] = set()
        self._may_be_modern = True
        self._start_seconds = 5.0
        self._retry_at, self._pause = 0.0, _FIRST_RETRY_SECONDS
        self._before: Server | None = None
        self._first_look = self._spawn(self._look())

    def succeed(self, before: "Server") -> None:
        """Take the place of this server as it was configured before."""
        self._before, self._reset = before, before._reset

    @property
    def state(self) -> str:
        return "starting" if not self.tried.is_set() else "down" if self.trouble else "up"

    @property
    def links(self) -> int:
        return len(self._leases) + len(self._draining)

    @property
    def finished(self) -> bool:
        return not self.links and not self._tasks

    def key_for(self, session: SessionKey) -> Hashable:
        share = self.settings.share
        return session if share == "session" else _EVERYONE if share == "all" else ("agent", session[0])

    def acquire(self, key: Hashable, modern: bool) -> Lease:
        """The lease for a key, to be given back with `done`. Raises `NotSent` while the server is resting."""
        if (lease := self._leases.get(key)) is None:
            # A session's own link speaks its client's era where the server can.
            modern = modern and self._may_be_modern and self.settings.share == "session"
            spare = self._leases.get(_SPARE)
            if spare and (not modern or (spare.link and spare.link.modern)):
                lease = self._leases[key] = self._leases.pop(_SPARE)
                lease.key = key
            else:
                lease = self._open(key, modern, spare)
        lease.users += 1
        return lease

    def done(self, lease: Lease) -> None:
        lease.users -= 1
        if lease.released and not lease.users:
            self._spawn(self._close(lease))

    def was_reset(self, key: Hashable) -> bool:
        """Whether state that this key's client counts on was lost. It is told once."""
        return self._reset.pop(key, True) is None

    def release(self, which: Callable[[Any], bool], *, tell: bool) -> None:
        for lease in [lease for key, lease in self._leases.items() if which(key)]:
            self._release(lease, tell=tell)

    def release_key(self, key: Hashable, *, tell: bool) -> None:
        if lease := self._leases.get(key):
            self._release(lease, tell=tell)

    def retire(self) -> None:
        """Take no more calls, and close each link when its calls are over."""
        self._first_look.cancel()
        self.release(lambda _: True, tell=True)

    async def close(self) -> None:
        self.retire()
        for lease in self._draining:
            if lease.link:
                lease.link.ended(Lost("Sayso is stopping"))
        while self._tasks or self._draining:
            await asyncio.sleep(0.01)

    def note(self, trouble: Trouble) -> None:
        text = self._broker.redactor.text(trouble.in_full)
        if text != self.last_error:
            log.error('server "%s": %s', self.name, text)
        self.last_error = text

    async def _look(self) -> None:
        """Start the server and read its tools, trying until that has worked once."""
        while True:
            try:
                lease = next(iter(self._leases.values()), None) or self._open(_SPARE, False, None)
                await asyncio.shield(lease.opening)
                return
            except Trouble:
                await asyncio.sleep(max(self._retry_at - time.monotonic(), 0.05))

    def _open(self, key: Hashable, modern: bool, replaced: Lease | None) -> Lease:
        if self.trouble and time.monotonic() < self._retry_at:
            raise NotSent(str(self.trouble))
        if (
            self.settings.command
            and not replaced
            and len(self._leases) >= self._broker.config.settings.bounds.processes
        ):
            idle = [lease for lease in self._leases.values() if lease.link and not lease.users]
            if not idle:
                raise NotSent(f"all {len(self._leases)} of its processes are busy; see bounds.processes")
            replaced = min(idle, key=lambda lease: lease.link.used if lease.link else 0)
        lease = self._leases[key] = Lease(key)
        closing = self._release(replaced, tell=True) if replaced else None
        lease.opening = self._spawn(self._greet(lease, modern, closing))
        return lease

    async def _greet(self, lease: Lease, modern: bool, after: "asyncio.Task[None] | None") -> Link:
        try:
            if after:  # A server that can run only once must be gone first.
                await asyncio.shield(after)
            while self._before and any(not old.users for old in self._before._draining):
                await asyncio.sleep(0.01)
            self._before = None
            if self.lacking:
                raise NotSent(f"the variable {self.lacking} is not set")
            try:
                link = await self._dial(lease, modern)
            except Trouble:
                if not modern or self.trouble or lease.released:
                    raise
                link = await self._dial(lease, modern=False)  # The probe may be what it died of.
            self._may_be_modern &= link.modern or not modern
            await self._read_tools(
                link, whole=self.settings.share == "all" or lease.key == _SPARE or self.state != "up"
            )
        except Trouble as trouble:
            self._fail(lease, trouble)
            raise NotSent(str(trouble)) from None
        if self.trouble:
            log.info('server "%s" is up', self.name)
        self.trouble, self._pause = None, _FIRST_RETRY_SECONDS
        self.tried.set()
        link.on_end = lambda: self._ended(lease)
        if link.ending:
            self._ended(lease)
        return link

    async def _dial(self, lease: Lease, modern: bool) -> Link:
        if lease.link:
            await lease.link.transport.close()
        began = time.monotonic()
        link = lease.link = Link(
            self._connect(self.settings), self._notified, lambda data: self._broker.redactor.for_agent(data)
        )
        await link.transport.open(link)
        await greet(link, 2 * self._start_seconds + 3 if modern else None)
        self._start_seconds = self._start_seconds if modern else time.monotonic() - began
        return link

    async def _read_tools(self, link: Link, *, whole: bool) -> None:
        items = await listing(link, "tools/list", "tools", self._broker.config.settings.bounds.tools)
        named = [bytes(item) for item in items if wire.value((wire.members(item) or {}).get("name"), str)]
        if len(named) < len(items):
            log.warning('server "%s": tools without a name are left out: %d', self.name, len(items) - len(named))
        try:
            await self._broker.observe(self.name, named, whole=whole)
        except (TooManyTools, StoreUnavailable, RecursionError, ValueError) as error:
            raise NotSent(f"its tools cannot be pinned: {error}") from None

    def _notified(self, link: Link, message: wire.Message) -> None:
        if message.method == "notifications/tools/list_changed" and link.version and link not in self._stale:
            self._stale.add(link)
            self._spawn(self._refresh(link))

    async def _refresh(self, link: Link) -> None:
        try:
            await asyncio.sleep(0.02)  # Changes come in bursts.
            self._stale.discard(link)
            await self._read_tools(link, whole=self.settings.share == "all")
        except Trouble as trouble:
            if not link.ending:
                self.note(trouble)

    def _fail(self, lease: Lease, trouble: Trouble) -> None:
        if not lease.released:
            self.note(trouble)
            self.trouble, self._retry_at = trouble, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LAST_RETRY_SECONDS)
            self.tried.set()
            self._release(lease, tell=False)

    def _ended(self, lease: Lease) -> None:
        if not lease.released and lease.link and lease.link.ending:
            self.note(lease.link.ending)
            self._release(lease, tell=True)

    def _release(self, lease: Lease, *, tell: bool) -> "asyncio.Task[None] | None":
        del self._leases[lease.key]
        lease.released = True
        self._draining.add(lease)
        if tell and lease.served and self.settings.share == "session":
            self._reset[lease.key] = None
            if len(self._reset) > self._broker.config.settings.bounds.sessions:
                self._reset.popitem(last=False)
        return None if lease.users else self._spawn(self._close(lease))

    async def _close(self, lease: Lease) -> None:
        while not lease.opening.done():
            if lease.link:
                lease.link.ended(Lost("it was stopped"))
            await asyncio.wait([lease.opening], timeout=0.05)
        if lease.link:
            await lease.link.transport.close()
            lease.link.ended(Lost("it was stopped"))
        self._draining.discard(lease)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Trouble):
            log.error('server "%s": a fault in Sayso', self.name, exc_info=error)
