"""Another's schema, of any common dialect, as one that a contract enforces. What does not carry over is noted."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

import jsonschema_rs

from sayso.contracts.keywords import FORMATS, KEYWORDS, LIST, ONE, TABLE, WORDING, Schema, idle_keywords
from sayso_adapters.drafts.draft import Inexpressible
from sayso_policies.shapes import SENSITIVE, Shape, follow

_INLINE_NODES, _MOST_NODES = 400, 50_000
# These say nothing of what is valid.
_REMARKS = {*WORDING, "example", "xml", "externalDocs", "$schema", "$id", "$defs", "definitions", "$anchor"} - {
    "description"
}


class _TooLarge(Exception):
    pass


class Converter:
    """One for each side of a contract. Shared and recursive schemas go to `definitions` only if they must."""

    def __init__(self, document: Any, side: Literal["input", "output"], note: Callable[[str], None]) -> None:
        self.definitions: dict[str, Any] = {}
        self._document, self._side, self._note = document, side, note
        self._names: dict[str, str] = {}
        self._left_out: set[str] = set()
        self._budget, self._inline = 0, True

    def convert(self, schema: Any) -> Schema:
        """Its top is never a reference, so that its fields can be told."""
        try:
            self._inline, self._budget = True, _INLINE_NODES
            return self._schema(schema, True)
        except (_TooLarge, RecursionError):
            self._inline, self._budget = False, _MOST_NODES
        try:
            return self._schema(schema, True)
        except (_TooLarge, RecursionError):
            raise Inexpressible(f"its {self._side} is too large, or refers only to itself") from None

    def as_output(self, given: Any) -> Schema:
        """As a handler gives it: an object as it is, and any other value as `result`."""
        schema = self.convert(given)
        types = Shape([schema], self.rooted({})).types
        if "object" not in types:
            return {"type": "object", "properties": {"result": schema}, "required": ["result"]}
        if not (says_more := schema.keys() - {"type", "description"}) or types - {"null"} != {"object"}:
            if says_more:
                self._note("the shape of its answer, which is not always an object")
            return {"type": "object", "additionalProperties": True}
        return schema | {"type": "object"}

    def rooted(self, schema: Schema) -> Schema:
        return schema | ({"$defs": self.definitions} if self.definitions else {})

    def _schema(self, given: Any, top: bool = False) -> Schema:
        self._budget -= 1
        if self._budget < 0:
            raise _TooLarge
        if not isinstance(given, dict):
            return {"not": {}} if given is False else {}
        schema: Schema = {}
        for key, value in given.items():
            if key not in _REMARKS and not str(key).startswith("x-") and key not in ("$ref", "nullable", "default"):
                schema |= self._keyword(str(key), value, given, top)
        if given.get("default") is not None:  # Sayso would send it, and an update would then overwrite the field.
            schema["description"] = (
                f"{schema.get('description', '')} Default: {json.dumps(given['default'], ensure_ascii=False)}.".strip()
            )
        if "$ref" in given:
            target = self._reference(given["$ref"], top)
            schema = (
                target | schema
                if schema.keys() <= {"description"}
                else schema | {"allOf": [target, *schema.get("allOf", ())]}
            )
        return self._tidied(_merged(schema), given)

    def _keyword(self, key: str, value: Any, given: Schema, top: bool) -> Schema:
        if key == "items" and isinstance(value, list):
            return {"prefixItems": [self._schema(item) for item in value]}
        if key in ONE:
            return {key: value if isinstance(value, bool) else self._schema(value)}
        if key in LIST and isinstance(value, list):
            # The service tells its alternatives apart. To demand exactly one would refuse values that it takes.
            name = "anyOf" if key == "oneOf" and "anyOf" not in given else key
            if name != key and self._side == "input":
                self._note('"oneOf" is enforced as "anyOf"')
            return {name: [self._schema(item, top and key == "allOf") for item in value]}
        if key in TABLE and isinstance(value, dict):
            return {key: {str(name): self._schema(item) for name, item in value.items() if not self._absent(item)}}
        if key in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):  # OpenAPI 3.0
            inclusive = key.removeprefix("exclusive").lower()
            return {key: given[inclusive]} if value and inclusive in given else {}
        if key == "format":
            return self._format(value)
        if key == "required" and isinstance(value, list):
            return {key: list(map(str, value))}
        if key == "description":
            return {key: " ".join(str(value).split())} if str(value).strip() else {}
        if key in KEYWORDS and _valid(key, value):
            return {key: value}
        self._note(f'the {self._side} has "{key}"{f" = {value!r:.60}" * (key in KEYWORDS)}, which is not enforced')
        return {}

    def _format(self, name: Any) -> Schema:
        if name == "password":
            return {SENSITIVE: True}
        if name in FORMATS:
            return {"format": name}
        if name == "binary":
            raise Inexpressible(f"its {self._side} holds a file")
        self._note(f'the format "{name}" is not enforced')
        return {}

    def _reference(self, reference: Any, top: bool) -> Schema:
        if (target := follow(self._document, reference)) is None:
            raise Inexpressible(f'it refers to "{reference}", which is not in this document')
        if self._inline or top:
            return self._schema(target, top)
        if reference not in self._names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2])
            self._names[reference] = name = name if name not in self.definitions else f"{name}_{len(self._names)}"
            self.definitions[name] = {}
            self.definitions[name] = self._schema(target, True)
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _absent(self, field: Any) -> bool:
        """A `readOnly` field is never sent, and a `writeOnly` one never returned."""
        flag = "readOnly" if self._side == "input" else "writeOnly"
        found = (field, follow(self._document, field.get("$ref"))) if isinstance(field, dict) else ()
        return any(isinstance(one, dict) and one.get(flag) is True for one in found)

    def _tidied(self, schema: Schema, given: Schema) -> Schema:
        fields = given.get("properties") if isinstance(given.get("properties"), dict) else {}
        absent = {str(name) for name, field in (fields or {}).items() if self._absent(field)}
        self._left_out |= absent  # Another part of an `allOf` may require them.
        kept = schema.get("properties", {})
        required = [name for name in schema.pop("required", ()) if name in kept or name not in self._left_out]
        for key in idle_keywords(schema):
            self._note(f'"{key}" on a value of type {schema["type"]}, where it says nothing')
            del schema[key]
        required = required if schema.get("type", "object") in ("object", ["object", "null"]) else []
        if schema.get("properties"):
            schema["properties"] |= {
                name: {} for name in required if name not in schema["properties"] and "allOf" not in schema
            }
            required = [*(name for name in schema["properties"] if name in required), *required]
            schema.setdefault("type", "object")
            if schema.get("additionalProperties") is False:
                del schema["additionalProperties"]  # A contract closes it anyway.
        elif schema.get("additionalProperties") is not False:
            schema.pop("properties", None)  # With no fields listed, it is meant to take any.
        schema |= {"required": list(dict.fromkeys(required))} if required else {}
        nullable = given.get("nullable") is True or None in schema.get("enum", ()) or schema.get("const", 0) is None
        return _or_null(schema) if nullable else schema


def _valid(key: str, value: Any) -> bool:
    try:
        return key == "const" or bool(jsonschema_rs.Draft202012Validator({key: value}, offline=True))
    except ValueError:
        return False


def _merged(schema: Schema) -> Schema:
    """An `allOf` of plain objects, or of one schema, as a single schema."""
    if not (parts := schema.get("allOf")):
        return schema
    merged = {key: value for key, value in schema.items() if key != "allOf"}
    for part in parts:
        fields, theirs = merged.get("properties", {}), part.get("properties", {})
        if "$ref" in part and len(parts) > 1:
            return schema
        if any(
            merged[key] != part[key] for key in merged.keys() & part.keys() - {"description", "properties", "required"}
        ):
            return schema
        both = {name: _merged({"allOf": [fields[name], theirs[name]]}) for name in fields.keys() & theirs.keys()}
        required = [*merged.get("required", ()), *part.get("required", ())]
        merged = (
            part
            | merged
            | ({"properties": fields | theirs | both} if theirs else {})
            | ({"required": required} if required else {})
        )
    return merged


def _or_null(schema: Schema) -> Schema:
    """TOML has no null, so none may stand as a value."""
    if schema.get("const", 0) is None or schema.get("enum") == [None]:
        return {"type": "null"}
    if isinstance(kind := schema.get("type"), str) and schema.keys().isdisjoint(("enum", "const", *LIST)):
        return schema | {"type": list(dict.fromkeys([kind, "null"]))}
    inner = {key: value for key, value in schema.items() if key != "description"}
    inner |= {"enum": [value for value in schema["enum"] if value is not None]} if "enum" in schema else {}
    return {key: value for key, value in schema.items() if key == "description"} | {"anyOf": [inner, {"type": "null"}]}
