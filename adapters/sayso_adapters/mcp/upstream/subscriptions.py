"""Keeping a server told of what we want to hear from it, in the way of its era."""

import asyncio
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any

from sayso_adapters.mcp import protocol
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.transport import Trouble
from sayso_adapters.mcp.wire import Message

_ANSWER_SECONDS = 10.0
_ACKNOWLEDGE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_FOR_GOOD = 10 * 365 * 86400.0


class Subscriptions:
    """`wanted` gives the URIs that the link's clients have subscribed to. `missed` is called after a gap in hearing."""

    def __init__(self, link: Link, wanted: Callable[[], Set[str]], missed: Callable[[], None]) -> None:
        self.acknowledged = asyncio.Event()
        self._link, self._wanted, self._missed = link, wanted, missed
        self._uris: set[str] = set()
        self._listening: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    async def update(self) -> dict[str, Message]:
        """Catch up with what is wanted. Returns the errors of the subscriptions that the server turned down."""
        async with self._lock:
            wanted = set(self._wanted())
            if self._link.modern:
                await self._listen_anew(wanted)
                return {}
            refused = {}
            for uri in sorted(wanted ^ self._uris):
                method = "resources/subscribe" if uri in wanted else "resources/unsubscribe"
                reply = await self._link.request(method, {"uri": uri}, _ANSWER_SECONDS)
                if reply.error and uri in wanted:
                    refused[uri] = reply
                else:
                    self._uris ^= {uri}
            return refused

    def close(self) -> None:
        if self._listening:
            self._listening.cancel()

    async def _listen_anew(self, uris: set[str]) -> None:
        if self._listening and uris == self._uris:
            return
        lists = protocol.LIST_CHANGES.values()
        wishes: dict[str, Any] = {
            name: True for capability, name in lists if self._link.offers(capability, "listChanged")
        }
        wishes |= {"resourceSubscriptions": sorted(uris)} if uris else {}
        old, self._listening, self._uris = self._listening, None, uris
        try:
            if wishes:
                self.acknowledged.clear()
                self._listening = asyncio.create_task(self._listen(wishes))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.acknowledged.wait(), _ACKNOWLEDGE_SECONDS)
        finally:
            if old:  # Only now, so that nothing falls between the two.
                old.cancel()

    async def _listen(self, wishes: dict[str, Any]) -> None:
        pause, loop = 0.5, asyncio.get_running_loop()
        while not self._link.ending:
            began = loop.time()
            with suppress(Trouble):
                if (await self._link.request("subscriptions/listen", {"notifications": wishes}, _FOR_GOOD)).error:
                    self.acknowledged.set()
                    return
            self.acknowledged.set()
            pause = 0.5 if loop.time() - began > _LONGEST_PAUSE_SECONDS else min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)
            self._missed()
