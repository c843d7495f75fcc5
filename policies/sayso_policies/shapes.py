"""What a JSON Schema says about a value, in the few terms that conditions are checked in.

A shape errs on the wide side: it admits every value that its schema does, and perhaps more.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = frozenset([*_TYPES.values(), "null"])
_MAX_DEPTH, _MAX_CHOICES = 12, 200
NORMALIZED_URI = "sayso-normalized-uri"
SENSITIVE = "x-sensitive"
_TOO_INTRICATE = {SENSITIVE: True}  # It admits anything, and might hold anything.
# What a shape does not follow a value into.
_UNFOLLOWED = ("patternProperties", "prefixItems", "contains", "then", "else", "dependentSchemas", "unevaluatedItems")

Schema = Mapping[str, Any]


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "other")


class Shape:
    """A value that fits one of several flat schemas."""

    def __init__(self, schemas: Sequence[Any], root: Any = None) -> None:
        self._root = root
        self._budget = _MAX_CHOICES * 10
        self._choices = [choice for schema in schemas for choice in self._flatten(schema, 0)] or [{}]
        self._children: dict[str | None, Shape] = {}

    @classmethod
    def of(cls, schema: Schema | None) -> "Shape":
        return cls([schema], schema)

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset().union(*map(_types, self._choices))

    @cached_property
    def values(self) -> list[Any] | None:
        """Every value allowed, where the schema lists them."""
        listed = [_values(choice) for choice in self._choices]
        return None if None in listed else [value for values in listed for value in values or ()]

    @cached_property
    def whole(self) -> bool:
        """Whether every number allowed is an integer."""
        return all(choice.get("type") in ("integer", ["integer", "null"]) for choice in self._of_type("number"))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        numbers = self._of_type("number")
        low = min((_bound(choice, "minimum", "exclusiveMinimum", -math.inf) for choice in numbers), default=-math.inf)
        high = max((_bound(choice, "maximum", "exclusiveMaximum", math.inf) for choice in numbers), default=math.inf)
        return low, high

    @cached_property
    def normalized(self) -> bool:
        """Whether it is a URI that its reader will bring to normal form."""
        return any(choice.get("format") == NORMALIZED_URI for choice in self._choices)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for choice in self._choices for name in _properties(choice))

    @cached_property
    def closed(self) -> bool:
        """Whether the schema lists an object's keys, and says nothing of others."""
        return all(
            "properties" in choice
            and all(choice.get(key, False) is False for key in ("additionalProperties", "unevaluatedProperties"))
            and "patternProperties" not in choice
            for choice in self._of_type("object")
        )

    @cached_property
    def sealed(self) -> bool:
        """Whether it says outright that an object has no keys but those that it lists."""
        return self.closed and all(choice.get("additionalProperties") is False for choice in self._of_type("object"))

    @cached_property
    def sensitive(self) -> bool:
        unfollowed = repr([choice.get(key) for choice in self._choices for key in _UNFOLLOWED])
        return True in self.said(SENSITIVE) or SENSITIVE in unfollowed or "$ref" in unfollowed

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The defaults of an object's keys, unless it may be one of several objects."""
        found = {name: self.child(name).said("default") for name in sorted(self.names)}
        single = len(self._of_type("object")) == 1
        return {name: values[0] for name, values in found.items() if single and values and values[0] is not None}

    @cached_property
    def items(self) -> "Shape":
        return Shape(self._item_schemas(), self._root)

    @property
    def choices(self) -> Sequence[Schema]:
        return self._choices

    def said(self, keyword: str) -> list[Any]:
        return [choice[keyword] for choice in self._choices if keyword in choice]

    def field(self, name: str) -> "Shape":
        """`child` for a key that comes with a value, of which there is no end."""
        return self.child(name if name in self.names else "\0")

    def lacks(self, name: str) -> bool:
        """Whether the schema lists its keys, and this is not among them."""
        return name not in self.names and all(map(_lists_its_keys, self._of_type("object")))

    def requires(self, name: str) -> bool:
        return all(name in _required(choice) for choice in self._of_type("object"))

    def child(self, step: str | None) -> "Shape":
        """The shape of a key's value, or with None of a list's elements."""
        if step not in self._children:
            if step is None:
                keys = [{"type": "string"}] if "object" in self.types else []
                schemas = keys + self._item_schemas()
            else:
                holders = [c for c in self._of_type("object") if step in _properties(c) or not _lists_its_keys(c)]
                schemas = [_properties(c).get(step, _other_values(c)) for c in holders]
            self._children[step] = Shape(schemas, self._root)
        return self._children[step]

    def _item_schemas(self) -> list[Any]:
        return [None if "prefixItems" in choice else choice.get("items") for choice in self._of_type("array")]

    def _of_type(self, name: str) -> list[Schema]:
        return [choice for choice in self._choices if name in _types(choice)]

    def _flatten(self, schema: Any, depth: int) -> list[Schema]:
        self._budget -= 1
        if not isinstance(schema, Mapping):
            return [{}]
        if depth > _MAX_DEPTH or self._budget < 0:
            return [_TOO_INTRICATE]
        parts = [self._flatten(part, depth + 1) for part in _list(schema.get("allOf"))]
        if "$ref" in schema:
            parts.append(self._flatten(follow(self._root, schema["$ref"]), depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if options := _list(schema.get(keyword)):
                parts.append([choice for option in options for choice in self._flatten(option, depth + 1)])
        # Conditional branches add names and promise nothing else.
        dependents = _mapping(schema.get("dependentSchemas")).values()
        for branch in filter(None, (schema.get("then"), schema.get("else"), *dependents)):
            names = [name for choice in self._flatten(branch, depth + 1) for name in _properties(choice)]
            parts.append([{"properties": dict.fromkeys(names, True)}] if names else [{}])
        choices: list[Schema] = [schema]
        for part in parts:
            if len(choices) * len(part) > _MAX_CHOICES:
                return [_TOO_INTRICATE]
            choices = [_merge(choice, other) for choice in choices for other in part]
        return choices


def follow(root: Any, reference: Any) -> Any:
    """What a `$ref` within the same document points to, if anything."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]):
        node = dict(enumerate(node)).get(int(step)) if _list(node) and step.isdecimal() else _mapping(node).get(step)
    return node


def _merge(one: Schema, other: Schema) -> Schema:
    merged = {**other, **one, "required": _required(one) + _required(other)}
    if "properties" in merged:
        ours, theirs = _properties(one), _properties(other)
        both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
        merged["properties"] = {**theirs, **ours, **both}
    return merged


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _properties(schema: Schema) -> Schema:
    return _mapping(schema.get("properties"))


def _required(schema: Schema) -> list[Any]:
    return _list(schema.get("required"))


def _other_values(schema: Schema) -> Any:
    return None if "patternProperties" in schema else schema.get("additionalProperties")


def _lists_its_keys(schema: Schema) -> bool:
    others = schema.get("additionalProperties")
    if "patternProperties" in schema or (isinstance(others, Mapping) and others):
        return False
    return bool(_properties(schema)) or others is False or ("properties" in schema and others is None)


def _values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    if schema.get("type") == "null":
        return [None]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _types(schema: Schema) -> frozenset[str]:
    if values := _values(schema):
        return frozenset(map(type_of, values))
    declared = schema.get("type")
    names = {"number" if name == "integer" else str(name) for name in _list(declared) or [declared]}
    return frozenset(names) if names <= _EVERY_TYPE else _EVERY_TYPE


def _bound(schema: Schema, inclusive: str, exclusive: str, widest: float) -> float:
    bound: float = schema.get(exclusive, widest)
    if type_of(bound) == "number" and abs(bound) < 2**53:
        return math.nextafter(bound, -widest)
    bound = schema.get(inclusive, widest)
    return bound if type_of(bound) == "number" and abs(bound) < 2**53 else widest
