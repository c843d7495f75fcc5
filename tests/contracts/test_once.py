"""Idempotency keys: at most once, across races and restarts."""

import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.contracts.shelf import contract, handlers, last, logged, ran, serve, subject
from tests.harness import OTHER_KEY, listening, until

HANDLERS = """
import uuid

def pay(order, amount=1, gate=None, **more):
    record(order.lower(), operation=sayso.context().operation)
    if gate: wait_for(gate)
    if amount == 13: raise ValueError
    if amount > 100: raise sayso.ToolError("TOO_MUCH" if amount < 1000 else "FRAUD")
    return {"id": str(uuid.uuid4())}
"""
SIDES = {
    "input": '{ order = "string", amount = "number:optional", gate = "string:optional" }',
    "output": '{ id = "string" }',
    "effect": "write",
    "python": "pay",
}
ERRORS = 'errors = ["TOO_MUCH", "FRAUD"]\nretryable = ["TOO_MUCH"]\n'
BY_ORDER = 'idempotency = ["order"]\n'


def stock(project):
    handlers(project, HANDLERS)
    contract(project, "charge", ERRORS, **SIDES)
    contract(project, "refund", ERRORS + BY_ORDER, **SIDES)
    contract(project, "hasty", BY_ORDER + 'timeout = "100ms"', **SIDES)
    contract(project, "hasty_charge", 'timeout = "100ms"', **SIDES)
    contract(project, "upsert", BY_ORDER + "idempotent = true", **SIDES)
    contract(project, "by_uuid", BY_ORDER, **SIDES | {"input": '{ order = "string:uuid" }'})
    return serve(project)


@pytest.fixture(scope="module")
def shop(shared_project):
    return stock(shared_project)


def key(text):
    return {"Idempotency-Key": text}


def test_a_repeat_gets_the_stored_outcome_at_either_door(shop):
    client = shop.client()
    first = client.post("charge", {"order": "a", "amount": 10}, key('"k1"'))
    again = client.post("charge", b'{ "amount": 10.0, "order": "a" }', key("k1"))
    over_mcp = client.call("charge", {"order": "a", "amount": 10}, meta={"sayso/idempotency-key": "k1"})
    assert first.json == again.json == over_mcp.facts and len(ran(shop, "a")) == 1
    assert ("x-sayso-repeat" in first.headers, again.headers["x-sayso-repeat"]) == (False, "true")
    assert over_mcp.result["_meta"]["sayso/operation"] == last(shop, "charge")["operation"] == logged(shop, first)["id"]
    changed = client.post("charge", {"order": "a", "amount": 11}, key("k1"))
    assert (changed.status, "with other arguments" in changed.json["message"], len(ran(shop, "a"))) == (422, True, 1)
    assert client.post("charge", {"order": "a"}, key("")).status == 400
    assert client.post("charge", {"order": "a"}).json != client.post("charge", {"order": "a"}).json


def test_calls_that_race_run_once(shop):
    with ThreadPoolExecutor(16) as pool:
        replies = [pool.submit(shop.client().post, "refund", {"order": "race", "gate": "go"}) for _ in range(16)]
        until(lambda: len(shop.sql("SELECT 1 FROM calls WHERE input LIKE '%race%'")) == 16)
        (shop.folder / "go").touch()
        assert len({(reply.result().status, reply.result().body) for reply in replies}) == 1
    assert (replies[0].result().status, len(ran(shop, "race"))) == (200, 1)


def test_a_header_does_not_get_round_the_fields_nor_another_spelling_round_a_uuid(shop):
    client, id = shop.client(), "7c9e6679-7425-40de-944b-e07fc1f90ae7"
    assert len({client.post("refund", {"order": "b"}, key(text)).body for text in ("k2", "k3")}) == 1
    assert [client.post("refund", {"order": "c"}, key(text)).status for text in ("k2", "k3")] == [422, 422]
    shop.cli("contracts", "release", client.post("refund", {"order": "b"}).headers["x-sayso-operation"], "--force")
    assert (client.post("refund", {"order": "b"}, key("k3")).status, len(ran(shop, "b"))) == (200, 2)
    assert client.post("by_uuid", {"order": id}).json == client.post("by_uuid", {"order": id.upper()}).json


def test_keys_belong_to_an_agent_and_a_subject(shop):
    clients = [shop.client(), shop.client(key=OTHER_KEY), *(shop.client(headers=subject(name)) for name in "xy")]
    assert len({client.post("refund", {"order": "d"}).body for client in clients}) == 4


def test_only_a_retryable_error_frees_the_key(shop):
    client = shop.client()
    assert [client.call("refund", {"order": "e", "amount": n}).code for n in (200, 200, 5)] == ["TOO_MUCH"] * 2 + ["ok"]
    assert [client.call("refund", {"order": "f", "amount": n}).code for n in (2000, 2000, 5)] == ["FRAUD"] * 2 + [
        "INVALID_INPUT"
    ]
    assert [client.call("refund", {"order": "g", "amount": 13}).code for _ in range(2)] == ["CONTRACT_VIOLATION"] * 2
    assert [len(ran(shop, order)) for order in "efg"] == [3, 1, 1]


def test_a_repeat_of_a_write_that_timed_out_gets_its_late_outcome(shop):
    client, arguments = shop.client(), {"order": "h", "gate": "late"}
    first = client.post("hasty", arguments)
    assert [first.json["code"], client.call("hasty", arguments).code] == ["OUTCOME_UNKNOWN"] * 2
    (shop.folder / "late").touch()
    late = until(lambda: logged(shop, first)["late_output"])
    assert (client.post("hasty", arguments).body.decode(), len(ran(shop, "h"))) == (late, 1)


