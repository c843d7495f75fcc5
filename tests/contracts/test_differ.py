"""The differ's named rules, and that it never calls a change compatible which is not."""

import os
import random
from copy import deepcopy

import pytest
from jsonschema_rs import Draft202012Validator
from semantic_version import Version

from sayso.contracts.changes import changes, objection
from sayso.contracts.closing import opened
from sayso.contracts.fitting import Side
from sayso.contracts.keywords import everything
from sayso.contracts.notation import schema_of

NAMES = ("a", "b", "c")
SCALARS = (None, True, 0, 1, 2, 3, 1.5, -1, "", "a", "ab", "abc", "2027-01-04", "a@b.c")
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
EITHER = {"type": "object", "anyOf": [{"minProperties": 1}, {"maxProperties": 0}]}
ROUNDS = int(os.environ.get("ROUNDS", 1500))


def version(input=None, output=None, **more):
    sides = {"input": schema_of(input or {}, ("input",)), "output": schema_of(output or {}, ("output",))}
    return {"name": "t", "version": "1.0.0", **sides, **more}


@pytest.mark.parametrize(
    ("old", "new", "as_input", "as_output"),
    [
        ({}, {"a": "string:optional"}, "compatible", "compatible"),
        ({}, {"a": "string"}, "breaking", "compatible"),
        ({"a": "string"}, {}, "breaking", "breaking"),
        ({"a": "string:optional"}, {}, "breaking", "review"),
        ({"a": "string"}, {"a": "string:optional"}, "compatible", "breaking"),
        ({"a": "integer"}, {"a": "number"}, "compatible", "breaking"),
        ({"a": "string"}, {"a": "integer"}, "breaking", "breaking"),
        ({"a": "string"}, {"a": "string:nullable"}, "compatible", "breaking"),
        ({"a": "enum:x|y"}, {"a": "enum:x"}, "breaking", "compatible"),
        ({"a": "integer:1..5"}, {"a": "integer:1..9"}, "compatible", "breaking"),
        ({"a": "string"}, {"a": "string:uuid"}, "breaking", "compatible"),
        ({"a": "date"}, {"a": "datetime"}, "breaking", "breaking"),
        ({"a": "string:pattern=a"}, {"a": "string:pattern=b"}, "review", "review"),
        ({"a": "integer:default=1"}, {"a": "integer:default=2"}, "review", "review"),
        ({"a": "string:sensitive"}, {"a": "string"}, "review", "review"),
        ({"a": [{"b": "string"}]}, {"a": [{"b": "string:..9"}]}, "breaking", "compatible"),
        ({"a": "string"}, {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}, "compatible", "breaking"),
        ({"a": {"const": "x"}}, {"a": {"enum": ["x", "y"]}}, "compatible", "breaking"),
        (
            {"a": {"type": "string", "x-format": "uuid1"}},
            {"a": {"type": "string", "x-format": "uuid4"}},
            "review",
            "review",
        ),
        (
            {"a": EITHER | {"properties": {"n": {"type": "integer"}}}},
            {"a": EITHER | {"properties": {"n": {"type": "string"}}}},
            "breaking",
            "breaking",
        ),
        (
            {"a": {"type": "object", "properties": {}, "additionalProperties": False}},
            {"a": {"b?": "string"}},
            "compatible",
            "compatible",
        ),
    ],
)
def test_inputs_may_widen_and_outputs_may_narrow(old, new, as_input, as_output):
    assert changes(version(input=old), version(input=new))[0].kind == as_input
    assert changes(version(output=old), version(output=new))[0].kind == as_output


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "string:nullable"),
        ({"type": "integer", "exclusiveMinimum": 0}, "integer:1.."),
        ("string", "string:0.."),
        ("enum:a|b", "enum:b|a"),
    ],
)
def test_another_spelling_is_no_change(old, new):
    assert changes(version({"a": old}, {"a": old}), version({"a": new}, {"a": new})) == []


@pytest.mark.parametrize(
    ("change", "too_small", "enough"),
    [
        ({"errors": {"GONE": ""}}, ("1.2.0", "1.9.0"), ("1.2.0", "2.0.0")),
        ({"errors": {"GONE": ""}}, ("0.2.0", "0.2.1"), ("0.2.0", "0.3.0")),
        ({"bind": {"t": "subject.t"}}, ("1.0.0", "1.1.0"), ("1.0.0", "2.0.0-rc.1")),
        ({"idempotent": True}, ("1.0.0", "1.1.0"), ("1.0.0", "2.0.0")),
        ({"input": schema_of({"a?": "string"}, ("",))}, ("1.2.0", "1.2.1"), ("1.2.0", "1.3.0-rc.1")),
        ({"description": "More."}, ("1.2.0", "1.2.0"), ("1.2.0", "1.2.1")),
    ],
)
def test_the_version_must_say_how_much_changed(change, too_small, enough):
    found = changes(version(), version() | change)
    assert objection(*map(Version, too_small), found, reviewed=False)
    assert objection(*map(Version, enough), found, reviewed=False) is None


