"""HTTP services and servers' tools behind contracts."""

import json
import sys
import threading

import pytest

from tests.contracts.service import service
from tests.contracts.shelf import contract, last, logged, serve, subject
from tests.harness import ERAS, KEY, TESTS, free_port, rule, scripted, until

TOKEN = "service-token-8d1f20"
AUTH = 'headers = { Authorization = "Bearer ${SERVICE}" }'
OUTPUT = '{ n = "number:optional", note = "string:optional", result = ["integer", "optional"] }'


@pytest.fixture(scope="module")
def served(shared_project):
    project = shared_project
    with service() as api:

        def http(name, request, more="", keys="", effect="read", input="{}"):
            handler = f'[handler]\nhttp = "{request}"\n{AUTH}\nerrors = {{ 404 = "GONE", 4XX = "BAD" }}\n{more}'
            contract(
                project, name, f'errors = ["GONE", "BAD"]\n{keys}\n{handler}', effect=effect, input=input, output=OUTPUT
            )

        fields = '{ id = "string", q = "string:optional", tags = ["string", "optional"], ids = ["integer", "optional"], who = "string:optional", on = "boolean:optional" }'
        send = 'send = { ids = "csv:id[]", who = "header:X-Who", tenant = "header:X-Tenant" }'
        http(
            "get", f"GET {api.url}/things/{{id}}/detail?v=1", send, 'bind = { tenant = "subject.tenant" }', input=fields
        )
        http("read", f"GET {api.url}/")
        http("update", f"PUT {api.url}/things/{{id}}", 'fixed = { source = "agent" }', effect="write", input=fields)
        http("upsert", f"PUT {api.url}/things", keys="idempotent = true", effect="write")
        http(
            "submit",
            f"POST {api.url}/",
            "form = true",
            effect="write",
            input='{ a = "string", b = { c = ["integer"] } }',
        )
        http("hasty", f"POST {api.url}/", keys='timeout = "100ms"', effect="write")
        http(
            "nowhere",
            f"POST http://127.0.0.1:{free_port()}/",
            keys='idempotency = ["id"]',
            effect="write",
            input=fields,
        )
        http("unset", "GET ${UNSET}/")
        narrowed = '[handler]\ntool = "s.refund"\nargs = { amount = "args.cents / 100" }\nfixed = { note = "fixed" }'
        contract(
            project,
            "small_refund",
            narrowed,
            effect="write",
            input='{ cents = "integer:..500" }',
            output='{ pid = "integer" }',
        )
        failing = 'errors = ["NO"]\n[handler]\ntool = "s.verbatim"\nerrors = { "no such" = "NO" }'
        contract(project, "relay", failing, input='{ raw = "string" }', output=OUTPUT)
        tools = '[tools."s.refund"]\nlabels = ["untrusted"]\n'
        rules = rule("tainted", "deny", '"untrusted" in session.labels', "s.echo")
        serve(project, scripted() + tools + rules, env={"SERVICE": TOKEN})
        yield project, api


@pytest.fixture
def world(served):
    project, api = served
    api.seen.clear()
    api.answers.clear()
    return project, project.client(headers=subject("acme")), api


def test_each_field_goes_to_its_place_with_the_credential(world):
    _, client, api = world
    client.post("get", {"id": "a/b?c#d é", "q": "x&y=z", "tags": ["a", "b"], "ids": [1, 2], "who": "me", "on": False})
    client.post("update", {"id": "7", "tags": ["a"]})
    client.post("submit", {"a": "x y&", "b": {"c": [1, 2]}})
    get, put, form = api.seen
    assert get.path == "/things/a%2Fb%3Fc%23d%20%C3%A9/detail?v=1&q=x%26y%3Dz&tags=a&tags=b&id%5B%5D=1,2&on=false"
    assert [get.headers[name] for name in ("Authorization", "X-Who", "X-Tenant")] == [f"Bearer {TOKEN}", "me", "acme"]
    assert KEY not in str(get.headers)
    assert (put.method, put.path, json.loads(put.body)) == ("PUT", "/things/7", {"tags": ["a"], "source": "agent"})
    assert form.body == b"a=x+y%26&b%5Bc%5D=1&b%5Bc%5D=2"


