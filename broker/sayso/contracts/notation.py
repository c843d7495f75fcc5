"""The short notation for fields, and the JSON Schema that it stands for."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sayso.config.source import Keys
from sayso.contracts.keywords import FORMATS, JSON_TYPES, KEYWORDS
from sayso.contracts.settings import ContractSettings, Mistake, each
from sayso_policies.conditions import suggest, suggest_or_list
from sayso_policies.shapes import SENSITIVE

Schema = dict[str, Any]

_TYPES: Mapping[str, Schema] = {
    **{name: {"type": name} for name in JSON_TYPES[:5]},
    "datetime": {"type": "string", "format": "date-time"},
    "date": {"type": "string", "format": "date"},
    "enum": {"type": "string"},
    "any": {},
}
_MEANT = {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "decimal": "number",
    "bool": "boolean",
    "dict": "object",
    "url": "string:uri",
    **{name: f"string:{name}" for name in FORMATS},
}
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
}
_STRUCTURE = {
    "object": ("properties", "additionalProperties", "patternProperties", "propertyNames", "required"),
    "array": ("items", "prefixItems"),
}
_NUMBER = r"-?\d{1,30}(?:\.\d{1,15})?"
_RANGE = re.compile(rf"({_NUMBER})?\s*\.\.\s*({_NUMBER})?|min\s*=\s*({_NUMBER})|max\s*=\s*({_NUMBER})")
_WORDS = ("optional", "required", "nullable", "sensitive", *FORMATS)
_TAIL = re.compile(r":\s*(pattern|default)\s*=")


def schema_of(fields: Mapping[str, Any], keys: Keys) -> Schema:
    """The schema of an `input` or `output`, which is a table of fields or already a schema."""
    if fields.get("type") == "object" and isinstance(fields.get("properties"), dict):
        return dict(fields)
    if fields.get("type") in (None, "object") and _is_schema(fields, keys):
        return {"type": "object", **fields}
    if fields.get("type") == "array" and "items" in fields:
        raise Mistake(keys, 'must be an object; put the list in a field, such as { items = ["string"] }')
    return _object(fields, keys)


def shorthand(schema: Schema, optional: bool) -> Any:
    """A field in the short notation as far as that says exactly the same, and otherwise as it is."""
    short = _abridged(schema, optional)
    try:
        return short if _field(short, ()) == (schema, optional and not isinstance(short, dict)) else schema
    except Mistake:
        return schema


def _object(fields: Mapping[str, Any], keys: Keys) -> Schema:
    def read(key: str) -> tuple[Schema, bool]:
        if key.endswith("?") and key[:-1] in fields:
            raise Mistake((*keys, key), "is given twice")
        try:
            return _field(fields[key], (*keys, key))
        except Mistake as mistake:
            if len(keys) == 1 and key in ContractSettings.model_fields.keys() - {"name", "description"}:
                mistake.text = f"{mistake.text.partition(';')[0]}; if it is no field, put it above the first [table]"
            raise

    found = dict(zip(fields, each(fields, read), strict=True))
    properties = {key.removesuffix("?"): schema for key, (schema, _) in found.items()}
    required = [key for key, (_, optional) in found.items() if not (optional or key.endswith("?"))]
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _field(spec: Any, keys: Keys) -> tuple[Schema, bool]:
    """A field's schema, and whether it is optional."""
    if isinstance(spec, str):
        return _scalar(spec, keys)
    if isinstance(spec, list) and spec and all(isinstance(word, str) for word in spec[1:]):
        rest, _, description = f":{':'.join(spec[1:])}".replace(":#", " #", 1).partition(" #")
        words = [word.strip() for word in rest.split(":") if word.strip()]
        return _modified({"type": "array", "items": _field(spec[0], keys)[0]}, words, description, keys)
    if not isinstance(spec, dict):
        raise Mistake(keys, 'must be a type such as "string", a list such as ["string"], or a table of fields')
    return (dict(spec), "default" in spec) if _is_schema(spec, keys) else (_object(spec, keys), False)


def _is_schema(table: Mapping[str, Any], keys: Keys) -> bool:
    """`{type = "string", title = "string"}` is two fields, and `{type = "string", title = "Name"}` one string."""
    if not table.keys().isdisjoint(("$ref", "$schema", "anyOf", "oneOf", "allOf")):
        return True
    kinds = table["type"] if isinstance(table.get("type"), list) else [table.get("type")]
    typed = (bool(kinds) and all(kind in JSON_TYPES for kind in kinds)) or (
        "type" not in table and table.keys() & {"enum", "const"}
    )
    strays = [value for key, value in table.items() if key not in KEYWORDS and not key.startswith("x-")]
    if not typed or any(isinstance(value, str | dict | list) for value in strays):
        return False
    structure = {"enum", *(key for kind in kinds for key in _STRUCTURE.get(str(kind), ()))}
    if table.keys() & structure or table.get("format") in FORMATS or len(kinds) > 1:
        return True
    words = [re.split(r"[:#]", value)[0].strip() if isinstance(value, str) else value for value in table.values()]
    if not all(isinstance(word, dict | list) or word in (*_TYPES, *_MEANT) for word in words):
        return True
    if len(table) > 1 and table.keys().isdisjoint(("default", "const", "format", "pattern")):
        return False
    if len(keys) == 1:  # An input or output is an object, whose fields these can only be.
        return table == {"type": "object"}
    raise Mistake(
        keys,
        f'is ambiguous: write one type as "{kinds[0]}", or for an object with a field "type", "{kinds[0]}:required"',
    )


