"""What a relay must remember for its client's session to outlive a broker. No I/O."""

from __future__ import annotations

import json

TYPE_CHECKING = False  # Importing `typing` would take a tenth of a relay's start.
if TYPE_CHECKING:
    from typing import Any

_LISTEN = "subscriptions/listen"
_UNKNOWN = (
    "OUTCOME_UNKNOWN: Sayso stopped before this call was answered. It may have acted: check before you try again."
)


class Ledger:
    def __init__(self) -> None:
        self._open: dict[str, tuple[dict[str, Any], bytes]] = {}  # Requests without an answer, by id.
        self._set_up: dict[str, bytes] = {}
        self._renewed: set[str] = set()

    @property
    def waiting(self) -> bool:
        return any(message["method"] != _LISTEN for message, _ in self._open.values())

    @property
    def replay(self) -> list[str]:
        """The answered requests that made the session what it is."""
        return [line.decode(errors="replace") for line in self._set_up.values()]

    def from_client(self, line: bytes) -> None:
        for message in _messages(line):
            params = message.get("params")
            if isinstance(message.get("method"), str) and isinstance(message.get("id"), str | int | float):
                self._open[json.dumps(message["id"])] = message, line
            elif message.get("method") == "notifications/cancelled" and isinstance(params, dict):
                self._open.pop(json.dumps(params.get("requestId")), None)

    def from_broker(self, line: bytes) -> bool:
        """Whether the client should get the line."""
        for message in _messages(line):
            if "method" not in message:
                if request := self._open.pop(json.dumps(message.get("id")), None):
                    self._answered(*request, "result" in message)
            elif message["method"] == "notifications/subscriptions/acknowledged":
                id = json.dumps(message["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"])
                if id in self._renewed:
                    self._renewed.remove(id)
                    return False
        return True

    def broker_lost(self, *, clean: bool) -> list[bytes]:
        """Answers for the calls that may have acted. All other open requests can go to the next broker."""
        self._renewed = {id for id, (message, _) in self._open.items() if message["method"] == _LISTEN}
        if clean:
            return []
        # A batch goes again whole or not at all.
        risky = {line for message, line in self._open.values() if message["method"] == "tools/call"}
        lost = [self._open.pop(id)[0] for id, (_, line) in list(self._open.items()) if line in risky]
        failed = {"content": [{"type": "text", "text": _UNKNOWN}], "isError": True, "resultType": "complete"}
        error = {"code": -31000, "message": _UNKNOWN}
        return [_response(r, *(("result", failed) if r["method"] == "tools/call" else ("error", error))) for r in lost]

    def unanswered(self) -> list[bytes]:
        return list(dict.fromkeys(line for _, line in self._open.values()))

    def give_up(self, why: str) -> list[bytes]:
        """Errors for the open requests, when there is no broker to be had."""
        requests = [
            self._open.pop(id)[0] for id, (message, _) in list(self._open.items()) if message["method"] != _LISTEN
        ]
        return [_response(request, "error", {"code": -31000, "message": f"UNAVAILABLE: {why}"}) for request in requests]

    def _answered(self, request: dict[str, Any], line: bytes, succeeded: bool) -> None:
        method = request["method"]
        if succeeded and method in ("initialize", "logging/setLevel"):
            self._set_up[method] = line
        elif succeeded and method == "resources/subscribe":
            self._set_up[f" {request['params']['uri']}"] = line
        elif succeeded and method == "resources/unsubscribe":
            self._set_up.pop(f" {request['params']['uri']}", None)


def _messages(line: bytes) -> list[dict[str, Any]]:
    """What cannot be read here is the broker's to refuse."""
    try:
        value = json.loads(line.decode(errors="replace"), parse_int=lambda digits: int(digits[:4000]))
    except (ValueError, RecursionError):
        return []
    return [message for message in (value if isinstance(value, list) else [value]) if isinstance(message, dict)]


def _response(request: dict[str, Any], member: str, body: object) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], member: body}).encode()
