"""What one server shows of itself: on each link, and to a client that has no link yet."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Struct

from sayso_adapters.mcp.exchange import Profile
from sayso_adapters.mcp.listeners import Listeners
from sayso_adapters.mcp.upstream.dialer import Dialer
from sayso_adapters.mcp.upstream.health import Health
from sayso_adapters.mcp.upstream.lease import Lease
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.transport import Trouble

_MAX_VIEWS = 256
_FRESH_SECONDS = 2.0
_BURST_SECONDS = 0.02


class View(Struct, frozen=True):
    tools: tuple[str, ...]
    greeting: bytes


class Views:
    """A server may differ by a client's capabilities and folder, so its last first impression is kept for each."""

    def __init__(
        self,
        name: str,
        dialer: Dialer,
        health: Health,
        listeners: Listeners,
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self._name, self._dialer, self._health, self._listeners, self._spawn = name, dialer, health, listeners, spawn
        self._known: dict[tuple[bytes, str | None], View] = {}

    def known(self, profile: Profile, cwd: str | None) -> View | None:
        return self._known.get((profile.capabilities, cwd))

    async def read_first(self, lease: Lease, link: Link, greeting: bytes) -> None:
        lease.view = await self._dialer.read_tools(link, whole=lease.whole)
        lease.listed = time.monotonic()
        self._known[lease.profile.capabilities, lease.cwd] = View(lease.view, greeting)
        if len(self._known) > _MAX_VIEWS:
            del self._known[next(iter(self._known))]

    def changed(self, lease: Lease) -> None:
        """The server has said that its tools changed. Calls on the link wait until they have been read again."""
        lease.stale = True
        self._refresh(lease)

    def poll(self, lease: Lease) -> "asyncio.Task[None] | None":
        """Many servers change their tools without saying so."""
        if lease.view is not None and time.monotonic() - lease.listed > _FRESH_SECONDS:
            self._refresh(lease)
        return lease.refreshing

    def _refresh(self, lease: Lease) -> None:
        if not (lease.refreshing or lease.released):
            lease.refreshing = self._spawn(self._read_again(lease))

    async def _read_again(self, lease: Lease) -> None:
        try:
            link = await asyncio.shield(lease.opening)
            while True:
                if said := lease.stale:
                    await asyncio.sleep(_BURST_SECONDS)
                lease.stale, lease.unsure, lease.listed = False, lease.unsure or said, time.monotonic()
                lease.view = await self._dialer.read_tools(link, whole=lease.whole)
                lease.unsure = False
                if lease.whole and (old := self.known(lease.profile, lease.cwd)):
                    self._known[lease.profile.capabilities, lease.cwd] = View(lease.view, old.greeting)
                self._listeners.announce_tools(
                    None if lease.whole else lease.key.scope, said_by=self._name if said else None
                )
                if not lease.stale:
                    return
        except Trouble as trouble:
            if not (lease.released or (lease.link and lease.link.ending)):
                self._health.note(trouble)
        finally:
            lease.refreshing = None
