"""For whom and in which run a request is made, as every door reads it."""

from typing import Any

from sayso_policies.arguments import BadArguments, parse

_MAX_ID, _MAX_SUBJECT = 256, 4096


def session_id(session: str | None) -> str | None:
    if session and (len(session) > _MAX_ID or not session.isprintable()):
        raise BadArguments(f"a session id must be at most {_MAX_ID} printable characters")
    return session or None


def subject(text: bytes, where: str = "X-Sayso-Subject") -> dict[str, Any]:
    try:
        if len(text) > _MAX_SUBJECT:
            raise BadArguments(f"it is longer than {_MAX_SUBJECT} bytes")
        fields = parse(text)
        if not all(type(item) in (str, int, bool) and f"{key}{item}".isprintable() for key, item in fields.items()):
            raise BadArguments("its values must be printable strings, integers or booleans")
    except BadArguments as error:
        raise BadArguments(f"{where} must be a JSON object: {error}") from None
    return fields


def idempotency_key(text: str | None) -> str | None:
    """The header's draft standard puts the key in quotes, and most clients do not."""
    if text is not None and not (text := text.strip('"')):
        raise BadArguments("an idempotency key must be text, and not empty")
    return text
