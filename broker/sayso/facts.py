"""Answering a decision's `Need`, in the same way for a live call, a check and a test."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from sayso.sessions import History

_PRIVATE_HEADERS = ("authorization", "proxy-authorization", "cookie", "x-sayso-key", "mcp-session-id", "mcp-param-")


def gather(
    names: Iterable[str], history: History, headers: Mapping[str, str], now: datetime | None = None
) -> dict[str, Any]:
    sources: Mapping[str, Callable[[], object]] = {
        "session.labels": lambda: sorted(+history.labels),
        "session.called": lambda: sorted(+history.called),
        "session.calls": lambda: history.calls,
        "request.headers": lambda: _public(headers),
        "now": lambda: now or datetime.now(UTC),
    }
    return {name: sources[name]() for name in names}


def _public(headers: Mapping[str, str]) -> dict[str, str]:
    public: dict[str, str] = {}
    for name, value in headers.items():
        if not (name := name.lower()).startswith(_PRIVATE_HEADERS):
            value = value.encode(errors="replace").decode()
            public[name] = f"{public[name]}, {value}" if name in public else value
    return public
