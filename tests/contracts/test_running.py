"""Python handlers behind both doors: what reaches them, and what of theirs reaches the agent."""

import json
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from jsonschema_rs import Draft202012Validator
from openapi_spec_validator import validate

from tests.contracts.shelf import contract, handlers, last, logged, ran, serve, subject
from tests.harness import ERAS, OTHER_KEY, Client, rule, scripted, until

UUID = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
HANDLERS = """
import asyncio, sys

def book(**fields):
    record("book", **fields)
    return {"id": fields["customer"]}

def misbehave(how):
    if how == "declared": raise sayso.ToolError("GONE", "It has gone.")
    if how == "undeclared": raise sayso.ToolError("OTHER", "inner-detail")
    if how == "exception": raise ValueError("inner-detail")
    if how == "exit": sys.exit("inner-detail")
    return {"type": {"n": "inner-detail"}, "extra": {"n": 1, "more": "inner-detail"}, "missing": {}, "list": ["inner-detail"],
            "nan": {"n": float("nan")}, "object": {"n": object()}, "fine": {"n": 1, "note": None}}[how]

async def misbehave_later(how):
    await asyncio.sleep(0)
    return misbehave(how)

def held(gate):
    record("held", gate=gate)
    wait_for(gate)
    return {"n": 7}

async def held_async(gate):
    return held(gate)

def whose(tenant, team, note):
    return {"text": f"{tenant} {team} {note} {sayso.context().operation} {sayso.context().agent}"}

def store(key, lie=False):
    if not lie: (HERE / key).touch()

def stored(key):
    if key == "broken": raise OSError
    return {"there": (HERE / key).exists(), "other": "not evidence"}
"""
TYPED = """
from datetime import datetime
from decimal import Decimal
from typing import Literal
from pydantic import BaseModel, Field, field_validator
import sayso

class Line(BaseModel):
    sku: str
    count: int = Field(1, ge=1)

class Order(BaseModel):
    lines: list[Line]
    when: datetime
    gift: Line | None = None
    speed: Literal["slow", "fast"] = "slow"

    @field_validator("lines")
    @classmethod
    def some(cls, lines):
        if not lines: raise ValueError("needs a line")
        return lines

class Placed(BaseModel):
    total: Decimal
    year: int

@sayso.contract(version="1.0.0", effect="write", bind={"tenant": "subject.tenant"})
def place(order: Order, tenant: str) -> Placed:
    "Places an order."
    return Placed(total=Decimal("1.10") * sum(line.count for line in order.lines), year=order.when.year)
"""
WAYS = ("undeclared", "exception", "exit", "type", "extra", "missing", "list", "nan", "object")


@pytest.fixture(scope="module")
def shop(shared_project):
    project = shared_project
    handlers(project, HANDLERS)
    fields = '{ customer = "string:uuid", slot = "datetime:iso8601", seats = "integer:1..9:default=6", "lines?" = [{ sku = "enum:a|b" }] }'
    contract(project, "book", input=fields, output='{ id = "string:uuid" }', effect="write", python="book")
    sides = {"input": '{ how = "string" }', "output": '{ n = "number", note = "string:optional" }'}
    contract(project, "act", 'errors = ["GONE"]', effect="write", python="misbehave", **sides)
    contract(project, "act_async", 'errors = ["GONE"]', effect="write", python="misbehave_later", **sides)
    contract(project, "peek", 'errors = ["GONE"]\nfallback = { n = 0 }', python="misbehave", **sides)
    sides = {"input": '{ gate = "string" }', "output": '{ n = "integer" }'}
    contract(project, "slow_write", 'timeout = "100ms"', effect="write", python="held", **sides)
    contract(project, "slow_read", 'timeout = "100ms"', python="held", **sides)
    contract(project, "blocking", effect="write", python="held", **sides)
    contract(project, "blocking_async", python="held_async", **sides)
    bind = 'bind = { tenant = "subject.tenant", team = "agent.attrs.team" }'
    fields = '{ tenant = "string", note = "string:optional" }'
    contract(project, "whose", bind, input=fields, output='{ text = "string" }', python="whose")
    check = 'postcondition = { tool = "stored", args = { key = "args.key" }, when = "result.there" %s }'
    sides = {"input": '{ key = "string", lie = "boolean:optional" }', "effect": "write", "python": "store"}
    contract(project, "store", check % "", **sides)
    contract(project, "store_soon", check % ', within = "20s"', **sides)
    contract(
        project, "stored", input='{ key = "string" }', output='{ there = "boolean", other = "string" }', python="stored"
    )
    contract(project, "designed")
    contract(project, "private", bind, input=fields, output='{ text = "string" }', python="whose")
    for name, read in (("store_bound", "whose"), ("store_blind", "private")):
        contract(project, name, f'''postcondition = {{ tool = "{read}", when = "result.text != ''" }}''', **sides)
    (project.folder / "contracts/typed.py").write_text(TYPED)
    rules = rule("many", "deny", "args.seats > 5", "book") + rule(
        "unseen", "deny", 'args.key.endsWith("unseen")', "stored"
    )
    return serve(project, scripted() + rules + rule("private", "deny", tools="private"))


