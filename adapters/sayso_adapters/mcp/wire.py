"""JSON-RPC messages, opened one level deep so that every value below keeps its exact bytes."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from sayso_adapters.mcp.protocol import INVALID_REQUEST, PARSE_ERROR

_T = TypeVar("_T")
Members = dict[str, Raw]

NULL = Raw(b"null")
encode = msgspec.json.Encoder().encode

_SURROGATE = re.compile(rb"\\\\|\\(u[dD][89a-fA-F][0-9a-fA-F]{2})")
_STAND_IN = b"\xff"  # Never part of UTF-8, and not checked inside a Raw.
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,17})|"[\w .:/-]{0,100}")\s*'
_LEADING_ID = re.compile(rb'^\s*\{\s*(?:"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*,\s*)*' + _ID + b",")
_TRAILING_ID = re.compile(_ID + rb'(?:,\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*)*\}\s*$')
_OPENERS = (b"[", b"{")
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_ALL_ELSE = bytes(set(range(256)) - set(b'[]{}"'))


class RpcError(Exception):
    """A request that cannot be served. `status` is its HTTP status, where the code does not settle that."""

    def __init__(self, code: int, message: str, data: object = None, status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.data, self.status = code, data, status

    @property
    def answer(self) -> "Answer":
        message = str(self).encode(errors="backslashreplace").decode()
        body = {"code": self.code, "message": message} | ({} if self.data is None else {"data": self.data})
        return Answer(encode(body), self.code)


class Message(Struct, gc=False):
    """A request, notification or response. An absent `id` is empty."""

    jsonrpc: str = ""
    id: Raw = Raw()
    method: str | None = None
    params: Members | None = None
    result: Members | None = None
    error: Members | None = None


_messages = msgspec.json.Decoder(Message)
_members = msgspec.json.Decoder(Members)
_elements = msgspec.json.Decoder(list[Raw])


def parse(data: bytes) -> Message:
    try:
        message = _decode(_messages, data)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_REQUEST, f"not a JSON-RPC message: {error}", status=400) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RpcError(PARSE_ERROR, f"not valid JSON: {error}".replace("JSON is malformed: ", ""), status=400) from None
    except RecursionError:
        raise RpcError(INVALID_REQUEST, "the JSON is nested too deeply", status=400) from None
    return message


def members(raw: Raw | bytes | None) -> Members | None:
    """The members of a JSON object, or None for anything else."""
    return _lenient(_members, raw)


def elements(raw: Raw | bytes | None) -> list[Raw] | None:
    return _lenient(_elements, raw)


def value(raw: Raw | None, kind: type[_T]) -> _T | None:
    """A small value, if it is of this kind."""
    try:
        return None if raw is None else msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def at(raw: Raw | bytes | None, *keys: str) -> Raw | None:
    """The value below these keys, if it is there."""
    found = Raw(raw) if isinstance(raw, bytes) else raw
    for key in keys:
        found = (members(found) or {}).get(key)
    return found


def raw(item: object) -> Raw:
    return Raw(encode(item))


def request(id: int | str | None, method: str, params: Mapping[str, Any] | None) -> bytes:
    """With no id, a notification."""
    message: dict[str, Any] = (
        {"jsonrpc": "2.0", "method": method} if id is None else {"jsonrpc": "2.0", "id": id, "method": method}
    )
    if params is not None:
        message["params"] = params
    return encode(message)


class Answer(Struct, frozen=True, gc=False):
    """A result, or with `error` the code of a JSON-RPC error, as JSON text."""

    body: bytes
    error: int | None = None

    @classmethod
    def of(cls, response: Message) -> "Answer":
        if response.result is not None:
            return cls(encode(response.result))
        return cls(encode(response.error), value((response.error or {}).get("code"), int) or 0)

    def to(self, id: Raw) -> bytes:
        return b'{"jsonrpc":"2.0","id":%b,"%b":%b}' % (
            id or NULL,
            b"result" if self.error is None else b"error",
            self.body,
        )


def sniff_id(edges: bytes) -> bytes | None:
    """The id of a message that cannot be read, from its first and last bytes."""
    found = _LEADING_ID.search(edges) or _TRAILING_ID.search(edges)
    return found[1] if found and b'"jsonrpc"' in edges else None


def one_line(data: bytes) -> bytes:
    """In valid JSON a line break is only ever white space."""
    return data.replace(b"\n", b" ").replace(b"\r", b" ")


def deeper_than(data: bytes, limit: int) -> bool:
    """Whether valid JSON nests more than `limit` levels."""
    if (
        len(data) < 2 * limit
        or 2 * len(data) - sum(len(data.replace(mark, b"", limit + 1)) for mark in _OPENERS) <= limit
    ):
        return False  # It has too few brackets. `replace` counts them far faster than `count`, and can stop early.
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKETS, _ALL_ELSE)
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # Each pass takes off the innermost level.
    return bool(brackets)


def _lenient(decoder: "msgspec.json.Decoder[_T]", raw: Raw | bytes | None) -> _T | None:
    try:
        return None if raw is None else _decode(decoder, raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _decode(decoder: "msgspec.json.Decoder[_T]", data: Raw | bytes) -> _T:
    """msgspec refuses half a surrogate pair, which JavaScript writes when it cuts a string, so those pass disguised."""
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        text = bytes(data)
        disguised = _SURROGATE.sub(lambda found: _STAND_IN + found[1] if found[1] else found[0], text)
        if disguised == text or _STAND_IN in text:
            raise
    restored: _T = _restore(decoder.decode(disguised))
    return restored


def _restore(item: Any) -> Any:
    if isinstance(item, Raw):
        return Raw(bytes(item).replace(_STAND_IN, b"\\"))
    if isinstance(item, dict):
        return {key: _restore(inner) for key, inner in item.items()}
    if isinstance(item, list):
        return [_restore(inner) for inner in item]
    return Message(*map(_restore, msgspec.structs.astuple(item))) if isinstance(item, Message) else item
