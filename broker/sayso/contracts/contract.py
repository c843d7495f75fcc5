"""One version of a first-party tool, ready to run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec
from semantic_version import Version

from sayso.config.source import Keys, Problem, Source
from sayso.contracts.closing import opened
from sayso.contracts.fitting import Side
from sayso.contracts.formulas import Check, Mapper
from sayso.contracts.functions import Function
from sayso.contracts.keywords import Schema, everything, secret_names
from sayso.contracts.settings import ContractSettings, HandlerSettings
from sayso.contracts.wording import FALLBACK_FIELD
from sayso_policies.shapes import Shape

# What callers rely on, and so what a version's hash covers. The rest may change under a locked version.
Interface = Mapping[str, Any]
_PROMISED = {
    "description",
    "effect",
    "errors",
    "fallback",
    "bind",
    "idempotency",
    "idempotent",
    "retryable",
    "postcondition",
}


@dataclass(frozen=True)
class Handler:
    """`text` says what runs, and is kept in the log under its hash. `lacking` names a variable that is not set."""

    spec: HandlerSettings
    fields: frozenset[str]  # All that it may be given.
    args: Mapper | None
    output: Mapper | None
    function: Function | None
    text: bytes
    lacking: str | None

    @cached_property
    def hash(self) -> str:
        return sha256(self.text).hexdigest()

    def given(self, args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises `Unworkable`."""
        fields = self.args.build({"args": args}) if self.args else args
        return {**fields, **self.spec.fixed} if self.spec.fixed else fields


@dataclass(frozen=True)
class Migration:
    to: "Contract"
    input: Mapper
    output: Mapper
    errors: Mapping[str, str]


@dataclass(eq=False)
class Contract:
    """`offered` is the input without its bound fields. The last three are set once all contracts have been read."""

    spec: ContractSettings
    source: Source
    input: Side
    offered: Side
    output: Side
    fallback: bytes | None
    secret_input: Shape | None
    secret_output: Shape | None
    handler: Handler | None = None
    postcondition: Check | None = None
    migration: Migration | None = None

    def __str__(self) -> str:
        return f"{self.spec.name} {self.spec.version}"

    @cached_property
    def version(self) -> Version:
        return Version(self.spec.version)

    @cached_property
    def major(self) -> str:
        return major_of(self.version)

    @property
    def served(self) -> bool:
        return bool(self.spec.handler or self.spec.migrate)

    @property
    def handled_by(self) -> str | None:
        """What runs it, for people. No variable is filled in."""
        if self.migration:
            return f"version {self.migration.to.spec.version}"
        written = json.loads(self.handler.text) if self.handler else {}
        return next((str(written[kind]) for kind in ("python", "http", "tool") if kind in written), None)

    @cached_property
    def deprecation(self) -> str | None:
        spec = self.spec
        return None if spec.deprecated is None else f"Version {spec.version} is deprecated. {spec.deprecated}".strip()

    @cached_property
    def runs_as(self) -> "Contract":
        """The version whose handler runs, and whose arguments the policy sees."""
        return self.migration.to if self.migration else self

    @cached_property
    def secret_names(self) -> frozenset[str]:
        """For what has no known shape, such as the body of an error."""
        sides = (self.input.declared, self.output.declared) if self.secret_input or self.secret_output else ()
        return frozenset(name for side in sides for name in secret_names(side))

    @cached_property
    def plain(self) -> bool:
        """Whether an output that fits is all there is to its result."""
        return not (self.migration or self.needs_veil or (self.handler and self.handler.output))

    @cached_property
    def needs_veil(self) -> bool:
        """Whether a call to it, or the check of its effect, can hold a sensitive value."""
        own = (self.secret_input, self.secret_output, self.runs_as.secret_input, self.runs_as.secret_output)
        return any(own) or self.runs_as.postcondition is not None

    @cached_property
    def interface(self) -> Interface:
        promised = self.spec.model_dump(mode="json", include=_PROMISED, exclude_defaults=True)
        sides = {"input": self.input.declared, "output": self.output.declared}
        whole = msgspec.to_builtins({"name": self.spec.name, "version": self.spec.version, **promised, **sides})
        for schema in (schema for side in sides for _, schema in everything(whole[side])):
            schema.get("required", []).sort()  # Order promises nothing.
            schema.get("enum", []).sort(key=repr)
        return dict(whole)

    @cached_property
    def text(self) -> bytes:
        return text_of(self.interface)

    @cached_property
    def hash(self) -> str:
        return sha256(self.text).hexdigest()

    @cached_property
    def published_output(self) -> Schema:
        declared = opened(self.output.declared)
        if self.runs_as.fallback is None and self.fallback is None:
            return declared
        note = {"type": "string", "description": "Present only if the tool failed, and this is a stand-in."}
        return declared | {"properties": declared.get("properties", {}) | {FALLBACK_FIELD: note}}

    def problem(self, keys: Keys, text: str, *, warning: bool = False) -> Problem:
        return self.source.problem(keys, text, "warning" if warning else "error")


def major_of(version: Version) -> str:
    """What a breaking change must raise. Before 1.0.0 that is the second number."""
    return str(version.major) if version.major else f"0.{version.minor}"


def text_of(interface: Interface) -> bytes:
    return msgspec.json.encode(interface, order="sorted")
