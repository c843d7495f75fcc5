"""Reading arguments so that a condition sees what the tool will see.

Servers differ on duplicate keys, on the case of keys, on "true" where a boolean belongs and on digits that a double
cannot hold; and CEL cuts strings at NUL. Where two readers could disagree, the condition fails instead of guessing.
"""

import json
import re
from decimal import Decimal
from typing import Any

from sayso_policies.shapes import Shape, type_of
from sayso_policies.syntax import Path, spell

_UNREADABLE = re.compile("[\0\ud800-\udfff]")
_DIGITS_OF_A_DOUBLE = 15
_ABNORMAL_URI = re.compile(
    r"""^[a-z0-9+.-]*[A-Z][A-Za-z0-9+.-]*:                # A capital in the scheme
    | (?i:([/:]|%2f|%5c)\.\.?($|[/?\#]|%2f|%5c))        # A dot segment
    | ^file:.*%(?i:2f|5c)                               # An escaped slash in a file's path
    | %(?i:2[de]|3\d|[46][1-9a-f]|[57][0-9a]|5f|7e)     # An escaped letter, digit or one of -._~
    | ^\ | \ $ | [\x00-\x1f\\]                          # What parsers strip or turn into a slash
    | ^[^/]*://(:?@|[^/?\#]*(:@|:(0\d*)?($|[/?\#])))     # An empty user or password; an empty or padded port
    | ^(https?|file):(?!//) | ^https?:/// | ^file://(localhost|//)
    | ^(https?|file)://[^/?\#]*([A-Z]|:(80|443)($|[/?\#]))   # A capital in the host, or a default port
    """,
    re.VERBOSE,
)


class BadArguments(ValueError):
    """The text is not an unambiguous JSON object."""


class LongNumber(str):
    """A literal that a double would round. It travels unchanged, and no condition can read it."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        twice = next(key for key, _ in pairs if result.pop(key, pairs) is pairs)
        raise BadArguments(f"the key {json.dumps(twice[:80])} appears twice")
    return result


def fraction(literal: str) -> float | LongNumber:
    value = float(literal)
    if len(literal) <= _DIGITS_OF_A_DOUBLE and (1e-300 < abs(value) < 1e300 or "e" not in literal.lower()):
        return value
    return value if len(literal) < 400 and abs(value) < 1e300 and _exact(literal, value) else LongNumber(literal)


def _exact(literal: str, value: float) -> bool:
    try:
        return Decimal(literal) == Decimal(repr(value))
    except ArithmeticError:
        return False


def _constant(name: str) -> None:
    raise BadArguments(f"{name} is not JSON")


_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=fraction, parse_constant=_constant)


def decode(text: str) -> Any:
    """Any JSON value, or the text itself if it is not unambiguous JSON."""
    try:
        return _decoder.decode(text)
    except (ValueError, RecursionError):
        return text


def parse(text: bytes) -> dict[str, Any]:
    try:
        args = _decoder.decode(text.decode())
    except RecursionError:
        raise BadArguments("they are nested too deeply") from None
    except UnicodeDecodeError:
        raise BadArguments("they are not UTF-8") from None
    except ValueError as error:
        raise BadArguments(str(error).partition(";")[0]) from None
    if not isinstance(args, dict):
        raise BadArguments(f"they must be a JSON object, not {type_of(args)}")
    return args


def misread(value: Any, shape: Shape, path: Path, at: int = 1) -> str | None:
    """Why a condition that reads `path` might not see what the tool will, if it might not."""
    if at == len(path):
        return _unreadable(value, shape, path)
    step = path[at]
    if step is None and isinstance(value, list):
        element = shape.child(None)
        return next(filter(None, (misread(item, element, path, at + 1) for item in value)), None)
    if step is None or not isinstance(value, dict):
        return _unreadable(value, shape, path[:at])
    if not shape.names.issuperset(value):
        for key in value.keys() - shape.names - {step}:
            if key.casefold() == step.casefold() or _UNREADABLE.search(key):
                return f"the key {json.dumps(key[:80])} could be taken for {spell(path[: at + 1])}"
    return misread(value[step], shape.child(step), path, at + 1) if step in value else None


def _unreadable(value: Any, shape: Shape, path: Path) -> str | None:
    if type(value) is LongNumber:
        return f"{spell(path)} has more digits than can be compared"
    found = type_of(value)
    if found not in shape.types and value is not None:
        return f"{spell(path)} is of type {found}, but the tool takes {' or '.join(sorted(shape.types))}"
    if found == "string":
        if "\0" in value or (not value.isascii() and _UNREADABLE.search(value)):
            return f"{spell(path)} holds a NUL or half a surrogate pair"
        if shape.normalized and (odd := _ABNORMAL_URI.search(value)):
            return f"{spell(path)} is not in normal form at {json.dumps(odd[0][-20:])}, and may be read as another URI"
    elif found == "array":
        element, below = shape.child(None), (*path, None)
        return next(filter(None, (_unreadable(item, element, below) for item in value)), None)
    elif found == "object":
        for key, item in value.items():
            known = shape.child(key) if key in shape.names else _ANY
            if problem := _unreadable(key, _ANY, path) or _unreadable(item, known, (*path, key[:80])):
                return problem
    return None


_ANY = Shape.of(None)
