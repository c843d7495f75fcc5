"""An outside answer as the object that a contract's output describes."""

from contextlib import suppress

import msgspec
from msgspec import Raw

from sayso.config.settings import Bounds
from sayso.contracts.attempts import Reply
from sayso_adapters.mcp.wire import deeper_than

MOST_MESSAGE = 10_000  # A longer one is left out whole: cut short, a credential in it could no longer be masked.


def as_object(body: bytes, *, is_json: bool) -> bytes:
    """A JSON object as it is, other JSON as `result`, and anything else as `text`."""
    with suppress(ValueError, RecursionError):
        if is_json and (value := bytes(msgspec.json.decode(body, type=Raw))):
            return value if value[:1] == b"{" else b'{"result":%b}' % value
    return msgspec.json.encode({"text": body.decode(errors="replace")})


def bounded(reply: Reply, bounds: Bounds) -> Reply:
    """A result is held to the same bounds as a request."""
    if len(reply.body) > bounds.message_size:
        why = f"its result is larger than {bounds.message_size:,} bytes"
    elif deeper_than(reply.body, bounds.json_depth):
        why = f"its result is nested more than {bounds.json_depth} levels deep"
    else:
        return reply
    return Reply("broke", msgspec.json.encode({"withheld": why, "bytes": len(reply.body)}), why)
