"""A response that becomes a stream of events only if something must be said before its end."""

from sayso_adapters.http.messages import Request
from sayso_adapters.mcp.wire import one_line

_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
BACKLOG_BYTES = 4 << 20


def notify(request: Request, message: bytes) -> bool:
    """Whether it went out. A client that reads too slowly loses notifications, and never its answer."""
    return request.channel.backlog() < BACKLOG_BYTES and send(request, message)


def send(request: Request, message: bytes | None) -> bool:
    event = b"event: message\ndata: %b\n\n" % one_line(message) if message else b""
    return request.channel.stream(request, _HEADERS, event)


def keep_alive(request: Request) -> None:
    """Also sends the headers, which some clients wait only a minute for."""
    if not request.channel.backlog():
        request.channel.stream(request, _HEADERS, b":\n\n")