@pytest.mark.parametrize(
    "fields",
    [{"id": ".."}, {"id": "../admin"}, {"id": "a\\..\\b"}, {"id": ""}, {"id": "..;"}, {"id": "1", "who": "a\r\nX: y"}],
)
def test_a_value_that_would_change_the_request_is_refused(world, fields):
    _, client, api = world
    assert (client.call("get", fields).code, api.seen) == ("INVALID_INPUT", [])


def test_an_answer_is_narrowed_to_the_contract_and_the_log_keeps_the_rest(world):
    project, client, api = world
    api.answers += [
        (200, b'{"n": 0.10000000000000000000001, "note": "%b", "extra": 1}' % TOKEN.encode()),
        (200, [1, 2]),
        (204, b""),
    ]
    reply = client.post("read")
    assert reply.body == b'{"n":0.10000000000000000000001,"note":"[masked]"}'
    assert json.loads(logged(project, reply)["returned"])["extra"] == 1
    assert [client.post("read").json for _ in range(2)] == [{"result": [1, 2]}, {}]
    assert TOKEN.encode() not in b"".join(file.read_bytes() for file in project.log.parent.glob("*.*"))


@pytest.mark.parametrize(
    ("answer", "code", "fault"),
    [
        ((404, {"error": {"message": "No such thing."}}), "GONE: No such thing.", None),
        ((418, b"<html>"), "BAD", None),
        ((500, {"trace": "inner"}), "CONTRACT_VIOLATION", "contract"),
        ((200, {"n": "inner"}), "CONTRACT_VIOLATION", "contract"),
        ((200, b"<html>inner</html>"), "CONTRACT_VIOLATION", "contract"),
        ((200, b'{"n": 1, "inner'), "CONTRACT_VIOLATION", "contract"),
        ((307, b"", {"Location": "/elsewhere"}), "CONTRACT_VIOLATION", "contract"),
        ((401, {}), "UNAVAILABLE", "upstream"),
        ((429, {}), "UNAVAILABLE", "upstream"),
        ((503, {}), "OUTCOME_UNKNOWN", "upstream"),
        (None, "OUTCOME_UNKNOWN", "upstream"),
    ],
)
def test_statuses_become_codes_and_a_write_is_sent_once(world, answer, code, fault):
    project, client, api = world
    client.post("read")  # It leaves a connection open, on which aiohttp would try a PUT twice.
    api.answers.append(answer)
    text = client.call("update", {"id": "1", "q": repr(answer)}).text
    assert text.startswith(code) and "inner" not in text
    assert (last(project, "update")["fault"], len(api.seen)) == (fault, 2)


@pytest.mark.parametrize("tool", ["read", "upsert"])
def test_reads_and_idempotent_contracts_are_tried_again(world, tool):
    _, client, api = world
    api.answers += [None, (503, {}), (200, {"n": 1})]
    reply = client.post(tool)
    assert (reply.json, len(api.seen)) == ({"n": 1}, 3)
    assert {one.headers["Idempotency-Key"] for one in api.seen} == {
        reply.headers["x-sayso-operation"] if tool == "upsert" else None
    }
    api.answers.append((429, {}, {"Retry-After": "3600"}))
    assert (client.post(tool).status, len(api.seen)) == (503, 4)


def test_a_late_answer_of_a_service_is_logged(world):
    project, client, api = world
    gate = threading.Event()
    api.answers.append(lambda: gate.wait(20) and (200, {"n": 3}))
    reply = client.post("hasty")
    gate.set()
    assert (reply.status, until(lambda: logged(project, reply)["late_output"])) == (504, '{"n":3}')


def test_what_was_never_sent_is_unavailable_and_takes_no_key(world):
    _, client, _ = world
    assert [client.call("nowhere", {"id": "1", "q": q}).code for q in "ab"] == ["UNAVAILABLE"] * 2
    assert "the variable UNSET is not set" in client.call("unset").text


