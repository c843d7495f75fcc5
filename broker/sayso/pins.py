"""Pins: the definition of each server's tools as first seen, which is what policy is checked against."""

import difflib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from sayso.schemas import Checker
from sayso_audit.reader import Reader
from sayso_audit.store import Claim, Keep, Put

_PREFIX = "pins/"
# What steers a model or a decision. A change to anything else, such as an icon, is simply taken over.
_WATCHED = ("title", "description", "inputSchema", "outputSchema", "annotations")


@dataclass(frozen=True)
class Definition:
    """A tool's definition: its JSON text exactly as the server gave it."""

    text: bytes
    hash: str
    fields: Mapping[str, Any] = field(compare=False)

    @classmethod
    def of(cls, text: bytes) -> "Definition":
        return cls(text, sha256(text).hexdigest(), json.loads(text.decode(errors="replace")))

    def table(self, key: str) -> Mapping[str, Any] | None:
        value = self.fields.get(key)
        return value if isinstance(value, dict) else None

    @cached_property
    def input(self) -> Checker | None:
        return Checker(schema) if (schema := self.table("inputSchema")) else None

    @cached_property
    def output(self) -> Checker | None:
        return Checker(schema) if (schema := self.table("outputSchema")) else None

    def differences(self, other: "Definition", excused: Collection[str] = ()) -> list[str]:
        """`other` may lack the `excused` fields: servers leave out what an older client's revision does not have."""
        if other.hash == self.hash:
            return []
        keys = [key for key in _WATCHED if key not in excused or key in other.fields]
        return [key for key in keys if _unordered(self.fields.get(key)) != _unordered(other.fields.get(key))]


@dataclass(frozen=True)
class Pin:
    pinned: Definition
    changed: Definition | None = None  # What the server now says instead.
    gone: bool = False

    def difference(self) -> list[str]:
        """The change, as the lines of a unified diff."""
        texts = (
            json.dumps(d.fields, indent=2, ensure_ascii=False).split("\n")
            for d in (self.pinned, self.changed or self.pinned)
        )
        return list(difflib.unified_diff(next(texts), next(texts), "pinned", "now", lineterm="", n=2))


ServerPins = Mapping[str, Pin]
Pins = Mapping[str, ServerPins]


def read_pins(reader: Reader) -> dict[str, ServerPins]:
    def pin(pinned: str, changed: str | None, gone: bool) -> Pin:
        later = Definition.of(reader.document(changed)) if changed else None
        return Pin(Definition.of(reader.document(pinned)), later, gone)

    stored = reader.state(_PREFIX)
    return {server: {name: pin(**row) for name, row in json.loads(text).items()} for server, text in stored.items()}


def observe(
    pins: ServerPins, listing: Iterable[Definition], *, whole: bool, excused: Collection[str] = ()
) -> ServerPins:
    """The pins after a listing. One that is not `whole` is one session's view: it hides and clears nothing."""
    seen: dict[str, Pin] = {}
    for definition in listing:
        name = definition.fields["name"]
        if (old := seen.get(name) or pins.get(name)) and old.pinned.differences(definition, excused):
            same = old.changed and not old.changed.differences(definition)
            seen[name] = Pin(old.pinned, old.changed if same else definition)
        elif name not in seen:
            partial = old and (not whole or old.pinned.differences(definition))  # It lacks what was excused.
            seen[name] = Pin(old.pinned, old.changed) if old and partial else Pin(definition)
    absent = {name: Pin(pin.pinned, pin.changed, pin.gone or whole) for name, pin in pins.items() if name not in seen}
    return seen | absent if whole else {**pins, **seen}


def accept(pins: ServerPins, names: Collection[str]) -> ServerPins:
    return {
        name: Pin(pin.changed, None, pin.gone) if pin.changed and name in names else pin for name, pin in pins.items()
    }


def record(server: str, old: ServerPins, new: ServerPins) -> tuple[dict[str, Any], list[Claim]]:
    """The body of the event that logs a change of pins, and the claims that make it."""
    rows = {
        name: {"pinned": pin.pinned.hash, "changed": pin.changed and pin.changed.hash, "gone": pin.gone}
        for name, pin in new.items()
    }
    touched = [name for name, pin in new.items() if old.get(name) != pin]
    documents = {d.hash: d.text for name in touched for d in (new[name].pinned, new[name].changed) if d}
    claims: list[Claim] = [Keep(hash, "schema", text) for hash, text in documents.items()]
    claims.append(Put(_PREFIX + server, msgspec.json.encode(rows).decode()))
    return {"server": server, "tools": {name: rows[name] for name in touched}}, claims


def _unordered(value: Any, key: str = "") -> Any:
    """Servers that build these lists from sets order them differently at each start."""
    if isinstance(value, dict):
        return {name: _unordered(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return sorted(map(repr, value)) if key in ("required", "enum", "type") else [_unordered(item) for item in value]
    return value
