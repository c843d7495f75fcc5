"""A drafted contract, and its file."""

import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import tomli_w

from sayso.config.source import ConfigError, Source
from sayso.config.variables import Variables
from sayso.contracts import building, notation
from sayso.contracts.handling import handler_of
from sayso.contracts.keywords import Schema
from sayso.contracts.settings import Mistake

_LONGEST_NAME = 45  # Model APIs stop at 64 characters, and clients add a prefix of their own.


class Inexpressible(Exception):
    """No contract can be drafted for this."""


@dataclass
class Draft:
    """`notes` say what it leaves out of its `origin`. With no `text`, they say why there is none."""

    origin: str
    name: str = ""
    text: str | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def finish(self, keys: dict[str, Any], input: Schema, output: Schema, handler: dict[str, Any]) -> None:
        """Write its text, provided that it loads."""
        data = {"name": self.name, "version": "1.0.0", **keys, "input": _short(input), "output": _short(output)}
        remarks = [f"Drafted from {self.origin}. Check its effect, and remove the fields that agents do not need."]
        remarks += [f"Left out: {note}." for note in self.notes]
        lines = (
            line
            for remark in remarks
            for line in textwrap.wrap("".join(c if c.isprintable() else " " for c in remark), 110)
        )
        try:
            data = {key: value for key, value in (data | {"handler": handler}).items() if value != ""}
            text = "".join(f"# {line}\n" for line in lines) + tomli_w.dumps(data)
            text.encode()
            source = Source(Path(f"{self.name}.toml"), text)
            with building.located(source):
                handler_of(building.build(source, Variables({})))
        except ConfigError as error:
            raise Inexpressible(error.problems[0].text) from None
        except (TypeError, ValueError) as error:
            raise Inexpressible(f"TOML cannot hold it: {error}") from None
        self.text = text


def tool_name(words: str, taken: Collection[str]) -> str:
    """In snake case, short enough for every client, and not among those `taken`."""
    name = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()).strip("_")
    name = name if name[:1].isalpha() else f"tool_{name}"
    if len(name) > _LONGEST_NAME or name in taken:
        return (
            f"{name[: _LONGEST_NAME - 7]}_{sha256(f'{words}{len(taken) * (name in taken)}'.encode()).hexdigest()[:6]}"
        )
    return name


def _short(schema: Schema) -> dict[str, Any]:
    schema = {key: value for key, value in schema.items() if key != "description"}
    try:
        if "properties" in schema and notation.schema_of(fields := notation.fields_of(schema), ("",)) == schema:
            return fields
    except Mistake:
        pass
    return schema if "properties" in schema else {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