def test_a_schema_that_holds_itself_can_be_compared_with_one_that_does_not():
    tree = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/T"}},
        "$defs": {"T": {"items": {"$ref": "#/$defs/T"}, "maxItems": 2}},
    }
    assert changes(version({"a?": "any"}), version(tree))[0].kind == "breaking"


def keyword(rng, depth):
    def inner():
        return schema(rng, depth + 1)

    def some(items, most=3):
        return rng.sample(items, rng.randint(1, most))

    simple = {
        "type": lambda: rng.choice([rng.choice(TYPES), some(TYPES)]),
        "enum": lambda: some(SCALARS[2:]),
        "const": lambda: rng.choice(SCALARS),
        "pattern": lambda: rng.choice(["^a", "b$"]),
        "format": lambda: rng.choice(["date", "email"]),
        "multipleOf": lambda: rng.choice([1, 2, 0.5]),
        "uniqueItems": lambda: rng.random() < 0.5,
        "required": lambda: some(NAMES, 2),
        "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES, 1)},
        "$ref": lambda: rng.choice(["#/$defs/D", "#/$defs/E"]),
        **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: rng.randint(0, 3)),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "maxProperties"), lambda: rng.randint(0, 2)),
    }
    nested = {
        **dict.fromkeys(("items", "not", "if", "then", "contains", "propertyNames"), inner),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), lambda: rng.choice([True, False, inner()])),
        **dict.fromkeys(
            ("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [inner() for _ in range(rng.randint(1, 2))]
        ),
        "patternProperties": lambda: {"^a": inner()},
    }
    if depth < 3 and rng.random() < 0.3:
        return {"properties": {name: inner() for name in some(NAMES)}}
    key, make = rng.choice(list((nested if depth < 3 and rng.random() < 0.35 else simple).items()))
    return {key: make()}


def schema(rng, depth):
    return {key: value for _ in range(rng.randint(0, 2)) for key, value in keyword(rng, depth).items()}


def value(rng, depth=0):
    if depth == 0 or (depth < 3 and rng.random() < 0.35):
        return {name: value(rng, depth + 1) for name in rng.sample(NAMES, rng.randint(0, 2))}
    return [value(rng, depth + 1) for _ in range(rng.randint(0, 2))] if rng.random() < 0.15 else rng.choice(SCALARS)


def pair(rng):
    """A schema, and the same after an edit or two."""
    plain = {name: {key: one for key, one in schema(rng, 2).items() if key != "$ref"} for name in "DE"}
    old = {"$defs": plain, "type": "object", "properties": {name: schema(rng, 1) for name in rng.sample(NAMES, 2)}}
    new = deepcopy(old)
    for _ in range(rng.randint(1, 2)):
        _, node = rng.choice(list(everything(new)))
        removable = [key for key in node if node is not new or key not in ("$defs", "type")]
        if removable and rng.random() < 0.4:
            del node[rng.choice(removable)]
        elif node.get("properties") and rng.random() < 0.5:
            name = rng.choice(NAMES)
            node["properties"].pop(name, None) or node["properties"].setdefault(name, schema(rng, 2))
        else:
            node |= keyword(rng, 2)
    return old, new


def test_no_change_that_is_called_compatible_harms_a_caller():
    rng = random.Random(int(os.environ.get("SEED", 1)))
    values, witnessed = [value(rng) for _ in range(600)], {"input": 0, "output": 0}
    for _ in range(ROUNDS):
        old, new = pair(rng)
        for side in witnessed:
            found = changes(version() | {side: old}, version() | {side: new})
            if all(change.kind == "compatible" for change in found):
                # An input that was valid still is. What a tool may now return fits what its clients were shown.
                shown = Draft202012Validator(opened(old), validate_formats=True)
                narrow, wide = (Side(old), Side(new).fits) if side == "input" else (Side(new), shown.is_valid)
                valid = list(filter(narrow.fits, values))
                assert [one for one in valid if not wide(one)][:1] == [], (side, old, new)
                witnessed[side] += bool(found and valid)
    assert min(witnessed.values()) > ROUNDS / 20
