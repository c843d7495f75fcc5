"""What a relay must remember for its client's session to outlive a broker. No I/O."""

from __future__ import annotations

import json
import re

from sayso_adapters.mcp.protocol import REFUSED

TYPE_CHECKING = False  # Importing `typing` would take a tenth of a relay's start.
if TYPE_CHECKING:
    from typing import Any

_LISTEN = "subscriptions/listen"
_RESULT = re.compile(rb'\{"jsonrpc":"2\.0","id":(\d+|"[^"\\]*"),"result":')
_CALLS = ("tools/call", "prompts/get", "resources/read")
_UNKNOWN = (
    "OUTCOME_UNKNOWN: Sayso stopped before this call was answered. It may have acted: check before you try again."
)


class _Request:
    def __init__(self, message: dict[str, Any], line: bytes) -> None:
        self.id, self.method, self.message, self.line = json.dumps(message["id"]), message["method"], message, line
        self.reused = False

    def failure(self, text: str) -> bytes:
        body: dict[str, object]
        if self.method == "tools/call":
            body = {"result": {"content": [{"type": "text", "text": text}], "isError": True, "resultType": "complete"}}
        else:
            body = {"error": {"code": REFUSED, "message": text}}
        return json.dumps({"jsonrpc": "2.0", "id": self.message["id"], **body}).encode()


class Ledger:
    def __init__(self) -> None:
        self._open: dict[str, list[_Request]] = {}  # Requests without an answer. A client may use an id twice.
        self._set_up: dict[str, str] = {}
        self._renewed: set[str] = set()

    @property
    def waiting(self) -> bool:
        return any(request.method != _LISTEN for some in self._open.values() for request in some)

    @property
    def replay(self) -> list[str]:
        """The answered requests that made the session what it is."""
        return list(self._set_up.values())

    def from_client(self, line: bytes) -> None:
        for message in _messages(line):
            params = message.get("params")
            if isinstance(message.get("method"), str) and isinstance(message.get("id"), str | int | float):
                request = _Request(message, line)
                (some := self._open.setdefault(request.id, [])).append(request)
                for one in some:
                    one.reused |= len(some) > 1
            elif message.get("method") == "notifications/cancelled" and isinstance(params, dict):
                self._close(json.dumps(params.get("requestId")))

    def from_broker(self, line: bytes) -> bool:
        """Whether the client should get the line."""
        head = _RESULT.match(line)  # Only its id matters, and the rest can be large.
        for message in _messages(head[0] + b"0}" if head else line):
            if "method" not in message:
                if (request := self._close(json.dumps(message.get("id")))) and "result" in message:
                    self._succeeded(request)
            elif message["method"] == "notifications/subscriptions/acknowledged":
                id = json.dumps(message["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"])
                if id in self._renewed:
                    self._renewed.remove(id)
                    return False
        return True

    def broker_lost(self, *, clean: bool) -> list[bytes]:
        """Answers for the calls that may have acted. All other open requests can go to the next broker."""
        requests = self._requests()
        self._renewed = {request.id for request in requests if request.method == _LISTEN}
        # A batch goes again whole or not at all. Under a reused id, there is no telling which request is open.
        risky = {r.line for r in requests if r.method in _CALLS and (not clean or r.reused)}
        return self._fail([request for request in requests if request.line in risky], _UNKNOWN)

    def unanswered(self) -> list[bytes]:
        return list(dict.fromkeys(request.line for request in self._requests()))

    def give_up(self, why: str) -> list[bytes]:
        """Answers for the open requests, when there is no broker to be had."""
        return self._fail([request for request in self._requests() if request.method != _LISTEN], f"UNAVAILABLE: {why}")

    def _requests(self) -> list[_Request]:
        return [request for some in self._open.values() for request in some]

    def _fail(self, requests: list[_Request], text: str) -> list[bytes]:
        for request in requests:
            self._close(request.id, request)
        return [request.failure(text) for request in requests]

    def _close(self, id: str, request: _Request | None = None) -> _Request | None:
        """Of several with one id, a call is taken to be the last answered."""
        if some := self._open.get(id):
            some.remove(request := request or min(some, key=lambda one: one.method in _CALLS))
            if not some:
                del self._open[id]
        return request

    def _succeeded(self, request: _Request) -> None:
        params = request.message.get("params")
        uri = f" {params.get('uri')}" if isinstance(params, dict) else ""
        if request.method in ("initialize", "logging/setLevel", "resources/subscribe"):
            self._set_up[uri if request.method == "resources/subscribe" else request.method] = json.dumps(
                request.message
            )
        elif request.method == "resources/unsubscribe":
            self._set_up.pop(uri, None)


def _messages(line: bytes) -> list[dict[str, Any]]:
    """What cannot be read here is the broker's to refuse."""
    try:
        value = json.loads(line.decode(errors="replace"), parse_int=lambda digits: int(digits[:4000]))
    except (ValueError, RecursionError):
        return []
    return [message for message in (value if isinstance(value, list) else [value]) if isinstance(message, dict)]
