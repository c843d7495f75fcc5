"""The notation, and what a broken contract is told."""

import json
import random

import pytest

from sayso.config.load import load
from sayso.config.source import ConfigError
from sayso.contracts.fitting import Side, compiled
from sayso.contracts.keywords import vetted
from sayso.contracts.notation import fields_of, schema_of
from sayso.contracts.settings import Mistake
from tests.contracts.shelf import TOP, contract, handlers
from tests.harness import scripted

GOOD = """\
name = "book"
version = "1.0.0"
effect = "write"
errors = ["TAKEN"]
handler = { python = "handlers:book" }

[input]
slot = "datetime:iso8601"
seats = "integer:1..9:optional"

[output]
id = "string:uuid"
"""
TEXT = {"type": "string"}


def loaded(project, text, name="book.toml"):
    handlers(project, "def book(slot, seats=1): pass\nnumber = 5")
    (project.folder / "contracts").mkdir(exist_ok=True)
    (project.folder / "contracts" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(project.write(scripted(), TOP).config)


@pytest.mark.parametrize(
    ("spec", "schema", "required"),
    [
        ("string", TEXT, True),
        ("string:optional", TEXT, False),
        (" string : uuid # Who: #1 ", TEXT | {"format": "uuid", "description": "Who: #1"}, True),
        ("datetime:iso8601", TEXT | {"format": "date-time"}, True),
        ("string:2..", TEXT | {"minLength": 2}, True),
        ("number:min=-0.5:max=3", {"type": "number", "minimum": -0.5, "maximum": 3}, True),
        ("integer:0..5:default=0", {"type": "integer", "minimum": 0, "maximum": 5, "default": 0}, False),
        ("enum:a|b c:nullable", {"type": ["string", "null"], "enum": ["a", "b c", None]}, True),
        (r"string:optional:pattern=^\d\d:\d\d$", TEXT | {"pattern": r"^\d\d:\d\d$"}, False),
        ("boolean:sensitive", {"type": "boolean", "x-sensitive": True}, True),
        (["string", "1..3:optional", "# Tags"], {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3, "description": "Tags"}, False),
        ("string:pattern=^No #[0-9]$ # Its number", TEXT | {"pattern": "^No #[0-9]$", "description": "Its number"}, True),
        ("string:nullable:default=null", {"type": ["string", "null"], "default": None}, False),
        ({"type": "object", "additionalProperties": TEXT}, {"type": "object", "additionalProperties": TEXT}, True),
        ({"type": "string", "enum": ["date", "a:b"]}, TEXT | {"enum": ["date", "a:b"]}, True),
        ({"a?": "string"}, {"type": "object", "properties": {"a": TEXT}}, True),
        ({"type": "string:optional"}, {"type": "object", "properties": {"type": TEXT}}, True),
        ({"type": "string", "title": "string"}, {"type": "object", "properties": {"type": TEXT, "title": TEXT}, "required": ["type", "title"]}, True),
        ({"type": "string", "title": "Name"}, TEXT | {"title": "Name"}, True),
        ({"type": "string", "format": "date"}, TEXT | {"format": "date"}, True),
    ],
)  # fmt: skip
def test_the_notation(spec, schema, required):
    whole = schema_of({"f": spec}, ("input",))
    assert (whole["properties"]["f"], "required" in whole) == (schema, required)
    assert schema_of(fields_of(whole), ("input",)) == whole


def test_any_notation_is_a_schema_or_a_mistake():
    rng, schemas = random.Random(4), 0
    words = ["string", "integer", "number", "enum", "any", "date", "a|b", "1..2", "..", "0.5..", "optional", "nullable"]
    words += ["default=1", "default=", "pattern=(", "pattern=a", "uuid", " # x", "", "min=x", "sensitive"]

    def spec(depth):
        text = ":".join([rng.choice(words[:6]), *rng.sample(words, rng.randrange(3))])
        keys = rng.sample(["a", "a?", "type", "items", "enum", "properties", "$ref", "format"], rng.randrange(3))
        if depth > 2 or rng.random() < 0.6:
            return rng.choice([text] * 9 + [1, None, [], "object"])
        return rng.choice([[spec(depth + 1), *rng.sample(words, rng.randrange(2))], {k: spec(depth + 1) for k in keys}])

    for _ in range(3000):
        try:
            compiled(whole := vetted(schema_of({"f": spec(0)}, ("input",)), ()), ())
            schemas += Side(whole).enforced["type"] == "object"
        except Mistake as mistake:
            assert mistake.text
    assert schemas > 500


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"1.0.0"', '"1.0"', 2, '"version" must be three numbers'),
        ('"write"', '"Write"', 3, 'did you mean "write"?'),
        ("errors", "erors", 4, 'unknown key "erors"; did you mean "errors"?'),
        ('"TAKEN"', '"taken"', 4, 'must be a code such as "NOT_FOUND"'),
        ('"TAKEN"', '"DENIED"', 4, "among the codes of Sayso itself"),
        ('"TAKEN"]', '"TAKEN"', 5, "not valid TOML"),
        ("handlers:book", "handlers:bok", 5, 'names no function in "handlers"; did you mean "book"?'),
        ("handlers:book", "handler:book", 5, "No module named 'handler'"),
        ("handlers:book", "handlers:number", 5, "is not a function"),
        ("seats =", "seat =", 5, 'takes no argument "seat"; did you mean "seats"?'),
        ('python = "handlers:book"', 'tool = "z.echo"', 5, 'names no server "z"'),
        ('python = "handlers:book"', 'http = "GET http://h/{seats}"', 5, "{seats}, which is optional"),
        ('python = "handlers:book"', 'http = "GET http://{slot}/x"', 5, "must not take its host from a field"),
        ('python = "handlers:book"', 'http = "GET http://h/", errors = { 404 = "GONE" }', 5, 'names "GONE", which is not'),
        ("datetime:iso8601", "datetme", 8, '"input.slot" has the unknown type "datetme"; did you mean "datetime"?'),
        ("1..9:optional", "optinal", 9, 'did you mean "optional"?'),
        ("1..9:optional", "9..1", 9, '"input.seats" can have no value'),
        ("1..9:optional", "1..9:default=10", 9, "has a default that is not a whole number at least 1 and at most 9"),
        ('"string:uuid"', '"string:pattern=("', 12, '"output.id.pattern" is not a "regex"'),
        ('"string:uuid"', '{ type = "string", maxlength = 5 }', 12, 'did you mean "maxLength"?'),
        ('"string:uuid"', '{ type = "string", format = "uuidd" }', 12, "not a format that can be enforced"),
        ('"string:uuid"', '{ "$ref" = "http://127.0.0.1:1/s.json" }', 12, "must point to a schema in this one"),
        ('"string:uuid"', '{ type = "string" }', 12, "is ambiguous"),
        ('"string:uuid"', '{ type = "string", default = "any" }', 12, "is ambiguous"),
        ('"string:uuid"', '{ type = "string", description = "text" }', 12, 'unknown type "text"; did you mean "string"?'),
        ('"string:uuid"', '"string:pattern=^a$:1..10"', 12, 'must have its pattern last, after "1..10"'),
        ('"string:uuid"', '"string:default=x: sensitive"', 12, 'must have its default last'),
        ('"string:uuid"', '"string:default"', 12, 'has "default", which does not apply'),
        ('"string:uuid"', '{ type = "string", maximum = 3 }', 12, 'says nothing of a value of type "string"'),
        ('"string:uuid"', '{ type = "object", properties = { a = {} }, required = ["b"] }', 12, 'requires "b", which is not among'),
        ('"string:uuid"', '"string"\nidempotency = ["slot"]', 13, "put it above the first [table]"),
        ("\n\n[input]", '\nfallback = { id = "x" }\n[input]', 6, 'is only for effect = "read"'),
        ("\n\n[input]", "\nretries = 1\n[input]", 6, "is only for a read, or with idempotent = true"),
        ("\n\n[input]", '\nidempotency = ["seats"]\n[input]', 6, '"seats", which is optional'),
        ("\n\n[input]", '\nsensitive = ["slots"]\n[input]', 6, 'did you mean "slot"?'),
        ("\n\n[input]", '\nbind = { t = "args.t" }\n[input]', 6, "must be subject.NAME"),
        ("\n\n[input]", '\npostcondition = { tool = "book", when = "result.id == 1" }\n[input]', 6, "must be a read"),
        ("\n\n[input]", '\npostcondition = { tool = "s.get", when = "result.a == args.slt" }\n[input]', 6, 'did you mean "slot"?'),
        ("\n\n[input]", '\npostcondition = { tool = "s.get", when = "true" }\n[input]', 6, 'does not read "result"'),
        ('handler = { python = "handlers:book" }', 'migrate = { to = "2" }', 5, "matches no newer version"),
    ],
)  # fmt: skip
def test_a_broken_contract_gives_its_file_line_and_cause(project, old, new, line, cause):
    with pytest.raises(ConfigError) as caught:
        loaded(project, GOOD.replace(old, new))
    (problem,) = caught.value.problems
    assert (problem.file.name, problem.line) == ("book.toml", line)
    assert cause in problem.text


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ('"a": {"type": "string", "nullable": true}', 'add "null" to its "type"'),
        ('"a": {"type": "strng"}', '"input.a.type" is not what JSON Schema allows'),
        ('"z": {"type": "string"}', 'the key "z" appears twice'),
        ('"a": {"maximum": NaN}', "has no form in JSON"),
        ("// a comment", "JSON has no comments"),
    ],
)
def test_so_does_a_json_one(project, field, cause):
    text = (
        '{"name": "a", "version": "1.0.0", "output": {},\n"input": {"type": "object",\n"properties": {"z": {},\n%s\n}}}'
    )
    with pytest.raises(ConfigError, match=r"a\.json:4: ") as caught:
        loaded(project, text % field, "a.json")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("import sayso\n\n1 / 0", 3, "ZeroDivisionError"),
        ("import sayso\ndef f(:", 2, "SyntaxError"),
        ("import sys\nsys.exit(3)", 2, "SystemExit"),
        ('import sayso\n\n@sayso.contract(version="1")\ndef f(a: int) -> None: ...', 3, "must be three numbers"),
        ('import sayso\n@sayso.contract(version="1.0.0")\ndef f(a) -> None: ...', 2, 'the parameter "a" has no type'),
        ('import sayso\n@sayso.contract(version="1.0.0")\ndef f(a: int) -> int: ...', 2, "must be an object"),
        ("import sayso\n@sayso.contract\ndef f(a: int) -> None: ...", 2, "takes keywords only"),
    ],
)
def test_so_does_a_python_one(project, text, line, cause):
    with pytest.raises(ConfigError, match=rf"a\.py:{line}: ") as caught:
        loaded(project, text, "a.py")
    assert cause in str(caught.value)


