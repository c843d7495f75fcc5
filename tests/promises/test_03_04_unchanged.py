"""The arguments that were checked are the arguments that are sent, and what is allowed passes unchanged."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import ERAS, rule, scripted

ODD_TOOL = (
    '{"name":"odd","title":"<b>Odd</b> > all","x-vendor":{"n":1.10,"big":123456789012345678901234567890},'
    '"annotations":{"readOnlyHint":true},"description":"cut \\ud83d",'
    '"inputSchema":{"$schema":"http://json-schema.org/draft-07/schema#","type":"object","definitions":{"a":{"maximum":1E+2}},'
    '"$defs":{"b":{"$anchor":"b"}},"anyOf":[{"$ref":"#/definitions/a"},true]},"outputSchema":{"type":"object"}}'
)
REFUND = (
    '{"name":"refund","inputSchema":{"type":"object","properties":{"amount":{"type":"number"}},"required":["amount"]}}'
)
ODD_VALUES = (
    b'{"z":1.10,"a":[-0,-0.0,1E+2,1e400,0.1234567890123456789012345,123456789012345678901234567890],'
    b'"s":"\\u00e9\xc3\xa9\\/\\u0000\\ud83d \\\\ud83d \\ud83d\\ude00 \xe2\x80\xa8", "" : { }}'
)
texts = st.text(st.characters(), max_size=8)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)


@pytest.fixture(scope="module")
def served(shared_project):
    (shared_project.folder / "tools.json").write_text(f"[{ODD_TOOL},{REFUND}]")
    return shared_project.serve(scripted() + rule("large", "deny", "args.amount > 100"))


def last_sent(project):
    return (project.folder / "received.jsonl").read_bytes().split(b"\n")[-2]


@pytest.mark.parametrize(
    "arguments",
    [
        b'{"amount":500,"amount":1}',
        b'{"amount":1,"amount":500}',
        b'{"amount":500,"am\\u006funt":1}',
        b'{"amount":1,"o":[{"k":1,"k":2}]}',
    ],
)
def test_a_key_given_twice_is_refused(served, arguments):
    before, reply = len(served.received()), served.client().call_raw("s_refund", arguments)
    assert reply.code == "INVALID_INPUT"
    assert "appears twice" in reply.text
    assert len(served.received()) == before


def test_of_two_argument_members_only_the_checked_one_is_sent(served):
    assert served.client().call_raw("s_refund", b'{"amount":500}', b',"arguments":{"amount":1}').code == "ok"
    assert b"500" not in last_sent(served).partition(b'"params"')[2]


@pytest.mark.parametrize("twin", [b'"Arguments":{"amount":500}', b'"NAME":"delete_all"', '"argumentſ":{}'.encode()])  # noqa: RUF001
def test_a_member_that_a_lax_server_would_take_for_the_checked_one_is_refused(served, twin):
    assert served.client().call_raw("s_refund", b'{"amount":1}', b"," + twin).error["code"] == -32602


@pytest.mark.parametrize("era", ERAS)
def test_arguments_and_unknown_fields_arrive_byte_for_byte(served, era):
    assert served.client(era).call_raw("s_odd", ODD_VALUES, b',"x-later":[1.50]').code == "ok"
    assert b'"arguments":' + ODD_VALUES in last_sent(served)
    assert b'"x-later":[1.50]' in last_sent(served)
    assert served.calls()[-1]["input"].encode() == ODD_VALUES
    assert "[1.50]" in served.cli("audit", "show", served.calls()[-1]["id"]).stdout


def test_line_breaks_in_a_message_do_not_split_it(served):
    assert served.client().call_raw("s_odd", b'{\r\n  "a": "x\\ny",\n  "b": [\n1]\n}').code == "ok"
    assert served.received()[-1]["params"]["arguments"] == {"a": "x\ny", "b": [1]}


@pytest.mark.parametrize("era", ERAS)
def test_results_and_errors_come_back_byte_for_byte(served, era):
    client, odd = served.client(era), ODD_VALUES.decode()
    members = f'"content":[],"structuredContent":{odd},"isError":true,"x-new":1.0,"_meta":{{"sig":"AbC="}}}}'
    assert client.call("s_odd", {"raw": '"result":{' + members}).body.endswith(members.encode() + b"}")
    error = f'"error":{{"code":-31000,"message":"no \\ud83d","data":{odd}}}'
    assert client.call("s_odd", {"raw": error}).body.endswith(error.encode() + b"}")
    assert [(call["status"], call["fault"]) for call in served.calls()[-2:]] == [("error", "upstream")] * 2


def test_definitions_are_listed_as_given(served):
    assert ODD_TOOL.encode() in served.client(path="/mcp/s").request("tools/list").body
    assert ODD_TOOL.replace('"odd"', '"s_odd"').encode() in served.client().request("tools/list").body


@pytest.mark.parametrize("id", [0, -1, "", "a\u2028b", 2**70, 1.5])
def test_an_id_comes_back_as_it_was(served, id):
    assert served.client().call("s_odd", id=id).messages[0]["id"] == id


@settings(max_examples=40)
@given(documents, st.booleans(), st.sampled_from([None, 1]))
def test_any_json_goes_there_and_back(served, document, escaped, indent):
    text = json.dumps(document, ensure_ascii=escaped, indent=indent).encode(errors="backslashreplace")
    raw = '"result":{"content":[],"structuredContent":' + json.dumps([document]) + "}"
    reply = served.client("modern").call_raw("s_odd", b'{"raw":%b,"v":%b}' % (json.dumps(raw).encode(), text))
    assert json.loads(last_sent(served))["params"]["arguments"]["v"] == json.loads(text)
    assert json.dumps([document]).encode() in reply.body
