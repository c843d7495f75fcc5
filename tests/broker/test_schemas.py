"""A server's own schemas are checked and a mismatch is recorded. Only `strict` enforces them."""

import json

import pytest

from tests.harness import free_port, scripted

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}, "id": {"format": "uuid"}}, "required": ["n"]}
WRITES = {"annotations": {"destructiveHint": False}}


@pytest.fixture(scope="module")
def served(shared_project):
    remote = {"$ref": f"http://127.0.0.1:{free_port()}/schema"}
    tools = [
        {"name": "count", "inputSchema": COUNT, "outputSchema": COUNT, **WRITES},
        {"name": "far", "inputSchema": remote, **WRITES},
    ]
    (shared_project.folder / "tools.json").write_text(json.dumps(tools))
    return shared_project.serve(scripted("lax") + scripted("strict", "strict = true"))


def giving(structured, **more):
    return {
        "n": 1,
        "id": "no uuid",
        "raw": '"result":' + json.dumps({"content": [], "structuredContent": structured, **more}),
    }


def test_by_default_what_worked_keeps_working_and_the_log_says_what_did_not_fit(served):
    client = served.client()
    assert client.call("lax_far").code == "ok"
    assert client.call("lax_count", giving({"n": "x"}) | {"n": "1"}).result["structuredContent"] == {"n": "x"}
    call = served.calls()[-1]
    assert (call["status"], call["fault"]) == ("ok", "contract")
    assert 'n: the value is not of type "integer"' in json.loads(call["reasons"])[-1]["text"]
    assert "mismatch     n: the value is not" in served.cli("audit", "show", call["id"]).stdout
    client.call("lax_count", giving({}, isError=True) | {"n": "1"})
    assert served.calls()[-1]["fault"] == "model"


def test_strict_refuses_wrong_arguments_before_the_server_sees_them(served):
    client, before = served.client(), len(served.received())
    assert '"n" is a required property' in client.call("strict_count").text
    assert (
        client.call_raw("strict_count", b'{"n":1.5000000000000000000001}').code
        == client.call("strict_far").code
        == "INVALID_INPUT"
    )
    assert len(served.received()) == before
    assert client.call("strict_count", giving({"n": 1})).result["structuredContent"] == {"n": 1}


def test_strict_withholds_a_wrong_result_but_logs_it_and_passes_the_tools_own_error(served):
    client = served.client()
    reply = client.call("strict_count", giving({"n": "wrong"}))
    assert reply.code == "CONTRACT_VIOLATION" and b"wrong" not in reply.body
    call = served.calls()[-1]
    assert (call["status"], call["fault"], "wrong" in call["output"]) == ("error", "contract", True)
    assert client.call("strict_count", giving({"n": "wrong"})).code == "APPROVAL_PENDING"
    assert client.call("strict_count", giving({"why": "mine"}, isError=True)).result["structuredContent"] == {
        "why": "mine"
    }
