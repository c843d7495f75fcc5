"""An HTTP request as a handler."""

from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from sayso import __version__
from sayso.config.settings import Bounds
from sayso.contracts.attempts import Attempt, Reply, Unconvertible
from sayso.contracts.settings import HandlerSettings
from sayso.ports import Tracer
from sayso_adapters.handlers.bodies import MOST_MESSAGE, as_object, bounded
from sayso_adapters.handlers.requests import Outgoing, request_for
from sayso_adapters.http import client
from sayso_adapters.mcp import spans, wire

_LATE_SECONDS = 600.0  # How long a write is still listened to, once its call has been answered without it.
_TURNED_AWAY = {401: "; check its headers", 407: "", 429: ""}
_GATEWAY = (408, 502, 503, 504)  # The service may or may not have had the request.
_MESSAGES = (("message",), ("detail",), ("error", "message"), ("error",), ("title",))


class Requests:
    def __init__(self, bounds: Callable[[], Bounds], tracer: Tracer | None) -> None:
        self._bounds, self._tracer = bounds, tracer
        self._pool = client.connection_pool()

    async def send(self, attempt: Attempt) -> Reply:
        contract, handler = attempt.contract.spec, attempt.contract.handler
        assert handler
        spec = handler.spec
        try:
            request = request_for(handler, attempt.fields)
        except Unconvertible as error:
            return Reply("unfit", misfits=error.misfits)
        ours = {"Accept": "application/json, */*;q=0.5", "User-Agent": f"sayso/{__version__}"}
        if contract.effect != "read":
            ours["Idempotency-Key"] = attempt.operation
        if self._tracer is None:
            ours |= (
                {"traceparent": attempt.caller.headers["traceparent"]} if spans.trace_id(attempt.caller.headers) else {}
            )
            return (await self._exchange(request, ours, spec, contract.timeout))[1]
        host = URL(request.url, encoded=True).host or ""
        attributes = {"http.request.method": request.method, "server.address": host, "sayso.call.id": attempt.call.id}
        with self._tracer.span(request.method, attributes, "client") as span:
            status, reply = await self._exchange(request, ours | span.carrier(), spec, contract.timeout)
            span.annotate({"http.response.status_code": status} if status else {})
            if reply.kind != "returned":
                span.fail(str(status or reply.kind))
            return reply

    async def close(self) -> None:
        await self._pool.close()

    async def _exchange(
        self, request: Outgoing, ours: dict[str, str], spec: HandlerSettings, timeout: float
    ) -> tuple[int | None, Reply]:
        url, bounds = URL(request.url, encoded=True), self._bounds()
        headers = {
            name.lower(): (name, value)
            for some in (ours, request.headers, spec.headers)
            for name, value in some.items()
        }
        try:
            async with self._pool.request(
                request.method,
                url,
                data=request.body,
                headers=list(headers.values()),
                allow_redirects=False,
                proxy=client.proxy_for(url.scheme, url.host or ""),
                timeout=aiohttp.ClientTimeout(total=timeout + _LATE_SECONDS, sock_connect=min(10, timeout * 0.9)),
                middlewares=(_only_once,),
            ) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > bounds.message_size:
                        return response.status, bounded(Reply("returned", bytes(body)), bounds)
                return response.status, _reply(response, bytes(body), spec)
        except client.FAILURES as error:
            if why := client.unreachable(error, url):
                return None, Reply("unsent", why=why, again=0)
            return None, Reply("lost", why="the connection to it broke", again=0)


async def _only_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp would send a PUT or DELETE again when the connection breaks, though the first may have acted."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError from error


def _reply(response: aiohttp.ClientResponse, body: bytes, spec: HandlerSettings) -> Reply:
    status, is_json = response.status, "json" in response.content_type or body.lstrip()[:1] in (b"{", b"[")
    with suppress(LookupError, UnicodeError):
        body = body.decode(response.charset or "utf-8").removeprefix("\ufeff").encode()
    value = as_object(body, is_json=is_json) if body else b"{}"
    if 200 <= status < 300:
        return Reply("returned", value)
    seen, why = msgspec.json.encode({"status": status, "body": msgspec.Raw(value)}), f"it answered HTTP {status}"
    errors = {key.upper(): code for key, code in spec.errors.items()}
    passing = status in _TURNED_AWAY or status in _GATEWAY
    if code := errors.get(str(status)) or (None if passing else errors.get(f"{status // 100}XX")):
        said = next(filter(None, (wire.value(wire.at(value, *keys), str) for keys in _MESSAGES)), "")
        return Reply("failed", seen, said if len(said) <= MOST_MESSAGE else "", code)
    wait = response.headers.get("Retry-After", "0")
    again = float(wait) if wait.isascii() and wait.isdigit() else None  # A date is surely too far off.
    if status in _TURNED_AWAY:
        return Reply("unsent", seen, why + _TURNED_AWAY[status], again=again if status == 429 else None)
    return (
        Reply("lost", seen, why, again=again) if passing else Reply("broke", seen, f"{why}, which it does not declare")
    )
