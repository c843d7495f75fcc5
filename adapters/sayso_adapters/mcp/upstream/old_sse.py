"""A server on the HTTP+SSE transport of 2024-11-05: one stream from it, which names the address to post to."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from yarl import URL

from sayso_adapters.http.client import FAILURES
from sayso_adapters.mcp.framing import Event, Events
from sayso_adapters.mcp.upstream.remote import Remote, is_stream, refusal
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Receiver, Trouble

_ENDPOINT_SECONDS = 10.0


class OldSse:
    stateful = True

    def __init__(self, remote: Remote, limit: int) -> None:
        self.attributes, self._remote, self._limit = remote.attributes, remote, limit
        self._endpoint: asyncio.Future[URL | None] = asyncio.get_running_loop().create_future()
        self._notifying: asyncio.Task[None] | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        try:
            async with asyncio.timeout(_ENDPOINT_SECONDS):
                response = await self._remote.request("GET", None, {"Accept": "text/event-stream"})
                if response.status != 200 or not is_stream(response):
                    response.release()
                    raise NotSent(str(refusal(response.status)))
                self._remote.spawn(self._read(response))
                if await asyncio.shield(self._endpoint) is None:
                    raise NotSent("it named no address of its own to post to")
        except FAILURES as error:
            raise NotSent(str(self._remote.trouble(error))) from None

    def send(self, data: bytes, id: int | None, headers: Mapping[str, str]) -> None:
        task = self._remote.spawn(self._post(data, id, headers, self._notifying))
        self._notifying = task if id is None else self._notifying

    def listen(self, headers: Mapping[str, str]) -> None:
        pass

    def abandon(self, id: int) -> bool:
        return False

    async def close(self) -> None:
        self._remote.cancel()

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        events = Events(self._limit)
        with suppress(*FAILURES):
            async with response:
                while part := await response.content.readany():
                    for event in events.feed(part):
                        if not isinstance(event, Event) or event.name != b"endpoint":
                            self._receiver.received(event.data if isinstance(event, Event) else event)
                        elif not self._endpoint.done():
                            self._endpoint.set_result(self._remote.within(event.data.decode()))
        if not self._endpoint.done():
            self._endpoint.set_result(None)
        self._receiver.ended(Lost("it closed its stream"))

    async def _post(
        self, data: bytes, id: int | None, headers: Mapping[str, str], after: "asyncio.Task[None] | None"
    ) -> None:
        if after:
            await asyncio.wait([after], timeout=1)
        try:
            async with await self._remote.request("POST", data, headers, self._endpoint.result()) as response:
                await response.content.read(4096)
                if response.status >= 300:
                    raise Expired("it has ended the session") if response.status == 404 else refusal(response.status)
        except Trouble as trouble:
            self._receiver.failed(id or 0, trouble)
        except FAILURES as error:
            self._receiver.failed(id or 0, self._remote.trouble(error))
