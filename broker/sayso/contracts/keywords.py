"""JSON Schema 2020-12 as contracts use it: its keywords, and what Sayso adds to a schema that a contract declares."""

from collections.abc import Container, Iterator
from typing import Any

import msgspec

from sayso.config.source import Keys
from sayso.contracts.settings import Mistake
from sayso_policies.conditions import suggest
from sayso_policies.shapes import SENSITIVE, Shape, follow

Schema = dict[str, Any]

FORMATS = (
    *("uuid", "email", "uri", "date-time", "date", "time", "duration", "hostname", "ipv4", "ipv6", "uri-reference"),
    *("uri-template", "iri", "iri-reference", "idn-email", "idn-hostname", "json-pointer", "regex"),
)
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
_ENDS = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))
_BESIDE = ("allOf", "then", "else", "dependentSchemas", "if", "not")  # These say more of the same value.
_CHOICES = ("anyOf", "oneOf", "$ref")
_VALUES = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems")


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


def closed(declared: Schema) -> Schema:
    """A copy in which an object that lists its fields has no others, unless it says that it may."""
    root = copied(declared)
    shared = {id(part) for _, schema in everything(root) if _mixes(schema) for part in _beside(schema, root)}
    todo, seen = [root], set()
    while todo:
        if id(schema := todo.pop()) in seen:
            continue
        seen.add(id(schema))
        others = list(_beside(schema, root))
        if others and not _mixes(schema) and shared.isdisjoint(map(id, others)):
            todo += _choices(schema, root)  # Each is the whole value, and is closed by itself.
            continue
        group = [schema, *_beside(schema, root, _BESIDE[:-2])]  # What only tests the value does not describe it.
        says = any(key in one for one in group for key in ("additionalProperties", "unevaluatedProperties"))
        if not says and any("properties" in one for one in group):
            schema["unevaluatedProperties" if others else "additionalProperties"] = False
        # Where two of them describe one field, closing either would shut out what the other allows.
        names = [name for one in group for name in one.get("properties", ())]
        todo += (part for one in group for at, part in parts(one, _VALUES) if not others or names.count(at[-1]) < 2)
    return root


def mark(root: Schema, path: str) -> bool:
    """Mark the field at a dotted path as sensitive. False if there is none."""
    found = [root]
    for name in path.split("."):
        holders = [one for schema in found for one in _holders(schema, root)]
        found = [part for one in holders for at, part in parts(one, ["properties"]) if at[-1] == name]
    for schema in found:
        schema[SENSITIVE] = True
    return bool(found)


def secrets_of(root: Schema) -> Shape | None:
    return Shape.of(root) if any(schema.get(SENSITIVE) for _, schema in everything(root)) else None


def _mixes(schema: Schema) -> bool:
    keys = schema.keys()
    return not keys.isdisjoint(_BESIDE) or len(keys & _CHOICES) + (not keys.isdisjoint(_VALUES)) > 1


def _choices(schema: Schema, root: Schema) -> list[Schema]:
    named = [follow(root, schema["$ref"])] if "$ref" in schema else []
    return [*named, *(part for _, part in parts(schema, _CHOICES[:2]))]


def _beside(schema: Schema, root: Schema, keywords: Container[str] = _BESIDE) -> Iterator[Schema]:
    """The other schemas that describe the same value."""
    todo, seen = [schema], {id(schema)}
    while todo:
        one = todo.pop()
        for other in (*_choices(one, root), *(part for _, part in parts(one, keywords))):
            if id(other) not in seen:
                seen.add(id(other))
                todo.append(other)
                yield other


def _holders(schema: Schema, root: Schema, depth: int = 0) -> Iterator[Schema]:
    for one in (schema, *_beside(schema, root)):
        yield one
        if isinstance(one.get("items"), dict) and depth < 8:
            yield from _holders(one["items"], root, depth + 1)
