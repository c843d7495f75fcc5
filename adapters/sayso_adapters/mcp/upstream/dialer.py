"""Opening a link to one server: which transport, which era, and what it offers."""

import asyncio
import importlib
import json
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sayso.broker import Broker, TooManyTools
from sayso.config.settings import ServerSettings
from sayso_adapters.mcp import wire
from sayso_adapters.mcp.upstream.children import Children
from sayso_adapters.mcp.upstream.greeting import START_SECONDS, greet, listing
from sayso_adapters.mcp.upstream.lease import Lease
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.oauth import Login, OAuthTokens
from sayso_adapters.mcp.upstream.stdio import Stdio
from sayso_adapters.mcp.upstream.transport import NotSent, Transport, Trouble, WrongTransport
from sayso_audit.store import StoreUnavailable

if TYPE_CHECKING:
    from aiohttp import ClientSession

log = logging.getLogger("sayso")

_TOOL_FIELDS = {"annotations": "2025-03-26", "title": "2025-06-18", "outputSchema": "2025-06-18"}  # Since when.


class Dialer:
    def __init__(
        self,
        name: str,
        settings: ServerSettings,
        broker: Broker,
        children: Children,
        pool: Callable[[], "ClientSession"],
    ) -> None:
        self.eras: dict[bool, bool] = {}  # By `modern`: whether the server speaks it, as far as is known.
        self._name, self._settings, self._broker, self._children, self._pool = name, settings, broker, children, pool
        self._lacking = broker.config.lacking.get(name)
        self._tokens = (
            None if settings.has_own_key else OAuthTokens(Login(name, settings, broker.state), broker.conceal)
        )
        self._old_sse = False
        self._start_seconds: float | None = None

    async def open(self, lease: Lease, modern: bool) -> tuple[Link, bytes]:
        """A link in the era that is asked for if the server speaks it, and the server's greeting."""
        if self._lacking:
            raise NotSent(f"the variable {self._lacking} is not set in env_file, nor was it when Sayso started")
        probing = self.eras.get(True, True) and (modern or not self.eras.get(False, True))
        try:
            link, greeting = await self._dial(lease, probing)
        except WrongTransport as trouble:
            if self.eras or lease.released:
                raise
            try:
                self._old_sse = True
                link, greeting = await self._dial(lease, probing=False)
            except Trouble:
                self._old_sse = False
                raise trouble from None
        except Trouble:
            if not (probing and self._settings.command and True not in self.eras) or lease.released:
                raise
            link, greeting = await self._dial(lease, probing=False)  # The probe may be what it died of.
        if link.modern != probing:
            self.eras[probing] = False
        self.eras[link.modern] = True
        return link, greeting

    def forget_token(self) -> None:
        if self._tokens:
            self._tokens.forget()

    async def read_tools(self, link: Link, *, whole: bool) -> tuple[str, ...]:
        """Pin the link's tools, and return their names."""
        try:
            items = await listing(link, "tools/list", "tools", self._broker.config.settings.bounds.tools)
        except NotSent:
            if link.offers("tools") or link.ending:
                raise
            items = []  # It never promised any.
        named = [(name, bytes(item)) for item in items if (name := wire.value(wire.at(item, "name"), str))]
        if link.modern and self._settings.url and any(b"x-mcp-header" in text for _, text in named):
            inbound = await asyncio.to_thread(importlib.import_module, "mcp.shared.inbound")
            schemas = (json.loads(text.decode(errors="replace")).get("inputSchema") for _, text in named)
            named = [
                one for one, schema in zip(named, schemas, strict=True) if not inbound.find_invalid_x_mcp_header(schema)
            ]
        if whole and (dropped := len(items) - len(named)):
            log.warning('server "%s": tools left out for having no name or a bad x-mcp-header: %d', self._name, dropped)
        excused = [field for field, since in _TOOL_FIELDS.items() if (link.version or "") < since]
        try:
            await self._broker.observe(self._name, [text for _, text in named], whole=whole, excused=excused)
        except (TooManyTools, StoreUnavailable, RecursionError, ValueError) as error:
            raise NotSent(f"its tools cannot be pinned: {error}") from None
        return tuple(dict.fromkeys(name for name, _ in named))

    async def _dial(self, lease: Lease, probing: bool) -> tuple[Link, bytes]:
        if lease.link:
            await lease.link.transport.close()
        began, transport = time.monotonic(), self._transport(lease.cwd)
        link = lease.link = Link(transport, lease.profile, lease, lambda data: self._broker.redactor.for_agent(data))
        await transport.open(link)
        # A process that stays silent for twice as long as it once took to start is ignoring the probe.
        patience = 2 * self._start_seconds + 3 if self._start_seconds and True not in self.eras else START_SECONDS / 4
        greeting = await greet(link, (START_SECONDS if self.eras.get(True) else patience) if probing else None)
        self._start_seconds = self._start_seconds or time.monotonic() - began
        return link, greeting

    def _transport(self, cwd: str | None) -> Transport:
        config = self._broker.config
        limit = config.settings.bounds.message_size
        if not self._settings.url:
            return Stdio(self._settings, config.path, cwd, self._children, limit)
        from sayso_adapters.mcp.upstream import old_sse, remote, streamable  # Only these need aiohttp.

        kind = old_sse.OldSse if self._old_sse else streamable.Streamable
        return kind(remote.Remote(self._settings, self._pool(), self._tokens), limit)
