"""A remote server's address: the requests to it, their credentials, and what their failures mean."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any, Protocol

import aiohttp
from yarl import URL

from sayso import __version__
from sayso.config.settings import ServerSettings
from sayso_adapters.http.client import proxy_for, unreachable
from sayso_adapters.mcp.upstream.transport import Lost, NotSent, Trouble, Unauthorized

_HINTS = {401: "; check its headers", 403: "; check its headers", 404: "; check its url"}


class Tokens(Protocol):
    async def current(self) -> str | None: ...

    async def after_rejection(self, token: str | None, status: int, challenge: str) -> str | None:
        """Another token to try, if the rejection was of the token. May raise `NotSent`."""


class Remote:
    def __init__(self, settings: ServerSettings, pool: aiohttp.ClientSession, tokens: Tokens | None) -> None:
        self.url, self._pool, self._tokens = URL(settings.url or ""), pool, tokens
        host = self.url.host or ""
        self.attributes: Mapping[str, str | int] = {
            "network.transport": "tcp",
            "network.protocol.name": "http",
            "server.address": host,
            "server.port": self.url.port or 0,
        }
        self._proxy = proxy_for(self.url.scheme, host)
        self.headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "User-Agent": f"sayso/{__version__}",
            **settings.headers,
        }
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def within(self, reference: str) -> URL | None:
        """Where a reference leads, if that is the same origin: our headers hold credentials."""
        url = self.url.join(URL(reference))
        if url.origin() != self.url.origin():
            return None
        return url.with_user(self.url.user).with_password(self.url.password) if self.url.user else url

    async def request(
        self, method: str, data: bytes | None, headers: Mapping[str, str], url: URL | None = None
    ) -> aiohttp.ClientResponse:
        """A request that was redirected, or rejected for its token, has not acted and goes again."""
        token, renewed = await self._tokens.current() if self._tokens else None, False
        for _ in range(4):
            sent = {**self.headers, **headers}
            if token:
                sent["Authorization"] = f"Bearer {token}"
            response = await self._pool.request(
                method, url or self.url, data=data, headers=sent, allow_redirects=False, proxy=self._proxy
            )
            if response.status in (307, 308) and (moved := self.within(response.headers.get("Location", ""))):
                self.url, url = (self.url, moved) if url else (moved, None)
            elif response.status in (401, 403) and self._tokens and not renewed:
                challenge, renewed = response.headers.get("WWW-Authenticate", ""), True
                try:
                    if not (token := await self._tokens.after_rejection(token, response.status, challenge)):
                        break
                except BaseException:
                    response.release()
                    raise
            else:
                break
            response.release()
        return response

    def trouble(self, error: Exception) -> Trouble:
        if why := unreachable(error, self.url):
            return NotSent(why)
        return Lost(f"the connection to it broke ({type(error).__name__})")


def refusal(status: int) -> Trouble:
    """What it means that a request got this status and no JSON-RPC response."""
    text = f"it answered HTTP {status}{_HINTS.get(status, '')}" if status >= 300 else "it gave no JSON-RPC response"
    if status == 401:
        return Unauthorized(text)
    return NotSent(text) if 300 <= status < 500 and status not in (302, 303, 408, 499) else Lost(text)


def is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/event-stream")
