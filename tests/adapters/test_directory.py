"""Prompts and resources of several servers, behind one endpoint and one policy."""

import json

import pytest

from tests.harness import ERAS, OTHER_KEY, rule, scripted

OFFERS = """CAPABILITIES = '{"tools": {}, "prompts": {}, "resources": {}, "tasks": {}}'"""


@pytest.fixture(scope="module")
def served(shared_project):
    project = shared_project
    for name in "ab":
        project.canned(name, "prompts/list", {"prompts": [{"name": "documentation"}], "nextCursor": "2"})
        project.canned(name, "prompts/list", {"prompts": [{"name": f"only_{name}"}]}, "2")
        project.canned(name, "prompts/get", {"messages": [], "description": name})
        project.canned(name, "resources/list", {"resources": [{"uri": "doc://same"}, {"uri": f"doc://{name}"}]})
        project.canned(name, "resources/templates/list", {"resourceTemplates": [{"uriTemplate": f"{name}://{{x}}"}]})
        project.canned(name, "resources/read", {"contents": [{"uri": "x://y", "text": f"{name} key-of-{name}-7731"}]})
        project.canned(name, "completion/complete", {"completion": {"values": [name, f"key-of-{name}-7731"]}})
    servers = "".join(
        scripted(name, f'prefix = ""\nenv = {{ CANNED = "{name}", TOKEN = "key-of-{name}-7731", {OFFERS} }}')
        for name in "ab"
    )
    rules = (
        rule("private", "deny", "args.uri.endsWith('secret')", "resource:*")
        + '[tools."resource:b"]\nlabels = "untrusted"\n'
    )
    rules += rule("tainted", "ask", "'untrusted' in session.labels", "a.act")
    return project.serve(
        servers + scripted("plain") + rules + rule("no-b", "deny", tools="*:b", more='agents = ["other"]')
    )


@pytest.mark.parametrize("era", ERAS)
def test_prompts_of_one_name_are_both_served_and_every_page_is_reached(served, era):
    client = served.client(era)
    for name, server in (("only_b", "b"), ("a_documentation", "a"), ("b_documentation", "b")):
        assert client.request("prompts/get", {"name": name, "arguments": {"k": "v"}}).result["description"] == server
    call = served.calls()[-1]
    assert (call["tool"], json.loads(call["input"])) == ("prompt:b", {"name": "documentation", "arguments": {"k": "v"}})
    first = client.request("prompts/list").result
    second = client.request("prompts/list", {"cursor": first["nextCursor"]}).result
    assert [p["name"] for p in first["prompts"] + second["prompts"]] == [
        "a_documentation",
        "b_documentation",
        "only_a",
        "only_b",
    ]
    assert "nextCursor" not in second and first.get("cacheScope") == {"modern": "private"}.get(era)
    assert client.request("prompts/list", {"cursor": "nonsense"}).error["code"] == -32602
    assert client.request("prompts/get", {"name": "nothing"}).error["code"] == -32602


def test_a_uri_goes_to_the_server_that_lists_it(served):
    client = served.client()
    for uri, server in (("b://anything", "b"), ("doc://b", "b"), ("doc://same", "a"), ("sayso://b/doc://same", "b")):
        assert client.request("resources/read", {"uri": uri}).result["contents"][0]["text"] == f"{server} [masked]"
    assert served.received("resources/read")[-1]["params"] == {"uri": "doc://same"}
    listed = [resource["uri"] for resource in client.request("resources/list").result["resources"]]
    assert listed == ["doc://same", "doc://a", "sayso://b/doc://same", "doc://b"]
    reference = {"ref": {"type": "ref/resource", "uri": "b://{x}"}, "argument": {"name": "x", "value": ""}}
    assert client.request("completion/complete", reference).result["completion"]["values"] == ["b", "[masked]"]


def test_the_policy_decides_reads_and_they_label_the_session(served):
    client, before = served.client(), len(served.received("resources/read"))
    error = client.request("resources/read", {"uri": "a://secret"}).error
    assert error["message"].startswith("DENIED") and error["code"] == -31000
    assert client.request("resources/read", {"uri": "a://x", "URI": "a://secret"}).error["code"] == -32602
    assert client.call("resource:a", {"uri": "a://x"}).error["code"] == -32602
    assert len(served.received("resources/read")) == before
    assert client.call("a_act").code == "ok"
    client.request("resources/read", {"uri": "doc://b"})
    assert client.call("a_act").code == "APPROVAL_PENDING"


@pytest.mark.parametrize(
    "uri",
    [
        "A://x",
        "a://x/./y",
        "a://x/y/..",
        "a://x/%2E%2e/y",
        "a://%73",
        "a://x/..%2Fy",
        "file:///x%5cy",
        "a://x ",
        " a://x",
        "a://x\ty",
        "file:/x",
        "file://localhost/x",
        "https://X.test/",
        "https://x.test:443/",
    ],
)
def test_a_rule_on_a_uri_is_not_passed_by_another_spelling(served, uri):
    assert "not in normal form" in served.client(path="/mcp/a").request("resources/read", {"uri": uri}).error["message"]


@pytest.mark.parametrize("uri", ["a://X/Y", "file:///A%20b/.git/c..d", "https://x.test:8080/A?b=C", "a://é f", "Notes"])
def test_a_uri_as_servers_give_them_is_read(served, uri):
    assert served.client(path="/mcp/a").request("resources/read", {"uri": uri}).result["contents"]


def test_what_an_agent_could_never_get_is_not_listed_completed_or_subscribed_to(served):
    client, own = served.client(key=OTHER_KEY), served.client(key=OTHER_KEY, path="/mcp/b")
    assert "doc://b" not in str(client.request("resources/list").result)
    assert own.request("prompts/list").result == {"prompts": []}
    assert own.request("prompts/get", {"name": "documentation"}).error["data"] == {"code": "DENIED"}
    assert own.request("completion/complete", {"ref": {"type": "ref/prompt", "name": "x"}}).result["completion"] == {
        "values": []
    }
    assert "error" in own.request("resources/subscribe", {"uri": "doc://b"}).messages[0]
    assert served.received("resources/subscribe") == []
    assert "tasks" not in own.hello.result["capabilities"]


def test_a_subscription_is_decided_as_a_read_and_belongs_to_its_own_session(served):
    client = served.client()
    assert client.request("resources/subscribe", {"uri": "a://secret"}).error["data"] == {"code": "DENIED"}
    assert served.calls()[-1]["decision"] == "deny"
    served.canned("a", "resources/subscribe", {})
    for session in ("one", "two"):
        params = {"uri": f"a://{session}", "_meta": {"sayso/session": session}}
        assert client.request("resources/subscribe", params).result == {}
        assert served.received("resources/subscribe")[-1]["params"] == {"uri": f"a://{session}"}
