"""Versions side by side: pins, sessions, deprecation and migration."""

import json

import pytest

from sayso.config.load import load
from sayso.config.source import ConfigError
from tests.contracts.shelf import TOP, contract, handlers, logged, ran, serve
from tests.harness import OTHER_KEY, rule, until

HANDLERS = """
def which(**fields): return {"v": sayso.context().version}

def refund(order, cents):
    record("refund", order=order, cents=cents)
    if order == "gone": raise sayso.ToolError("NO_ORDER", "No such order.")
    return {"cents": cents, "ledger": "internal"}
"""
MIGRATE = """
errors = ["NOT_FOUND"]
deprecated = "Use cents."
[migrate]
to = "2"
input = { cents = "int(math.round(double(args.amount) * args.scale))" }
output = { amount = "double(result.cents) / args.scale" }
errors = { NO_ORDER = "NOT_FOUND" }
"""


def add(project, *versions):
    return [contract(project, "which", version=one, output='{ v = "string" }', python="which") for one in versions]


def shown(client):
    return client.tools()["which"]["_meta"]["sayso/version"]


def got(client, **options):
    return client.call("which", **options).facts["v"]


def test_an_agent_gets_the_newest_release_within_its_range(project):
    handlers(project, HANDLERS)
    add(project, "1.2.0", "1.10.0", "2.0.0", "3.0.0-rc.1")
    contract(project, "which", version="4.0.0")  # Only designed.
    pinned, free = serve(project, agent='versions = { which = ">= 1.1, < 2" }').client(), project.client(key=OTHER_KEY)
    assert (shown(pinned), got(pinned), shown(free), got(free)) == ("1.10.0", "1.10.0", "2.0.0", "2.0.0")
    assert [free.post(f"which{at}").json["v"] for at in ("", "@1", "@1.2.0", "@3.0.0-rc.1")] == [
        "2.0.0",
        "1.10.0",
        "1.2.0",
        "3.0.0-rc.1",
    ]
    assert (pinned.post("which@2").json["code"], free.call("which@1").error["code"]) == ("DENIED", -32602)
    assert list(pinned.http("GET", path="/openapi.json").json["paths"]) == [
        "/tools/which",
        "/tools/which@1.10.0",
        "/tools/which@1.2.0",
    ]


def test_a_session_keeps_the_major_that_it_was_shown(project):
    handlers(project, HANDLERS)
    old = add(project, "1.0.0")
    serve(project)
    named = {"X-Sayso-Session": "run-1"}
    sessions = [project.client(), project.client("modern", headers=named), project.client("modern")]
    assert [shown(client) for client in sessions] == ["1.0.0"] * 3
    old += add(project, "1.1.0", "2.0.0")[:1]
    until(lambda: len(project.status["contracts"]) == 3)
    assert [(got(client), shown(client)) for client in sessions] == [("1.1.0", "1.1.0")] * 3
    assert got(sessions[0], meta={"sessionId": "a conversation", "sayso/session": "named in calls only"}) == "1.1.0"
    assert (got(project.client()), project.client().post("which").json, sessions[1].post("which").json) == (
        "2.0.0",
        {"v": "2.0.0"},
        {"v": "1.1.0"},
    )

    project.stop()
    project.start()
    for client in sessions:
        client.port = project.port
    assert [got(client) for client in sessions] == ["1.1.0", "1.1.0", "2.0.0"]

    for file in old:
        file.unlink()
    until(lambda: len(project.status["contracts"]) == 1)
    assert "List the tools again" in sessions[0].call("which").text
    assert (shown(sessions[0]), got(sessions[0])) == ("2.0.0", "2.0.0")


