"""A server over Streamable HTTP."""

import asyncio
import os
import re
import urllib.request
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from sayso import __version__
from sayso.config.settings import ServerSettings, is_loopback
from sayso_adapters.mcp.framing import Event, Events, Oversize
from sayso_adapters.mcp.upstream.transport import Expired, Lost, NotSent, Receiver, Trouble

_SESSION, _VERSION = "Mcp-Session-Id", "MCP-Protocol-Version"
# What the SDKs and their examples say, often with 400, of a session that they do not know. A tool's own error that
# merely mentions a session must not get its call sent again.
_NO_SESSION = re.compile(rb'"message": ?"(Bad Request: |Not Found: )?(No valid session ID|Session not found)', re.I)
_LINGER_SECONDS = 1.0
_RESUMES = 3  # In a row, with nothing new between them.


def connection_pool() -> aiohttp.ClientSession:
    # Servers commonly drop a connection after five idle seconds, and a request that meets that has an unknown fate.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
    )


class Streamable:
    def __init__(self, settings: ServerSettings, pool: aiohttp.ClientSession, limit: int) -> None:
        self._url, self._pool, self._limit = URL(settings.url or ""), pool, limit
        host = self._url.host or ""
        self.attributes: Mapping[str, str | int] = {
            "network.transport": "tcp",
            "network.protocol.name": "http",
            "server.address": host,
            "server.port": self._url.port or 0,
        }
        direct = is_loopback(host) or urllib.request.proxy_bypass(host)
        self._proxy = None if direct else urllib.request.getproxies().get(self._url.scheme)
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "User-Agent": f"sayso/{__version__}",
            **settings.headers,
        }
        self._version: Mapping[str, str] = {}
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._notifying: asyncio.Task[None] | None = None

    @property
    def stateful(self) -> bool:
        return _SESSION in self._headers

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def send(self, data: bytes, id: int | None, headers: Mapping[str, str]) -> None:
        self._version = {_VERSION: headers[_VERSION]} if _VERSION in headers else {}
        task = self._spawn(self._post(data, id, headers, self._notifying))
        if id is None:
            self._notifying = task
        else:
            self._requests[id] = task

    def abandon(self, id: int) -> bool:
        if task := self._requests.pop(id, None):
            task.cancel()
        return True

    async def close(self) -> None:
        if self._notifying:
            await asyncio.wait([self._notifying], timeout=_LINGER_SECONDS)
        for task in self._tasks:
            task.cancel()
        if self.stateful:
            with suppress(aiohttp.ClientError, TimeoutError, ValueError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    (await self._request("DELETE", None, self._version)).release()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _request(self, method: str, data: bytes | None, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        for _ in range(3):
            response = await self._pool.request(
                method,
                self._url,
                data=data,
                headers={**self._headers, **headers},
                allow_redirects=False,
                proxy=self._proxy,
            )
            if response.status not in (307, 308):
                break
            # The headers hold credentials, so a redirect is followed only within the same origin.
            moved = self._url.join(URL(response.headers.get("Location", "")))
            if moved.origin() != self._url.origin():
                break
            response.release()
            self._url = moved.with_user(self._url.user).with_password(self._url.password) if self._url.user else moved
        return response

    async def _post(
        self, data: bytes, id: int | None, headers: Mapping[str, str], after: "asyncio.Task[None] | None"
    ) -> None:
        if after and not after.done():
            await asyncio.wait([after], timeout=_LINGER_SECONDS)
        trouble: Trouble | None = None
        try:
            async with await self._request("POST", data, headers) as response:
                if id is not None:
                    await self._answer(response, id)
        except Trouble as error:
            trouble = error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            trouble = NotSent(f"it cannot be reached at {self._url.host}:{self._url.port} ({_cause(error)})")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            trouble = Lost(f"the connection to it broke ({type(error).__name__})")
        if id is not None:
            self._requests.pop(id, None)
            if trouble:
                self._receiver.failed(id, trouble)

    async def _answer(self, response: aiohttp.ClientResponse, id: int) -> None:
        status = response.status
        if not self.stateful and status == 200 and (session := response.headers.get(_SESSION)):
            self._headers[_SESSION] = session
        if response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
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
        hint = {401: "; check its headers", 403: "; check its headers", 404: "; check its url"}.get(status, "")
        text = f"it answered HTTP {status}{hint}" if status >= 300 else "it answered without a JSON-RPC response"
        raise NotSent(text) if 300 <= status < 500 and status not in (302, 303, 408, 499) else Lost(text)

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
            with suppress(aiohttp.ClientError, OSError):
                await self._read(response, events, id)
            tries = 1 if events.last_id != before else tries + 1
            if not self._receiver.awaits(id) or not events.last_id or tries > _RESUMES:
                return
            await asyncio.sleep(events.retry)
            events.restart()
            try:
                response = await self._request("GET", None, {**self._version, "Last-Event-ID": events.last_id})
            except aiohttp.ClientError:
                return

    async def _read(self, response: aiohttp.ClientResponse, events: Events, id: int) -> None:
        async with response, asyncio.timeout(None) as lingering:
            while part := await response.content.readany():
                for event in events.feed(part):
                    self._receiver.received(event.data if isinstance(event, Event) else event, id)
                if not self._receiver.awaits(id) and not response.content.at_eof() and lingering.when() is None:
                    # Reading on to the end keeps the connection fit for another request.
                    lingering.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the name is not known"
    number = getattr(error, "errno", None)
    return os.strerror(number).lower() if number else "no connection could be made"
