"""Keeping the values of a contract's sensitive fields out of the log: where they stand, and wherever they recur."""

import json
import re
from collections.abc import Sequence, Set
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec
import re2

from sayso_policies.arguments import decode
from sayso_policies.redaction import MASK
from sayso_policies.shapes import Shape, type_of

_ALL = f'"{MASK}"'.encode()
_START = 24  # A long value is known by its start, since a message may cut it short.
_WORTH_A_PATTERN = 10 << 20
_SHORTEST_PART, _SHORTEST_ANYWHERE = 3, 6
_MOST_PARTS = 200  # Beyond these, values are found only whole, or the time would grow with the square of the size.


class Veil:
    """One for a call and the calls that it makes. It learns the values as it meets them in their fields."""

    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._parts: list[str] = []
        self._last = (b"", 0)  # What was last masked, and how many values were known by then.

    def json(self, data: bytes, *shapes: Shape | None, names: Set[str] = frozenset()) -> bytes:
        """JSON text without what these shapes mark as sensitive, what stands under these `names`, and known values."""
        marks = [shape for shape in shapes if shape]
        if not (marks or names) and (not self._whole or (data, len(self._whole)) == self._last):
            return data
        hidden = value = decode(data.decode(errors="replace"))
        if isinstance(value, str) and data.lstrip()[:1] != b'"':  # It is ambiguous, so no field can be told.
            return _ALL if marks or names else _encode(self.text(value))
        try:
            for shape in marks:
                hidden = self._fields(hidden, shape)
            hidden = self._named(hidden, names) if names else hidden
            hidden = self._recurrences(hidden, self._parts_in(_encode(hidden)))
            self._last = data if hidden == value else _encode(hidden), len(self._whole)
            return self._last[0]
        except RecursionError:
            return _ALL

    def text(self, text: str, parts: Sequence[str] | None = None) -> str:
        if text in self._whole:
            return MASK
        for part in self._parts if parts is None else parts:
            if part[:_START] not in text:
                continue
            if len(part) < _SHORTEST_ANYWHERE:
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(part)}(?![A-Za-z0-9])", MASK, text)
            else:
                first, *others = text.replace(part, MASK).split(part[:_START])
                text = MASK.join([first, *(other[_shared(other, part[_START:]) :] for other in others)])
        return text

    def _parts_in(self, data: bytes) -> Sequence[str]:
        """Few values recur, and to look for them in all the text at once is far quicker than in each string."""
        starts = [_encode(part[:_START])[1:-1] for part in self._parts]
        if b"\\ud" in data:  # It was written with other escapes.
            return self._parts
        if len(starts) * len(data) > _WORTH_A_PATTERN and not re2.search(b"|".join(map(re2.escape, starts)), data):
            return ()
        return [part for part, start in zip(self._parts, starts, strict=True) if start in data]

    def _fields(self, value: Any, shape: Shape) -> Any:
        """What is out of place is hidden too: a misspelt or misplaced field is as sensitive as the right one."""
        if value is None:
            return None
        if shape.sensitive:
            self._learn(value)
            return MASK
        kind = type_of(value)
        if kind not in shape.types and ({"object", "array"} & (shape.types | {kind})):
            return MASK
        if kind == "array":
            return [self._fields(item, shape.items) for item in value]
        if kind != "object":
            return value
        return {
            key: MASK if shape.closed and key not in shape.names else self._fields(item, shape.field(key))
            for key, item in value.items()
        }

    def _named(self, value: Any, names: Set[str]) -> Any:
        if isinstance(value, list):
            return [self._named(item, names) for item in value]
        if not isinstance(value, dict):
            return value
        self._learn([value[name] for name in value.keys() & names])
        return {key: MASK if key in names else self._named(item, names) for key, item in value.items()}

    def _learn(self, value: Any) -> None:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._learn(item)
        elif value not in (None, "", MASK) and not isinstance(value, bool) and (text := str(value)) not in self._whole:
            self._whole.add(text)
            if len(text) >= _SHORTEST_PART and len(self._whole) <= _MOST_PARTS:
                # As an exception may quote it, or a reply the request that held it.
                data = text.encode(errors="replace")
                quoted = (quote(data, safe=""), quote(data, safe=","), quote_plus(data))
                forms = {text, repr(text)[1:-1], json.dumps(text)[1:-1], *quoted}
                self._parts = sorted([*self._parts, *forms], key=len, reverse=True)

    def _recurrences(self, value: Any, parts: Sequence[str]) -> Any:
        if (kind := type(value)) is str:
            return self.text(value, parts) if parts else MASK if value in self._whole else value
        if kind is dict:
            keys = [self._key(key, at, parts) for at, key in enumerate(value)] if parts else value
            return {key: self._recurrences(item, parts) for key, item in zip(keys, value.values(), strict=True)}
        if kind is list:
            return [self._recurrences(item, parts) for item in value]
        return MASK if len(text := str(value)) >= _SHORTEST_PART and text in self._whole else value

    def _key(self, key: str, position: int, parts: Sequence[str]) -> str:
        """A key may be data too. One that is only words is a field's name, which masking would lose and give away."""
        if len(key) < _SHORTEST_ANYWHERE or key.replace("_", "").isalpha() or (masked := self.text(key, parts)) == key:
            return key
        return f"{masked} {position + 1}"


def _shared(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=lambda number: msgspec.Raw(str(number)))
    except UnicodeEncodeError:  # It holds half a surrogate pair.
        return json.dumps(value).encode()
