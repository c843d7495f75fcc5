"""From a contract's fields to an HTTP request. A field stays the one segment, parameter or header that it was given."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from sayso.contracts.attempts import Unconvertible
from sayso.contracts.contract import Handler
from sayso.contracts.settings import PLACEHOLDER
from sayso.ports import Misfit

_WRITTEN = "%/:=&?~+!$,;'@()*[]"  # What the contract's author may have meant as it stands.
_NO_BODY = ("GET", "DELETE")


class Outgoing(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None


def request_for(handler: Handler, fields: Mapping[str, Any]) -> Outgoing:
    """Raises `Unconvertible` for a value that would change the request's meaning."""
    spec = handler.spec
    method, _, template = (spec.http or "").partition(" ")
    pieces = PLACEHOLDER.split(template)
    url, headers = "", {}
    query: list[tuple[str, str]] = []
    for index, piece in enumerate(pieces):
        url += quote(piece, _WRITTEN) if index % 2 == 0 else _segment(piece, fields.get(piece), in_path="?" not in url)
    has_members = method not in _NO_BODY and handler.fields.union(fields).difference(spec.send, pieces[1::2])
    body: Any = {} if has_members else None
    for name, value in fields.items():
        place, _, called = spec.send.get(
            name, "" if name in pieces[1::2] else "query" if body is None else "member"
        ).partition(":")
        if place == "query":
            query += _pairs(called or name, value)
        elif place == "csv" and value not in (None, []):
            query.append((called or name, _joined(name, value)))
        elif place == "header" and value is not None:
            headers[called] = text = _joined(name, value)
            if not (text.isascii() and text.isprintable()) or text != text.strip():
                raise Unconvertible([Misfit(name, "expected plain ASCII on one line")])
        elif place == "member":
            body[name] = value
    body = next((fields[name] for name, place in spec.send.items() if place == "body" and name in fields), body)
    if query:
        url += ("&" if "?" in url else "?") + urlencode(query, quote_via=quote, safe=",")
    if body is None:
        return Outgoing(method, url, headers, None)
    headers["Content-Type"] = "application/x-www-form-urlencoded" if spec.form else "application/json"
    pairs = (pair for name, value in body.items() for pair in _pairs(name, value)) if spec.form else None
    return Outgoing(method, url, headers, urlencode(list(pairs)).encode() if pairs else msgspec.json.encode(body))


def _segment(name: str, value: Any, *, in_path: bool) -> str:
    text = "" if value is None else _joined(name, value)
    # Some servers decode a path before they route it, so an escaped slash would not keep ".." in its place.
    if in_path and not {"", ".", ".."}.isdisjoint(part.partition(";")[0] for part in re.split(r"[/\\]", text)):
        raise Unconvertible([Misfit(name, 'expected text that is not empty, and has no empty, "." or ".." part')])
    return quote(text, safe="")


def _pairs(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A list repeats its name, and an object's members are `name[member]`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _pairs(f"{name}[{key}]", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _pairs(f"{name}[{index}]" if isinstance(item, dict | list) else name, item)
    elif value is not None:
        yield name, _scalar(value)


def _joined(name: str, value: Any) -> str:
    items = [_scalar(item) for item in value] if isinstance(value, list) else None
    if items and any("," in item for item in items):
        raise Unconvertible([Misfit(name, "expected items without commas")])
    return _scalar(value) if items is None else ",".join(items)


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
