"""What a request says about itself: that it is well formed, its era, and for whom it is made."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from sayso.sessions import SessionKey, session_key
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.protocol import HEADER_MISMATCH, INVALID_PARAMS, INVALID_REQUEST
from sayso_adapters.mcp.wire import Members, Message, RpcError
from sayso_policies.arguments import BadArguments
from sayso_policies.arguments import parse as parse_object

_MAX_ID, _MAX_SUBJECT = 256, 4096
_ID_STARTS = b'"-0123456789'


class Client(Struct, frozen=True):
    """Who sent a request, as far as its transport tells. `server` is set on an endpoint for one server."""

    agent: str
    server: str | None
    connection: str | None  # Its MCP session.
    headers: Mapping[str, str]


def read(data: bytes, depth: int) -> Message:
    """A client's message, or an error that says what is wrong with it."""
    if data.lstrip()[:1] == b"[" and wire.elements(data) is not None:
        raise RpcError(INVALID_REQUEST, "JSON-RPC batches are not supported; send each message by itself", status=400)
    message = wire.parse(data)
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError:
        raise RpcError(protocol.PARSE_ERROR, "the message is not UTF-8", status=400) from None
    if wire.deeper_than(data, depth):
        raise RpcError(INVALID_REQUEST, f"the JSON is nested more than {depth} levels deep", status=400)
    if message.id and message.method is not None and bytes(message.id)[0] not in _ID_STARTS:
        raise RpcError(INVALID_REQUEST, '"id" must be a string or a number', status=400)
    return message


def check_shape(message: Message) -> Members:
    """The message's `_meta`."""
    if message.jsonrpc != "2.0":
        raise RpcError(INVALID_REQUEST, '"jsonrpc" must be "2.0"', status=400)
    if message.method is None and message.result is None and message.error is None:
        raise RpcError(INVALID_REQUEST, '"method" is missing', status=400)
    if not message.params or message.params.get("_meta", wire.NULL) == wire.NULL:
        return {}
    if (meta := wire.members(message.params["_meta"])) is None:
        raise RpcError(INVALID_PARAMS, '"_meta" must be an object', status=400)
    return meta


def check_modern(message: Message, meta: Members, headers: Mapping[str, str]) -> None:
    """The envelope that every modern request carries, and the headers that must repeat its body."""
    version = wire.value(meta.get(protocol.VERSION), str)
    if version is None or wire.members(meta.get(protocol.CAPABILITIES)) is None:
        raise RpcError(INVALID_PARAMS, f'"_meta" needs {protocol.VERSION} and {protocol.CAPABILITIES}', status=400)
    key = protocol.NAMED_BY.get(message.method or "")
    name = wire.value((message.params or {}).get(key), str) if key else None
    for header, value in (("MCP-Protocol-Version", version), ("Mcp-Method", message.method), ("Mcp-Name", name)):
        if value is not None and not protocol.header_says(headers.get(header.lower()), value):
            raise RpcError(HEADER_MISMATCH, f"the {header} header does not match the body", status=400)
    if version not in protocol.MODERN:
        data = {"supported": protocol.MODERN, "requested": version}
        raise RpcError(protocol.UNSUPPORTED_VERSION, "unsupported protocol version", data, status=400)


def session_of(client: Client, meta: Members) -> str | None:
    session = client.headers.get("x-sayso-session")
    if not session and protocol.SESSION in meta and (session := wire.value(meta[protocol.SESSION], str)) is None:
        raise RpcError(INVALID_PARAMS, f"{protocol.SESSION} must be a string", status=400)
    if not session and meta:
        session = wire.value(meta.get("sessionId"), str)  # Codex's conversation id.
    if session and (len(session) > _MAX_ID or not session.isprintable()):
        raise RpcError(INVALID_PARAMS, f"a session id must be at most {_MAX_ID} printable characters", status=400)
    return session or client.connection


def subject_of(client: Client, meta: Members) -> dict[str, Any]:
    header = client.headers.get("x-sayso-subject")
    text = bytes(meta.get(protocol.SUBJECT, b"")) if header is None else header.encode(errors="surrogateescape")
    if header is None and not text:
        return {}
    try:
        if len(text) > _MAX_SUBJECT:
            raise BadArguments(f"it is longer than {_MAX_SUBJECT} bytes")
        subject = parse_object(text)
        if not all(type(item) in (str, int, bool) and f"{key}{item}".isprintable() for key, item in subject.items()):
            raise BadArguments("its values must be printable strings, integers or booleans")
    except BadArguments as error:
        where = protocol.SUBJECT if header is None else "X-Sayso-Subject"
        raise RpcError(INVALID_PARAMS, f"{where} must be a JSON object: {error}", status=400) from None
    return subject


def session_key_of(client: Client, meta: Members) -> SessionKey:
    return session_key(client.agent, subject_of(client, meta), session_of(client, meta))


def trace_carriers(client: Client, meta: Members) -> tuple[dict[str, str], ...]:
    """The W3C trace context in `_meta`, then in the headers, where there is one."""
    carriers = []
    if "traceparent" in meta:
        carriers.append({key: text for key in protocol.TRACE_FIELDS if (text := wire.value(meta.get(key), str))})
    if "traceparent" in client.headers:
        fields = ((key, client.headers.get(key)) for key in protocol.TRACE_FIELDS)
        carriers.append({key: text for key, text in fields if text and text.isascii()})
    return tuple(carriers)
