"""JSON Schema 2020-12 as contracts use it: its keywords, and the ways through a schema."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from sayso.config.source import Keys
from sayso.contracts.settings import Mistake
from sayso_policies.conditions import suggest
from sayso_policies.shapes import SENSITIVE, Shape, follow

Schema = dict[str, Any]

JSON_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
FORMATS = (
    *("uuid", "email", "uri", "date-time", "date", "time", "duration", "hostname", "ipv4", "ipv6", "uri-reference"),
    *("uri-template", "iri", "iri-reference", "idn-email", "idn-hostname", "json-pointer", "regex"),
)
UNENFORCED_FORMAT = "x-format"
# Keywords that hold schemas: one, a list of them, or a table of them.
ONE = (
    *("items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "propertyNames", "contains"),
    *("not", "if", "then", "else"),
)
LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
TABLE = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
WORDING = (
    *("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "discriminator"),
    *("contentMediaType", "contentEncoding", "contentSchema"),
)
KEYWORDS = frozenset(
    (
        *(*ONE, *LIST, *TABLE, *WORDING, "$schema", "$id", "$ref", "type", "enum", "const", "default", "format"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
        *("pattern", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "required"),
        *("dependentRequired", "minProperties", "maxProperties"),
    )
)

_INSTEAD = {
    "nullable": 'add "null" to its "type"',
    "dependencies": 'use "dependentRequired"',
    "example": 'use "examples"',
}
_APPLIES_TO: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), ("number", "integer")
    ),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), ("string",)),
    **dict.fromkeys(("items", "minItems", "maxItems", "uniqueItems"), ("array",)),
    **dict.fromkeys(("properties", "required"), ("object",)),
}
_ENDS = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))
_BESIDE = ("allOf", "then", "else", "dependentSchemas", "if", "not")  # These say more of the same value.
DESCRIBING = _BESIDE[:-2]  # The others only test it.
_CHOICES = ("anyOf", "oneOf", "$ref")
VALUES = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems")


def parts(schema: Schema, keywords: Container[str] = frozenset((*ONE, *LIST, *TABLE))) -> list[tuple[Keys, Schema]]:
    """The schemas directly inside one."""
    found: list[tuple[Keys, Schema]] = []
    for keyword, held in schema.items():
        if keyword in keywords:
            if isinstance(held, list) or (keyword in TABLE and isinstance(held, dict)):
                items = held.items() if isinstance(held, dict) else enumerate(held)
                found += [((keyword, step), item) for step, item in items if isinstance(item, dict)]
            elif isinstance(held, dict):
                found.append(((keyword,), held))
    return found


def everything(schema: Schema, keys: Keys = ()) -> Iterator[tuple[Keys, Schema]]:
    todo = [(keys, schema)]
    while todo:
        yield (found := todo.pop())
        todo += [((*found[0], *below), part) for below, part in reversed(parts(found[1]))]


def copied(schema: Schema) -> Schema:
    return dict(msgspec.json.decode(msgspec.json.encode(schema)))


def vetted(declared: Schema, keys: Keys) -> Schema:
    """A copy in one spelling. What a validator would pass over without a word, such as `maxlength`, is a mistake."""
    root = {key: value for key, value in copied(declared).items() if key not in ("$schema", "$id")}
    for at, schema in everything(root, keys):
        for key in schema:
            if (key not in KEYWORDS and not key.startswith("x-")) or key in ("$schema", "$id"):
                hint = f"; {_INSTEAD[key]}" if key in _INSTEAD else suggest(key, KEYWORDS - {key})
                raise Mistake((*at, key), f"is not a keyword of JSON Schema here{hint}")
        for key in idle_keywords(schema):
            raise Mistake((*at, key), f'says nothing of a value of type "{schema["type"]}"')
        if schema.get("format") == "password":
            schema[SENSITIVE] = bool(schema.pop("format"))
        if "format" in schema and schema["format"] not in FORMATS:
            raise Mistake(
                (*at, "format"), f"is not a format that can be enforced{suggest(str(schema['format']), FORMATS)}"
            )
        if "$ref" in schema and not isinstance(follow(root, schema["$ref"]), dict):
            raise Mistake((*at, "$ref"), 'must point to a schema in this one, such as "#/$defs/Address"')
        if type(schema.get(SENSITIVE, True)) is not bool:
            raise Mistake((*at, SENSITIVE), "must be true or false")
        for low, high in ((schema.get(low), schema.get(high)) for low, high in _ENDS):
            if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
                raise Mistake(at, f"can have no value, since {low} is more than {high}")
    return root


def idle_keywords(schema: Schema) -> list[str]:
    kind = schema.get("type")
    return [key for key in schema if kind not in _APPLIES_TO.get(key, (kind,))] if kind in JSON_TYPES else []


def mark(root: Schema, path: Sequence[str]) -> bool:
    """Mark a field as sensitive, through any lists on the way to it. False if there is none."""
    found = [root]
    for name in path:
        holders = [one for schema in found for one in _holders(schema, root)]
        found = [part for one in holders for at, part in parts(one, ["properties"]) if at[-1] == name]
    for schema in found:
        schema[SENSITIVE] = True
    return bool(found)


def secret_names(root: Schema) -> set[str]:
    fields = (one for _, schema in everything(root) for one in parts(schema, ["properties"]))
    return {str(at[-1]) for at, field in fields if any(one.get(SENSITIVE) for one in _holders(field, root))}


def secrets_of(root: Schema) -> Shape | None:
    return Shape.of(root) if any(schema.get(SENSITIVE) for _, schema in everything(root)) else None


def mixes(schema: Schema) -> bool:
    keys = schema.keys()
    return not keys.isdisjoint(_BESIDE) or len(keys & _CHOICES) + (not keys.isdisjoint(VALUES)) > 1


def choices(schema: Schema, root: Schema) -> list[Schema]:
    named = [follow(root, schema["$ref"])] if "$ref" in schema else []
    return [*named, *(part for _, part in parts(schema, _CHOICES[:2]))]


def beside(schema: Schema, root: Schema, keywords: Container[str] = _BESIDE) -> Iterator[Schema]:
    """The other schemas that describe the same value."""
    todo, seen = [schema], {id(schema)}
    while todo:
        one = todo.pop()
        for other in (*choices(one, root), *(part for _, part in parts(one, keywords))):
            if id(other) not in seen:
                seen.add(id(other))
                todo.append(other)
                yield other


def _holders(schema: Schema, root: Schema, depth: int = 0) -> Iterator[Schema]:
    for one in (schema, *beside(schema, root)):
        yield one
        if isinstance(one.get("items"), dict) and depth < 8:
            yield from _holders(one["items"], root, depth + 1)