@pytest.mark.parametrize("era", ERAS)
def test_invalid_input_lists_every_wrong_field_and_does_not_reach_the_handler(shop, era):
    before = len(ran(shop, "book"))
    wrong = {
        "slot": "2027-01-04T09:30:00",
        "seats": "2",
        "lines": [{"sku": "a"}, {"sku": "c", "x": 1}],
        "custmer": UUID,
    }
    reply, posted = shop.client(era).call("book", wrong), shop.client().post("book", wrong)
    assert {one["field"]: one["problem"] for one in posted.json["fields"]} == {
        "customer": "missing; expected a UUID with hyphens",
        "custmer": 'not a field; did you mean "customer"?',
        "slot": "expected a date and time with an offset, such as 2027-01-04T09:30:00Z",
        "seats": "expected a whole number at least 1 and at most 9, not text",
        "lines[1].sku": 'expected one of "a", "b"',
        "lines[1].x": "not a field; there are: sku",
    }
    assert (reply.code, posted.status, reply.text) == ("INVALID_INPUT", 422, posted.json["message"])
    row = last(shop, "book")
    assert (row["version"], row["fault"], json.loads(row["input"]), len(ran(shop, "book"))) == (
        "1.0.0",
        "model",
        wrong,
        before,
    )


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (b'{"how": "fine", "how": "exit"}', 422),
        (b'{"how": 0.12345678901234567890123}', 422),
        (b'{"how": "\\ud83d"}', 422),
        (b'{"how": "\xff"}', 422),
        (b'{"how": "fine"', 400),
        (b"[]", 400),
        (b'{"how":' + b"[" * 200 + b"]" * 200 + b"}", 400),
        (b'\xef\xbb\xbf{"how": "fine"}\r\n', 200),
    ],
)
def test_only_unambiguous_json_is_taken(shop, text, status):
    assert shop.client().post("act", text).status == status


def test_the_policy_and_the_handler_see_the_same_completed_arguments(shop):
    client, given = shop.client(), {"customer": UUID, "slot": "2027-01-04T09:30:00+01:00"}
    assert client.call("book", given).code == "DENIED"  # The default is more than the rule allows.
    reply = client.call("book", given | {"seats": 2.0, "customer": UUID.upper()})
    assert reply.result["structuredContent"] == reply.facts == {"id": UUID}
    assert repr(ran(shop, "book")[-1]) == repr(given | {"seats": 2})
    assert reply.result["_meta"] == {"sayso/operation": last(shop, "book")["id"], "sayso/version": "1.0.0"}


@pytest.mark.parametrize("tool", ["act", "act_async"])
@pytest.mark.parametrize("how", WAYS)
def test_what_breaks_the_contract_reaches_the_log_and_not_the_agent(shop, tool, how):
    reply = shop.client().post(tool, {"how": how})
    assert (reply.status, reply.json["code"]) == (502, "CONTRACT_VIOLATION")
    assert b"may have acted" in reply.body and b"inner-detail" not in reply.body
    row = logged(shop, reply)
    assert (row["status"], row["fault"], json.loads(row["told"])) == ("error", "contract", reply.json)
    assert {"missing": "{}", "nan": "float", "object": "object"}.get(how, "inner-detail") in row["output"]
    assert shop.client().call(tool, {"how": how}).code == "APPROVAL_PENDING"


def test_a_condition_does_not_stop_reading_at_a_nul(shop):
    assert [shop.client().call("stored", {"key": key}).code for key in ("a-unseen", "a\0-unseen", "a")] == [
        "DENIED",
        "DENIED",
        "ok",
    ]


def test_a_declared_error_and_a_null_for_an_absent_field_break_nothing(shop):
    client = shop.client()
    assert client.call("act", {"how": "declared"}).text == "GONE: It has gone."
    reply = client.post("peek", {"how": "declared"})
    assert (reply.status, reply.json) == (409, {"code": "GONE", "message": "It has gone."})
    assert [logged(shop, reply)[key] for key in ("status", "fault", "code")] == ["error", None, "GONE"]
    assert client.post("act", {"how": "fine"}).json == {"n": 1}