def test_a_fresh_key_does_not_make_a_call_in_doubt_safe_to_repeat(shop):
    replies = [
        shop.client().post("hasty_charge", {"order": "m", "gate": "doubt"}, key(text)) for text in ("m1", "m1", "m2")
    ]
    (shop.folder / "doubt").touch()
    assert [reply.json["code"] for reply in replies] == ["OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN", "APPROVAL_PENDING"]


def test_a_caller_that_hung_up_gets_its_answer_on_the_next_try(shop):
    connection = shop.client().open("POST", '{"order": "i", "gate": "hung"}', path="/tools/refund")
    until(lambda: ran(shop, "i"))
    connection.close()
    (shop.folder / "hung").touch()
    assert (shop.client().post("refund", {"order": "i", "gate": "hung"}).status, len(ran(shop, "i"))) == (200, 1)


def test_keys_outlive_a_crash_and_a_new_version(project):
    client, stuck = stock(project).client(), {"order": "k", "gate": "crash"}
    done, id = client.post("refund", {"order": "j"}), "7c9e6679-7425-40de-944b-e07fc1f90ae7"
    client.post("by_uuid", {"order": id})
    connections = [
        client.open("POST", f'{{"order": "{order}", "gate": "crash"}}', path=f"/tools/{tool}")
        for tool, order in (("refund", "k"), ("upsert", "l"))
    ]
    until(lambda: ran(project, "k") and ran(project, "l"))
    operation = ran(project, "k")[0]["operation"]
    assert "still running" in project.cli("contracts", "release", operation).stderr
    project.broker.kill()
    project.broker.wait()
    for connection in connections:
        connection.close()
    (project.folder / "crash").touch()
    contract(
        project,
        "refund",
        ERRORS + BY_ORDER + 'description = "Newer."',
        version="1.1.0",
        **SIDES | {"input": SIDES["input"].replace("}", ', n = "integer:default=1" }')},
    )
    renamed = SIDES | {"input": '{ id = "string" }', "python": None}
    handler = 'handler = { python = "handlers:pay", args = { order = "args.id" } }'
    contract(project, "by_uuid", f'idempotency = ["id"]\n{handler}', version="2.0.0", **renamed)
    client = project.start().client()

    assert client.post("refund", {"order": "j"}).body == done.body
    assert (client.post("by_uuid", {"id": id}).status, len(ran(project, id))) == (422, 1)
    assert "add --force" in project.cli("contracts", "release", done.headers["x-sayso-operation"]).stderr
    assert (client.call("refund", stuck).code, len(ran(project, "j")), len(ran(project, "k"))) == (
        "OUTCOME_UNKNOWN",
        1,
        1,
    )
    # One that is declared idempotent may go again, as the same operation.
    assert len({client.post("upsert", {"order": "l", "gate": "crash"}).json["id"] for _ in range(2)}) == 1
    assert ran(project, "l") == [ran(project, "l")[0]] * 2

    assert [project.cli("contracts", "release", operation).exit_code for _ in range(2)] == [0, 1]
    assert (client.call("refund", stuck).code, len(ran(project, "k"))) == ("ok", 2)
    assert project.cli("audit", "verify").exit_code == 0


@pytest.mark.slow
def test_a_broker_that_is_stopping_starts_no_handler_and_answers_every_call(project):
    handlers(project, HANDLERS)
    contract(project, "refund", BY_ORDER, **SIDES)
    client = serve(project, "[bounds]\nhandlers = 2").client()
    with ThreadPoolExecutor(5) as pool:
        replies = {}
        for number, gate in enumerate(["never", "soon", "soon", "soon", "soon"]):
            replies[number] = pool.submit(client.post, "refund", {"order": f"o{number}", "gate": gate})
            until(lambda: len(project.calls()) == len(replies) and ran(project, "o0"))
        until(lambda: ran(project, "o1"))
        project.broker.terminate()
        until(lambda: not listening(project.port))
        (project.folder / "soon").touch()
        assert [reply.result().status for reply in replies.values()] == [504, 200, 503, 503, 503]
    assert project.broker.wait(20) == 0
    assert project.start().client().post("refund", {"order": "o2", "gate": "soon"}).status == 200


@pytest.mark.slow
def test_a_late_answer_outlasts_a_locked_log(project):
    client, arguments = stock(project).client(), {"order": "n", "gate": "late"}
    contract(project, "hasty", BY_ORDER + 'timeout = "1s"', **SIDES)
    project.cli("reload")
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(project.log, isolation_level=None)) as db:
        first = pool.submit(client.post, "hasty", arguments)
        until(lambda: ran(project, "n"))
        db.execute("BEGIN IMMEDIATE")
        assert first.result().status == 504
        (project.folder / "late").touch()
    until(lambda: (row := logged(project, first.result()))["late_status"] and row["status"] == "unknown")
    assert (client.post("hasty", arguments).status, len(ran(project, "n"))) == (200, 1)


def test_a_late_result_that_does_not_fit_the_disk_holds_up_no_other(project):
    handlers(project, "def big(order, size):\n    wait_for('late')\n    return {'id': 'x' * size}")
    sides = SIDES | {"input": '{ order = "string", size = "integer" }', "python": "big"}
    contract(project, "big", BY_ORDER + 'timeout = "50ms"', **sides)
    client = serve(project, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))).client()
    large, small = (client.post("big", {"order": order, "size": size}) for order, size in (("p", 6 << 20), ("q", 1)))
    (project.folder / "late").touch()
    assert until(lambda: logged(project, small)["late_output"]) == '{"id":"x"}'
    assert "withheld" in until(lambda: logged(project, large)["late_output"])
