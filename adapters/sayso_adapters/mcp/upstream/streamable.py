"""A server over Streamable HTTP."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress

import aiohttp

from sayso_adapters.http.client import FAILURES
from sayso_adapters.mcp.framing import Event, Events, Oversize
from sayso_adapters.mcp.upstream.remote import Remote, is_stream, refusal
from sayso_adapters.mcp.upstream.transport import Expired, Receiver, Trouble, WrongTransport

_SESSION, _VERSION = "Mcp-Session-Id", "MCP-Protocol-Version"
# What the SDKs and their examples say, often with 400, of a session that they do not know. A tool's own error that
# merely mentions a session must not get its call sent again.
_NO_SESSION = re.compile(rb'"message": ?"(Bad Request: |Not Found: )?(No valid session ID|Session not found)', re.I)
_LINGER_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_RESUMES = 3  # In a row, with nothing new between them.


class Streamable:
    def __init__(self, remote: Remote, limit: int) -> None:
        self.attributes, self._remote, self._limit = remote.attributes, remote, limit
        self._version: Mapping[str, str] = {}
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._notifying: asyncio.Task[None] | None = None

    @property
    def stateful(self) -> bool:
        return _SESSION in self._remote.headers

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def send(self, data: bytes, id: int | None, headers: Mapping[str, str]) -> None:
        self._version = {_VERSION: headers[_VERSION]} if _VERSION in headers else {}
        task = self._remote.spawn(self._post(data, id, headers, self._notifying))
        if id is None:
            self._notifying = task
        else:
            self._requests[id] = task

    def listen(self, headers: Mapping[str, str]) -> None:
        opened = asyncio.Event()
        self._remote.spawn(self._stand(headers, self._notifying, opened))
        self._notifying = self._remote.spawn(_briefly(opened))  # What the first request sets off must not be missed.

    def abandon(self, id: int) -> bool:
        if task := self._requests.pop(id, None):
            task.cancel()
        return True

    async def close(self) -> None:
        await _after(self._notifying)
        self._remote.cancel()
        if self.stateful:
            with suppress(Trouble, *FAILURES):
                async with asyncio.timeout(_LINGER_SECONDS):
                    (await self._remote.request("DELETE", None, self._version)).release()

    async def _post(
        self, data: bytes, id: int | None, headers: Mapping[str, str], after: "asyncio.Task[None] | None"
    ) -> None:
        if after and not after.done():
            await _after(after)
        trouble: Trouble | None = None
        try:
            async with await self._remote.request("POST", data, headers) as response:
                if id is not None:
                    await self._answer(response, id)
        except Trouble as error:
            trouble = error
        except FAILURES as error:
            trouble = self._remote.trouble(error)
        if id is not None:
            self._requests.pop(id, None)
            if trouble:
                self._receiver.failed(id, trouble)

    async def _answer(self, response: aiohttp.ClientResponse, id: int) -> None:
        status = response.status
        if status == 200 and not self._version and (session := response.headers.get(_SESSION)):
            self._remote.headers[_SESSION] = session
        if is_stream(response):
            await self._follow(response, id)
        else:
            body = await self._body(response)
            if status in (400, 404) and self.stateful and isinstance(body, bytes) and _NO_SESSION.search(body[:500]):
                raise Expired("it has ended the session")
            self._receiver.received(body, id)
        if not self._receiver.awaits(id):
            return
        if status == 404 and self.stateful:
            raise Expired("it has ended the session")
        raise WrongTransport(str(refusal(status))) if status in (400, 404, 405) else refusal(status)

    async def _body(self, response: aiohttp.ClientResponse) -> bytes | Oversize:
        parts, size = [], 0
        while part := await response.content.readany():
            parts.append(part)
            if (size := size + len(part)) > self._limit:
                return Oversize(b"")
        return b"".join(parts)

    async def _follow(self, response: aiohttp.ClientResponse, id: int) -> None:
        """Read a request's stream to its answer. A server may close it early and expect us back for the rest."""
        events, tries = Events(self._limit), 0
        while True:
            before = events.last_id
            await self._read(response, events, id)
            tries = 1 if events.last_id != before else tries + 1
            if not self._receiver.awaits(id) or not events.last_id or tries > _RESUMES:
                return
            await asyncio.sleep(events.retry)
            try:
                response = await self._resume(events, self._version)
            except (Trouble, *FAILURES):
                return  # However this failed, the request itself went out.

    async def _stand(
        self, headers: Mapping[str, str], after: "asyncio.Task[None] | None", opened: asyncio.Event
    ) -> None:
        """Hold the stream on which a legacy server speaks outside any request, for as long as it offers one."""
        await _after(after)
        events, pause, had_one = Events(self._limit), 0.0, False
        while True:
            try:
                response = await self._resume(events, headers)
                opened.set()
                if response.status == 200 and is_stream(response):
                    pause, had_one = 0.0, True
                    await self._read(response, events, None)
                else:
                    response.release()
                    if had_one and self.stateful and response.status in (400, 404):
                        self._receiver.failed(0, Expired("it has ended the session"))
                    if response.status < 500 and response.status not in (409, 429):
                        return
            except (Trouble, *FAILURES):
                opened.set()
            pause = min(max(2 * pause, events.retry, 0.1), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)

    async def _resume(self, events: Events, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        events.restart()
        since = {"Last-Event-ID": events.last_id} if events.last_id else {}
        return await self._remote.request("GET", None, {**headers, **since})

    async def _read(self, response: aiohttp.ClientResponse, events: Events, id: int | None) -> None:
        with suppress(*FAILURES):
            async with response, asyncio.timeout(None) as lingering:
                while part := await response.content.readany():
                    for event in events.feed(part):
                        self._receiver.received(event.data if isinstance(event, Event) else event, id)
                    if id and not (self._receiver.awaits(id) or response.content.at_eof() or lingering.when()):
                        # Reading on to the end keeps the connection fit for another request.
                        lingering.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)


async def _after(task: "asyncio.Task[None] | None") -> None:
    if task and not task.done():
        await asyncio.wait([task], timeout=_LINGER_SECONDS)


async def _briefly(event: asyncio.Event) -> None:
    with suppress(TimeoutError):  # Some servers send a stream's headers only with its first event.
        await asyncio.wait_for(event.wait(), _LINGER_SECONDS / 4)
