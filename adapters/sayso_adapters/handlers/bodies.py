"""An outside answer as the object that a contract's output describes."""

from contextlib import suppress

import msgspec
from msgspec import Raw


def as_object(body: bytes, *, is_json: bool) -> bytes:
    """A JSON object as it is, other JSON as `result`, and anything else as `text`."""
    with suppress(ValueError, RecursionError):
        if is_json and (value := bytes(msgspec.json.decode(body, type=Raw))):
            return value if value[:1] == b"{" else b'{"result":%b}' % value
    return msgspec.json.encode({"text": body.decode(errors="replace")})