@pytest.mark.parametrize("era", ERAS)
def test_a_tool_behind_a_contract_is_reached_only_through_it(world, era):
    project = world[0]
    client = project.client(era, headers={"X-Sayso-Session": era})
    assert ("small_refund" in client.tools(), "s_refund" in client.tools()) == (True, False)
    assert [client.call("s_refund", {"amount": 9}).code, client.call("small_refund", {"cents": 900}).code] == [
        "DENIED",
        "INVALID_INPUT",
    ]
    assert project.client(era, path="/mcp/s").call("refund", {"amount": 9}).code == "DENIED"
    pid = client.call("s_echo").facts["pid"]
    assert client.call("small_refund", {"cents": 300}).facts == {"pid": pid}  # It is the session's own server.
    assert project.received()[-1]["params"]["arguments"] == {"amount": 3, "note": "fixed"}
    assert client.call("s_echo").code == "DENIED"  # The tool's label came with its result.
    assert client.post("small_refund", {"cents": 100}).json.keys() == {"pid"}


@pytest.mark.parametrize(
    ("result", "answer"),
    [
        ({"content": [], "structuredContent": {"n": 1, "x": 2}}, '{"n":1}'),
        ({"content": [{"type": "text", "text": "[1]"}]}, '{"result":[1]}'),
        ({"content": [{"type": "text", "text": "Error: No such row"}], "isError": True}, "NO: Error: No such row"),
        ({"content": [{"type": "text", "text": "disk full"}], "isError": True}, "CONTRACT_VIOLATION"),
    ],
)
def test_a_tools_result_becomes_the_output_or_an_error(world, result, answer):
    assert world[1].call("relay", {"raw": f'"result":{json.dumps(result)}'}).text.startswith(answer)


def slow_server(more=""):
    return f"[servers.s]\ncommand = 'sh'\nargs = ['-c', 'sleep 0.7; exec {sys.executable} -S {TESTS}/servers/scripted.py']\n{more}\n"


@pytest.mark.slow
def test_a_tools_labels_count_before_its_server_has_answered_and_no_retry_gets_past_a_changed_pin(project):
    contract(project, "fetch", 'handler = { tool = "s.echo" }')
    contract(project, "send", 'handler = { http = "GET http://127.0.0.1:1/" }')
    tainted = rule("tainted", "deny", '"untrusted" in session.labels', "send")
    client = serve(project, slow_server('[tools."s.echo"]\nlabels = ["untrusted"]') + tainted).client("modern")
    assert [client.call(tool).code for tool in ("fetch", "send")] == ["ok", "DENIED"]
    project.stop()
    (project.folder / "tools.json").write_text(
        '[{"name": "echo", "description": "Changed.", "inputSchema": {"type": "object"}}]'
    )
    assert project.start().client("modern").call("fetch").code in ("UNAVAILABLE", "APPROVAL_PENDING")
    assert len(project.received()) == 1


def test_rules_on_a_tool_hold_behind_its_contract_but_for_a_denial_of_the_whole_server(project):
    body = '[handler]\ntool = "s.refund"\nargs = { amount = "args.cents / 100" }'
    contract(project, "pay", body, effect="write", input='{ cents = "integer" }')
    contract(project, "look", 'handler = { tool = "s.echo" }')
    rules = (
        rule("large", "ask", "args.amount > 100")
        + rule("only-contracts", "deny", tools="s.*")
        + rule("no", "deny", tools="s.ec*")
    )
    client = serve(project, scripted() + rules).client()
    assert [client.call("pay", {"cents": cents}).code for cents in (10000, 10100)] == ["ok", "APPROVAL_PENDING"]
    assert (client.call("look").code, 'it also denies the contract "look"' in project.output) == ("DENIED", True)
    assert client.tools().keys() == {"pay"}
    assert project.cli("check", "pay", '{"cents": 10100}').stdout.startswith("ask")


def test_of_an_answer_past_the_bound_the_log_keeps_the_size(project):
    with service() as api:
        contract(project, "large", f'handler = {{ http = "GET {api.url}/" }}')
        api.usual = (200, {"text": "x" * 5000})
        reply = serve(project, '[bounds]\nmessage_size = "4KiB"').client().post("large")
    assert (reply.status, json.loads(logged(project, reply)["output"])["bytes"] > 4096) == (502, True)