def _scalar(spec: str, keys: Keys) -> tuple[Schema, bool]:
    text, _, description = spec.partition(" # " if _TAIL.search(spec.partition(" #")[0]) else " #")
    text, *tails = _TAIL.split(text)  # A pattern or a default may hold colons.
    kind, *words = (word.strip() for word in text.split(":"))
    if kind not in _TYPES:
        meant = _MEANT.get(kind.lower())
        hint = f'; did you mean "{meant}"?' if meant else suggest_or_list(kind.lower(), _TYPES)
        if kind in ("list", "array") or kind.endswith("]"):
            hint = '; write a list as ["string"]'
        raise Mistake(keys, f'has the unknown type "{kind[:40]}"{hint}')
    schema = dict(_TYPES[kind])
    if kind == "enum":
        schema["enum"] = [value.strip() for value in words.pop(0).split("|")] if words else [""]
        if "" in schema["enum"] or (len(schema["enum"]) == 1 and "," in schema["enum"][0]):
            raise Mistake(keys, 'must list its values, as in "enum:small|large"')
    words = [word for word in words if not (kind in ("datetime", "date") and word.lower() in ("iso8601", "rfc3339"))]
    words += [f"{name}={value.rstrip()}" for name, value in zip(tails[::2], tails[1::2], strict=True)]
    return _modified(schema, words, description, keys)


def _modified(schema: Schema, words: list[str], description: str, keys: Keys) -> tuple[Schema, bool]:
    kind = schema.get("type", "")
    for word in words:
        name, _, value = word.partition("=") if "=" in word else ("", "", "")
        last = value.rpartition(":")[2].strip() if ":" in value else ""
        if (found := _RANGE.fullmatch(word)) and kind in _BOUNDS:
            ends = (found[1] or found[3], found[2] or found[4])
            schema |= {key: _number(end) for key, end in zip(_BOUNDS[kind], ends, strict=True) if end}
        elif name in ("pattern", "default") and (last in _WORDS or _RANGE.fullmatch(last)):
            raise Mistake(keys, f'must have its {name} last, after "{last}"')
        elif name == "default":
            schema["default"] = (
                value if kind == "string" and not (value == "null" and "nullable" in words) else _literal(value, keys)
            )
        elif kind == "string" and (name == "pattern" or word in FORMATS):
            schema |= {"pattern": value} if name == "pattern" else {"format": word}
        elif word == "sensitive":
            schema[SENSITIVE] = True
        elif word not in _WORDS[:3]:
            known = _WORDS if kind == "string" else _WORDS[:4]
            hint = suggest(
                "uri" if word == "url" else word, known
            ) or "; there are bounds such as 1..10, and " + ", ".join(known[:9])
            raise Mistake(keys, f'has "{word[:40]}", which does not apply to its type{hint}')
    if "nullable" in words and kind:
        schema |= {"type": [kind, "null"]} | ({"enum": [*schema["enum"], None]} if "enum" in schema else {})
    if description.strip():
        schema["description"] = description.strip()
    return schema, "optional" in words or "default" in schema


def _number(text: str) -> float:
    return float(text) if "." in text else int(text)


def _literal(text: str, keys: Keys) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Mistake(keys, "has a default that is not of its type") from None


def _abridged(schema: Schema, optional: bool) -> Any:
    types = schema.get("type", "any")
    kind = types[0] if isinstance(types, list) else types
    if isinstance(schema.get("properties"), dict):
        return fields_of(schema)
    low, high = (schema.get(key, "") for key in _BOUNDS.get(kind, ("", "")))
    flags = {
        f"{low}..{high}": (low, high) != ("", ""),
        "optional": optional,
        "nullable": isinstance(types, list),
        "sensitive": SENSITIVE in schema,
        f"pattern={schema.get('pattern')}": "pattern" in schema,
    }
    words = [word for word, present in flags.items() if present]
    note = f"# {schema['description']}" if "description" in schema else ""
    if kind == "array" and isinstance(schema.get("items"), dict):
        return [shorthand(schema["items"], False), *filter(None, [":".join(words), note])]
    if "enum" in schema:
        kind = "enum:" + "|".join(str(value) for value in schema["enum"] if value is not None)
    elif "format" in schema:
        kind = {"date-time": "datetime", "date": "date"}.get(schema["format"], f"{kind}:{schema['format']}")
    return f"{':'.join([kind, *words])} {note}".strip()


def fields_of(schema: Schema) -> dict[str, Any]:
    """An object's fields, each as short as it can be written. Whatever else its schema says is left out."""
    fields = {}
    for name, inner in schema["properties"].items():
        optional = name not in schema.get("required", ())
        short = shorthand(inner, optional) if isinstance(inner, dict) else inner
        fields[name + "?" * (optional and isinstance(short, dict))] = short
    return fields