def test_a_hash_goes_by_what_is_promised_and_not_by_how_it_is_written(project):
    (first,) = loaded(project, GOOD).contracts
    (windows,) = loaded(
        project, GOOD.replace("\n", "\r\n").replace("[input]", "timeout = 5\n[input]").encode("utf-16")
    ).contracts
    (project.folder / "contracts/book.toml").unlink()
    (as_json,) = loaded(project, json.dumps(first.interface, sort_keys=True), "book.json").contracts
    assert first.hash == windows.hash == as_json.hash


def test_a_module_beside_the_config_may_have_the_name_of_an_installed_one(project):
    import calendar

    (project.folder / "calendar.py").write_text("def book(slot, seats): return 'ours'")
    (found,) = loaded(project, GOOD.replace("handlers:", "calendar:")).contracts
    assert found.handler.function.call(1, 2) == "ours"
    assert __import__("calendar") is calendar


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"properties": {"b": {}}}}}, {"a": {"b": 1}}, {"a": {"c": 1}}),
        ({"properties": {"a": {"type": "object"}}}, {"a": {"c": 1}}, {"c": 1}),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 1}, {"a": 1, "c": 1}),
        ({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"b": 1}, {"a": 1, "b": 1}),
        (
            {
                "$defs": {"P": {"properties": {"a": {}}}},
                "properties": {"p": {"$ref": "#/$defs/P"}, "q": {"$ref": "#/$defs/P", "properties": {"b": {}}}},
            },
            {"p": {"a": 1}, "q": {"a": 1, "b": 1}},
            {"p": {"a": 1, "b": 1}},
        ),
        (
            {"allOf": [{"properties": {"o": {"properties": {name: {"properties": {name: {}}}}}}} for name in "ab"]},
            {"o": {"a": {"a": 1}, "b": {}}},
            {"o": {"a": {"b": 1}}},
        ),
        (
            {
                "properties": {"t": {"properties": {"a": {}}}},
                "if": {},
                "then": {"properties": {"t": {"required": ["a"]}}},
            },
            {"t": {"a": 1}},
            {"t": {"a": 1, "z": 1}},
        ),
        ({"properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}, {"next": {"next": {"x": 1}}}),
    ],
)
def test_objects_are_closed_at_every_depth(schema, good, bad):
    assert (Side(schema).fits(good), Side(schema).fits(bad)) == (True, False)


def test_every_wrong_field_is_named_at_once(project):
    with pytest.raises(ConfigError) as caught:
        loaded(project, GOOD.replace('"string', '"str').replace("integer", "int").replace("datetime:", "time_"))
    assert [problem.line for problem in caught.value.problems] == [8, 9, 12]


def test_defaults_within_a_default_are_filled_in():
    options = {"type": "object", "default": {}, "properties": {"limit": {"default": 10}}}
    assert Side({"properties": {"options": options}}).completed({}) == {"options": {"limit": 10}}


def test_a_read_cannot_be_made_a_write_behind_its_back(project):
    contract(project, "look", 'handler = { http = "GET http://127.0.0.1:1/" }')
    said = project.write('[tools.look]\neffect = "write"', TOP).cli("contracts", "check")
    assert (said.exit_code, "a [tools] entry says that it acts" in said.stdout) == (1, True)