@pytest.mark.parametrize("how", WAYS[:4])
def test_a_read_falls_back_and_says_so(shop, how):
    client = shop.client()
    result = client.call("peek", {"how": how}).result
    assert result["structuredContent"].keys() == {"_fallback", "n"} and result["_meta"]["sayso/fallback"]
    assert Draft202012Validator(client.tools()["peek"]["outputSchema"]).is_valid(result["structuredContent"])
    row = last(shop, "peek")
    assert (row["status"], row["fault"], "inner-detail" in row["output"]) == ("fallback", "contract", True)


def test_a_write_that_times_out_is_unknown_and_its_late_outcome_is_logged(shop):
    client = shop.client()
    write, read = (client.post(tool, {"gate": "late"}) for tool in ("slow_write", "slow_read"))
    assert (write.status, write.json["code"], read.json["code"]) == (504, "OUTCOME_UNKNOWN", "CONTRACT_VIOLATION")
    (shop.folder / "late").touch()
    until(lambda: logged(shop, write)["late_status"])
    assert [logged(shop, write)[key] for key in ("status", "late_status", "late_output")] == [
        "unknown",
        "ok",
        '{"n":7}',
    ]
    assert '"n":7' in shop.cli("audit", "show", write.headers["x-sayso-operation"]).stdout
    assert shop.cli("audit", "verify").exit_code == 0


def test_the_log_has_what_a_failed_read_was_told(shop):
    reply = shop.client().post("stored", {"key": "broken"})
    assert json.loads(logged(shop, reply)["told"]) == reply.json and b"only reads" in reply.body


def test_a_write_whose_caller_left_is_logged_when_it_ends(shop):
    connection = shop.client().open("POST", '{"gate": "left"}', path="/tools/blocking")
    until(lambda: {"gate": "left"} in ran(shop, "held"))
    connection.close()
    until(lambda: last(shop, "blocking")["status"] == "cancelled")
    (shop.folder / "left").touch()
    assert until(lambda: last(shop, "blocking")["late_output"]) == '{"n":7}'


def test_blocked_handlers_hold_up_neither_each_other_nor_the_broker(shop):
    with ThreadPoolExecutor(21) as pool:
        tools = ["blocking"] * 20 + ["blocking_async"]
        waiting = [pool.submit(shop.client().post, tool, {"gate": "crowd"}) for tool in tools]
        try:
            until(lambda: ran(shop, "held").count({"gate": "crowd"}) == 21)
            assert shop.client().post("act", {"how": "fine"}).status == 200
        finally:
            (shop.folder / "crowd").touch()
        assert {reply.result().status for reply in waiting} == {200}


def test_bound_fields_are_unseen_unsettable_and_needed(shop):
    client = shop.client(headers=subject("acme"))
    assert client.tools()["whose"]["inputSchema"]["properties"].keys() == {"note"}
    reply = client.post("whose")
    assert reply.json == {"text": f"acme care None {reply.headers['x-sayso-operation']} main"}
    assert json.loads(logged(shop, reply)["given"]) == {"tenant": "acme", "team": "care"}
    assert client.call("whose", {"tenant": "other"}).code == "INVALID_INPUT"
    for headers in ({}, subject(""), subject(5)):
        assert shop.client(headers=headers).call("whose").text.startswith("DENIED: This tool needs subject.tenant")


def test_a_postcondition_tells_an_action_from_an_answer(shop):
    client = shop.client()
    meta = client.call("store", {"key": "made"}).result["_meta"]
    check = last(shop, "stored")
    evidence = {"tool": "stored", "call": check["id"], "when": "result.there", "held": True}
    assert (
        meta["sayso/evidence"]
        == json.loads(last(shop, "store")["evidence"])
        == evidence | {"observed": {"result.there": True}}
    )
    assert check["parent"] == meta["sayso/operation"]
    lied = client.post("store", {"key": "not-made", "lie": True})
    assert (lied.json["code"], json.loads(lied.headers["x-sayso-evidence"])["held"]) == ("CONTRACT_VIOLATION", False)
    # A check that fails, or that the policy refuses, shows nothing either way.
    assert [client.call("store", {"key": key}).code for key in ("broken", "unseen")] == ["OUTCOME_UNKNOWN"] * 2


