"""What a request says about itself: that it is well formed, its era, and for whom it is made."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw

from sayso.sessions import session_key
from sayso_adapters.http import identity
from sayso_adapters.mcp import protocol, spans, wire
from sayso_adapters.mcp.exchange import Client, Exchange, Profile, profile_of
from sayso_adapters.mcp.protocol import HEADER_MISMATCH, INVALID_PARAMS, INVALID_REQUEST
from sayso_adapters.mcp.wire import Members, Message, RpcError
from sayso_policies.arguments import BadArguments

_MAX_CAPABILITIES, _MAX_INFO, _MAX_BATCH = 1024, 256, 100
_ID_STARTS = b'"-0123456789'


def split(data: bytes, version: str) -> list[bytes] | None:
    """The messages of a batch, or None if this is none."""
    if data[:1] == b"{" or (parts := wire.elements(data)) is None:
        return None
    if version not in protocol.LEGACY[:2] or not 0 < len(parts) <= _MAX_BATCH:
        text = f"a batch needs MCP {protocol.LEGACY[1]}, and from 1 to {_MAX_BATCH} messages"
        raise RpcError(INVALID_REQUEST, text, status=400)
    return list(map(bytes, parts))


def read(data: bytes, depth: int) -> Message:
    """A client's message, or an error that says what is wrong with it."""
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


def legacy_profile(message: Message) -> Profile:
    """What an `initialize` request says of its client."""
    params = message.params or {}
    if (asked := wire.value(params.get("protocolVersion"), str)) is None:
        raise RpcError(INVALID_PARAMS, '"protocolVersion" is missing')
    return _profile(
        asked if asked in protocol.LEGACY else protocol.LEGACY[-1], params.get("capabilities"), params.get("clientInfo")
    )


def modern_profile(message: Message, meta: Members, headers: Mapping[str, str] | None) -> Profile:
    """The envelope that every modern request carries. Over HTTP, the headers must repeat the body."""
    version, capabilities = wire.value(meta.get(protocol.VERSION), str), meta.get(protocol.CAPABILITIES)
    if version is None or bytes(capabilities or b"")[:1] != b"{":
        raise RpcError(INVALID_PARAMS, f'"_meta" needs {protocol.VERSION} and {protocol.CAPABILITIES}', status=400)
    if headers is not None:
        key = protocol.NAMED_BY.get(message.method or "")
        name = wire.value((message.params or {}).get(key), str) if key else None
        for header, value in (("MCP-Protocol-Version", version), ("Mcp-Method", message.method), ("Mcp-Name", name)):
            if value is not None and not protocol.header_says(headers.get(header.lower()), value):
                raise RpcError(HEADER_MISMATCH, f"the {header} header does not match the body", status=400)
    if version not in protocol.MODERN:
        data = {"supported": protocol.MODERN, "requested": version}
        raise RpcError(protocol.UNSUPPORTED_VERSION, "unsupported protocol version", data, status=400)
    return _profile(version, capabilities, meta.get(protocol.CLIENT_INFO))


def exchange_of(client: Client, params: Members, meta: Members, send: Callable[[bytes], bool]) -> Exchange:
    try:
        named, subject = _named_session(client, meta), _subject_of(client, meta)
        conversation = identity.session_id(wire.value(meta.get("sessionId"), str)) if meta else None  # Codex sends it.
    except BadArguments as error:
        raise RpcError(INVALID_PARAMS, str(error), status=400) from None
    # A server's link follows the connection before the conversation, since lists and streams name no conversation.
    home = session_key(client.agent, subject, named or client.connection or conversation)
    exchange = Exchange(client, params, meta, send, subject, named or conversation or client.connection, home)
    if protocol.LOG_LEVEL in meta:
        exchange.level = wire.value(meta[protocol.LOG_LEVEL], str)
        if exchange.level not in protocol.LEVELS:
            raise RpcError(INVALID_PARAMS, f"{protocol.LOG_LEVEL} is not a log level", status=400)
    return exchange


def _profile(version: str, capabilities: Raw | None, info: Raw | None) -> Profile:
    """A legacy client's profile travels in its session id, so whatever is large is left out."""
    if capabilities and len(capabilities) > _MAX_CAPABILITIES:
        capabilities = wire.raw({name: {} for name in protocol.QUESTIONS.values() if wire.at(capabilities, name)})
    if info and len(info) > _MAX_INFO:
        info = wire.raw({key: (wire.value(wire.at(info, key), str) or "")[:100] for key in ("name", "version")})
    return profile_of(version, bytes(capabilities or b"{}"), bytes(info) if info and bytes(info)[:1] == b"{" else None)


def _named_session(client: Client, meta: Members) -> str | None:
    session = client.headers.get("x-sayso-session")
    if not session and protocol.SESSION in meta and (session := wire.value(meta[protocol.SESSION], str)) is None:
        raise BadArguments(f"{protocol.SESSION} must be a string")
    return identity.session_id(session) if session else None


def _subject_of(client: Client, meta: Members) -> dict[str, Any]:
    if (header := client.headers.get("x-sayso-subject")) is not None:
        return identity.subject(header.encode(errors="surrogateescape"))
    return identity.subject(bytes(meta[protocol.SUBJECT]), protocol.SUBJECT) if protocol.SUBJECT in meta else {}


def idempotency_key(exchange: Exchange) -> str | None:
    """The request's own comes first: a client may send one header with all its requests."""
    if (given := exchange.meta.get(protocol.IDEMPOTENCY_KEY)) is None and "idempotency-key" not in exchange.headers:
        return None
    try:
        return identity.idempotency_key(
            wire.value(given, str) or "" if given else exchange.headers.get("idempotency-key")
        )
    except BadArguments as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None


def trace_carriers(headers: Mapping[str, str], meta: Members) -> tuple[dict[str, str], ...]:
    """The W3C trace context in `_meta`, then in the headers, where there is one."""
    if "traceparent" not in meta:
        return spans.carriers_in(headers)
    own = {key: text for key in protocol.TRACE_FIELDS if (text := wire.value(meta.get(key), str))}
    return (own, *spans.carriers_in(headers))