def refunds(project):
    handlers(project, HANDLERS)
    old = {
        "input": '{ order = "string", amount = "number", scale = "number:default=100.0" }',
        "output": '{ amount = "number" }',
    }
    new = {"input": '{ order = "string", cents = "integer:1.." }', "output": '{ cents = "integer", ledger = "string" }'}
    contract(project, "refund", MIGRATE, effect="write", **old)
    contract(
        project, "refund", 'errors = ["NO_ORDER"]\nidempotency = ["order"]', "2.0.0", "write", python="refund", **new
    )


def test_a_deprecated_version_says_so_and_is_decided_and_run_as_the_newer_one(project):
    refunds(project)
    client = serve(
        project, rule("large", "deny", "args.cents > 10000", "refund"), agent='versions = { refund = "1" }'
    ).client()
    assert client.tools()["refund"]["description"].startswith("Version 1.0.0 is deprecated. Use cents.")
    result = client.call("refund", {"order": "a", "amount": 19.99}).result
    assert (result["structuredContent"], result["content"][1]["text"]) == (
        {"amount": 19.99},
        "Version 1.0.0 is deprecated. Use cents.",
    )
    assert client.call("refund", {"order": "b", "amount": 101}).code == "DENIED"
    assert client.call("refund", {"order": "gone", "amount": 1}).text == "NOT_FOUND: No such order."
    assert client.post("refund", {"order": "c", "amount": 0}).json["fields"][0]["field"] == "amount, scale"
    row = logged(project, client.post("refund", {"order": "a", "amount": 19.99}))
    assert [row[key] for key in ("version", "runs_as", "output")] == ["1.0.0", "2.0.0", '{"amount":19.99}']
    assert (json.loads(row["given"]), json.loads(row["returned"])["ledger"]) == (
        {"order": "a", "cents": 1999},
        "internal",
    )
    assert ran(project, "refund") == [{"order": "a", "cents": 1999}, {"order": "gone", "cents": 100}]
    assert project.cli("check", "refund@1", '{"order": "b", "amount": 101}').stdout.startswith("deny: refund 2.0.0")


def test_a_rule_is_checked_against_every_version_that_runs(project):
    handlers(project, HANDLERS)
    contract(project, "pay", input='{ amount = "number:optional" }', effect="write", python="which")
    contract(project, "pay", version="2.0.0", input='{ cents = "integer" }', effect="write", python="which")

    def said(when):
        return project.write(rule("large", "deny", when, "pay"), TOP).cli("policy", "check").stdout

    assert 'no call is decided as version "3."' in said('version.startsWith("3.") && args.cents > 1')
    assert 'may miss calls to "pay" 2.0.0' in said("has(args.amount) && args.amount > 100")
    assert '"pay" 1.0.0 has no argument "cents"' in said("args.cents > 10000") and "1 error" in said(
        "args.cents > 10000"
    )
    assert said('version == "1.0.0" ? has(args.amount) && args.amount > 100 : args.cents > 10000').endswith(
        "0 errors, 0 warnings\n"
    )
    assert said('version.startsWith("2.") && args.cents > 10000').endswith("0 errors, 0 warnings\n")


@pytest.mark.parametrize(
    ("pin", "cause"),
    [
        ('refnd = "1"', 'did you mean "refund"?'),
        ('refund = "3"', "there are: 1.0.0, 2.0.0"),
        ('refund = "latest"', "not a range"),
    ],
)
def test_a_pin_that_matches_nothing_does_not_load(project, pin, cause):
    refunds(project)
    with pytest.raises(ConfigError, match=r"sayso\.toml:7: ") as caught:
        load(project.write("", TOP, f"versions = {{ {pin} }}").config)
    assert cause in str(caught.value)


def test_a_postcondition_stays_with_its_major_when_a_newer_one_comes(project):
    handlers(project, HANDLERS)
    add(project, "1.0.0", "1.1.0", "2.0.0")
    contract(
        project,
        "act",
        """postcondition = { tool = "which", when = "result.v != ''" }""",
        effect="write",
        python="which",
    )
    assert load(project.write("", TOP).config).contracts.pick("act", None).postcondition.version == "1.1.0"