def test_a_write_that_surely_could_not_be_confirmed_does_not_run(shop):
    codes = [
        shop.client().call("store_bound", {"key": "no"}).code,
        shop.client(headers=subject("a")).call("store_blind", {"key": "no"}).code,
    ]
    assert (codes, (shop.folder / "no").exists()) == (["DENIED"] * 2, False)


def test_a_postcondition_can_wait_for_the_effect(shop):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(shop.client().post, "store_soon", {"key": "soon", "lie": True})
        until(lambda: shop.sql("SELECT 1 FROM calls WHERE tool = 'stored' AND input LIKE '%soon%' AND status = 'ok'"))
        (shop.folder / "soon").touch()
        assert reply.result().status == 200


def test_a_typed_function_is_a_contract(shop):
    client = shop.client(headers=subject("acme"))
    tool = client.tools()["place"]
    assert (tool["description"], list(tool["inputSchema"]["properties"])) == (
        "Places an order.",
        ["lines", "when", "gift", "speed"],
    )
    order = {"lines": [{"sku": "a"}, {"sku": "b", "count": 2}], "when": "2027-01-04T09:30:00Z"}
    assert client.post("place", order).json == {"total": "3.30", "year": 2027}
    assert client.post("place", order | {"gift": {"sku": 1, "z": 1}}).json["fields"] == [
        {"field": "gift.sku", "problem": "expected text, not a number"},
        {"field": "gift.z", "problem": "not a field; there are: count, sku"},
    ]
    refused = client.post("place", order | {"lines": []})
    assert (refused.json["fields"], logged(shop, refused)["status"]) == (
        [{"field": "lines", "problem": "needs a line"}],
        "refused",
    )


def test_the_http_door_needs_a_key_and_serves_only_contracts(shop):
    stranger = Client(shop.port, key=None)
    assert (stranger.post("act").status, stranger.http("GET", path="/openapi.json").status) == (401, 401)
    client = Client(shop.port, key=OTHER_KEY)
    assert [client.post(name).status for name in ("s_echo", "s.echo", "resource:s", "act@9", "act@%0a")] == [404] * 5
    assert (client.post("designed").status, "designed" in shop.client().tools()) == (503, False)


def test_the_openapi_document_is_valid_and_true(shop):
    document = shop.client().http("GET", path="/openapi.json").json
    validate(document)
    assert {"/tools/place", "/tools/place@1.0.0"} <= document["paths"].keys() and "/tools/designed" not in document[
        "paths"
    ]
    body = document["paths"]["/tools/place"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    schema = Draft202012Validator(body | {"components": document["components"]})
    assert [schema.is_valid({"lines": [{"sku": sku}], "when": ""}) for sku in ("a", 1)] == [True, False]


def test_the_log_names_the_code_that_ran_and_a_save_reloads_it(project):
    (project.folder / "words.py").write_text("WORD = 'one'")
    handlers(project, "import words\ndef say(): return {'text': words.WORD}")
    contract(project, "say", output='{ text = "string" }', python="say")
    client = serve(project).client()
    first = client.post("say")
    (project.folder / "words.py").write_text("WORD = 'two'")
    second = until(lambda: (reply := client.post("say")).json == {"text": "two"} and reply)
    for reply, word in ((first, "one"), (second, "two")):
        (row,) = project.sql("SELECT text FROM documents WHERE hash = ?", logged(project, reply)["handler_hash"])
        assert json.loads(row["text"])["files"]["words.py"] == sha256(f"WORD = '{word}'".encode()).hexdigest()
    (project.folder / "words.py").write_text("WORD = ")
    assert "words.py:1: SyntaxError" in until(lambda: project.status["reload_failed"])[0]
    assert client.post("say").json == {"text": "two"}


def test_handlers_that_never_return_are_bounded(project):
    handlers(project, HANDLERS)
    contract(project, "hang", 'timeout = "50ms"', input='{ gate = "string" }', effect="write", python="held")
    client = serve(project, "[bounds]\nhandlers = 2").client()
    assert [client.call("hang", {"gate": f"g{n}"}).code for n in range(3)] == ["OUTCOME_UNKNOWN"] * 2 + ["UNAVAILABLE"]
    (project.folder / "g0").touch()
    until(lambda: project.sql("SELECT 1 FROM events WHERE kind = 'late'"))
    assert client.call("hang", {"gate": "g3"}).code == "OUTCOME_UNKNOWN"
    assert [fields["gate"] for fields in ran(project, "held")] == ["g0", "g1", "g3"]
    project.broker.kill()
