"""Any client with any server: questions mid-call, logs and subscriptions, across eras and transports."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import mcp
import mcp_types as t
import pytest

from tests.harness import ENVELOPE, ERAS, OTHER_KEY, TESTS, Client, free_port, listening, rule, scripted, until

pytestmark = pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")

CAPABILITIES = next(key for key in ENVELOPE if "Capabilities" in key)
ELICITS = {CAPABILITIES: {"elicitation": {}}}
ELICIT = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {"type": "object"}}}
# The SDK's server, made to speak one era alone by a filter in front of it.
ONE_ERA = """
import json, subprocess, sys
server = subprocess.Popen([sys.executable, sys.argv[2]], stdin=subprocess.PIPE, bufsize=0)
for line in sys.stdin.buffer:
    if (message := json.loads(line)).get("method") == sys.argv[1]:
        error = {"code": -32601, "message": "no"}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error}), flush=True)
    else:
        server.stdin.write(line)
"""


async def elicited(context, params):
    return t.ElicitResult(action="accept", content={"name": "Ada"})


async def sampled(context, params):
    return t.CreateMessageResult(role="assistant", content=t.TextContent(type="text", text="Paris"), model="none")


async def rooted(context):
    return t.ListRootsResult(roots=[t.Root(uri="file:///project")])


ANSWERS = {"elicitation_callback": elicited, "sampling_callback": sampled, "list_roots_callback": rooted}


@pytest.fixture(scope="module")
def served(shared_project):
    project, port, complete = shared_project, free_port(), TESTS / "servers/complete.py"
    project.spawn([sys.executable, complete, str(port), "sse"])
    (project.folder / "one_era.py").write_text(ONE_ERA)
    servers = f'[servers.sse]\nurl = "http://127.0.0.1:{port}/sse"\n' + scripted() + scripted("shared", 'share = "all"')
    servers += scripted("hasty", 'timeout = "0.3s"\nenv = { ERA = "legacy" }') + scripted(
        "old", 'env = { ERA = "legacy" }'
    )
    for era, refused in (("legacy", "server/discover"), ("modern", "initialize")):
        servers += f"[servers.{era}]\ncommand = '{sys.executable}'\nargs = ['one_era.py', '{refused}', '{complete}']\n"
    until(lambda: listening(port), 30)
    rules = rule("all", "allow", tools="*") + rule("no-models", "deny", tools="sampling:*", more='agents = ["other"]')
    return project.serve(servers + rules)


@pytest.mark.parametrize("server", ["legacy", "sse"])
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_a_legacy_server_asks_any_client_in_mid_call(served, era, server):
    async with served.official_client(era, f"/{server}", **ANSWERS) as client:
        assert "Ada" in (await client.call_tool("test_elicitation")).content[0].text
        assert (await client.call_tool("list_roots")).content[0].text == "file:///project"
        assert (await client.call_tool("test_sampling", {"prompt": "Capital?"})).content[
            0
        ].text == "LLM response: Paris"
    call, sampling = served.calls()[-2:]
    assert (sampling["tool"], sampling["parent"], sampling["status"]) == (f"sampling:{server}", call["id"], "ok")
    assert "Capital?" in sampling["input"] and "Paris" in sampling["output"]
    assert [call["tool"] for call in served.calls()[-4:-1]] == [
        f"{server}.{n}" for n in ("test_elicitation", "list_roots", "test_sampling")
    ]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_a_modern_server_asks_any_client(served, era):
    async with served.official_client(era, "/modern", **ANSWERS) as client:
        text = (await client.call_tool("test_input_required_result_multiple_inputs")).content[0].text
        assert all(part in text for part in ("Ada", "Paris", "file:///project"))
        assert "state-ok" in (await client.call_tool("test_input_required_result_multi_round")).content[0].text
        assert (await client.get_prompt("test_input_required_result_prompt")).messages[0].content.text == "Thank you."
    assert "sampling:modern" in [call["tool"] for call in served.calls()[-8:]]


@pytest.mark.parametrize("tool", ["legacy_test_sampling", "modern_test_input_required_result_sampling"])
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_sampling_that_the_policy_denies_never_reaches_the_client(served, era, tool):
    asked = []

    async def sampling(context, params):
        asked.append(params)

    async with served.official_client(era, key=OTHER_KEY, sampling_callback=sampling) as client:
        try:
            failed = (await client.call_tool(tool, {"prompt": "Secrets?"})).is_error
        except mcp.MCPError as error:
            failed = "DENIED" in str(error)
    assert failed and asked == []
    assert [served.calls()[-1][column] for column in ("decision", "status")] == ["deny", "refused"]


@pytest.mark.parametrize("server", ERAS)
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_logs_reach_a_client_at_its_level(served, era, server):
    levels = []

    async def logged(params):
        levels.append(params.level)

    async with served.official_client(era, f"/{server}", logging_callback=logged, log_level="warning") as client:
        if era == "legacy":
            await client.set_logging_level("warning")
        await client.call_tool("test_tool_with_logging")
        await asyncio.sleep(0.05)
    assert levels == ["warning"]


def notifications(connection):
    return (json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:"))


@pytest.mark.parametrize("server", [*ERAS, "sse"])
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_subscriptions_and_list_changes_reach_any_client(served, era, server):
    client, uri = served.client(era, path=f"/mcp/{server}"), "test://watched-resource"
    if era == "legacy":
        assert client.request("resources/subscribe", {"uri": uri}).result == {}
        stream = client.open("GET")
    else:
        wishes = {"resourceSubscriptions": [uri], "promptsListChanged": True, "toolsListChanged": True}
        stream = client.open("POST", *client.framed("subscriptions/listen", {"notifications": wishes}))
    with closing(stream):
        heard = notifications(stream)
        assert era == "legacy" or next(heard)["params"]["notifications"] == wishes
        client.call("touch_resource")
        assert next(heard)["params"]["uri"] == uri
        for kind in ("prompt", "tool"):
            client.call(f"test_trigger_{kind}_change")
            assert next(heard)["method"] == f"notifications/{kind}s/list_changed"


def test_a_suspended_call_resumes_once_for_its_own_caller_and_outlasts_the_timeout(served):
    client, arguments = served.client("modern"), {"ask": ELICIT}
    asked = client.call("hasty_act", arguments, meta=ELICITS).result
    ((key, question),) = asked["inputRequests"].items()
    assert (asked["resultType"], question) == ("input_required", ELICIT)

    def retry(by, state, responses, **changes):
        params = {"name": "hasty_act", "arguments": arguments, "requestState": state, "inputResponses": responses}
        return by.request("tools/call", params | {"_meta": ELICITS} | changes)

    answer, state, sent = {key: {"action": "accept"}}, asked["requestState"], len(served.received())
    assert retry(served.client("modern", key=OTHER_KEY), state, answer).error["code"] == -32602
    assert retry(client, state, answer, arguments={"other": 1}).error["code"] == -32602
    assert client.call("hasty_echo", {"sleep": 0.2}).code == client.call("hasty_echo", {"sleep": 0.2}).code == "ok"
    again = retry(client, state, {}).result
    assert again["inputRequests"] == asked["inputRequests"]
    assert retry(client, again["requestState"], answer).facts["result"] == {"action": "accept"}
    assert retry(client, again["requestState"], answer).error["code"] == -32602
    assert len(served.received()) == sent + 2


def test_a_client_is_not_asked_what_it_did_not_declare(served):
    for client in (served.client(), served.client("modern", headers={"X-Sayso-Session": "plain"})):
        for server in ("old", "shared"):
            assert client.call(f"{server}_act", {"ask": ELICIT}).facts["error"]["code"] == -32601


def test_a_shared_server_asks_its_one_caller_and_never_guesses_between_two(served):
    client, other = (
        Client(served.port).initialize({"elicitation": {}}),
        Client(served.port).initialize({"elicitation": {}}),
    )
    with closing(
        client.open("POST", *client.framed("tools/call", {"name": "shared_act", "arguments": {"ask": ELICIT}}))
    ) as call:
        stream = notifications(call)
        id = next(stream)["id"]
        for sender, action in ((other, "decline"), (client, "accept")):
            sender.http("POST", json.dumps({"jsonrpc": "2.0", "id": id, "result": {"action": action}}))
        assert "accept" in next(stream)["result"]["content"][0]["text"]
    with ThreadPoolExecutor() as pool:
        before, busy = len(served.received()), pool.submit(other.call, "shared_echo", {"sleep": 0.7})
        until(lambda: served.received()[before:])
        assert 'share = "session"' in client.call("shared_act", {"ask": ELICIT}).facts["error"]["message"]
        assert len(busy.result().messages) == 1


def test_a_server_is_told_the_clients_revision_and_capabilities_but_not_of_tasks(served):
    capabilities = {
        "roots": {"listChanged": True},
        "tasks": {},
        "extensions": {"io.modelcontextprotocol/tasks": {}, "x/ui": {}},
    }
    client = Client(served.port).initialize(capabilities, "2025-03-26")
    assert client.call_raw("s_echo", b"{}", b',"task":{}').code == "ok"
    hello = served.received("initialize")[-1]["params"]
    assert hello["protocolVersion"] == "2025-03-26" and hello["clientInfo"]["name"] == "t"
    assert hello["capabilities"] == {"roots": {"listChanged": True}, "extensions": {"x/ui": {}}}
    assert "task" not in served.received()[-1]["params"]
    client.notify("notifications/roots/list_changed")
    until(lambda: served.received("notifications/roots/list_changed"))


def test_a_batch_is_answered_as_one_and_each_call_in_it_is_decided(served):
    client = Client(served.port).initialize(version="2025-03-26")
    batch = [client.framed("tools/call", {"name": name}, id=name)[0] for name in ("s_echo", "nothing")]
    answers = client.http("POST", f'[{",".join(batch)},{{"jsonrpc":"2.0","method":"notifications/x"}}]').messages[0]
    assert [(answer["id"], "result" in answer) for answer in answers] == [("s_echo", True), ("nothing", False)]


def test_what_a_clients_revision_lacks_is_put_in_its_terms(served):
    link = {"type": "resource_link", "uri": "a://b", "name": "b"}
    raw = '"result":' + json.dumps({"content": [link]})
    oldest = Client(served.port).initialize(version="2024-11-05")
    assert json.loads(oldest.call("shared_echo", {"raw": raw}).text) == link
    assert served.client().call("shared_echo", {"raw": raw}).result["content"] == [link]

    page = {"mode": "url", "elicitationId": "1", "url": "https://example.com/sign-in", "message": "Sign in."}
    error = {"raw": '"error":' + json.dumps({"code": -32042, "message": "x", "data": {"elicitations": [page]}})}
    (request,) = served.client("modern").call("old_echo", error, meta=ELICITS).result["inputRequests"].values()
    assert request["params"] == page
    for era, server, code in (("modern", "legacy", -32602), ("legacy", "modern", -32002)):
        assert (
            served.client(era, path=f"/mcp/{server}").request("resources/read", {"uri": "test://none"}).error["code"]
            == code
        )


def test_an_endpoint_for_one_server_introduces_itself_as_that_server(served):
    own, everyone = served.client(path="/mcp/legacy").hello.result, served.client().hello.result
    assert (own["serverInfo"]["name"], own["instructions"]) == ("complete", "Ask for anything.")
    assert everyone["serverInfo"]["name"] == "sayso" and everyone["instructions"].count("Ask for anything.") == 3
    assert (
        served.client("modern", path="/mcp/sse").request("server/discover").result["instructions"]
        == "Ask for anything."
    )


def test_a_shared_server_is_not_asked_on_behalf_of_one_agent_soon_after_anothers_call(project):
    project.serve(scripted(more='share = "all"'))
    project.client(key=OTHER_KEY).call("s_echo")
    note = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x"}})
    reply = Client(project.port).initialize({"elicitation": {}}).call("s_act", {"ask": ELICIT, "print": [note]})
    assert len(reply.messages) == 1 and "error" in reply.facts


@pytest.mark.slow
def test_a_question_in_a_result_is_masked_and_decided_whatever_else_the_result_says(project):
    project.serve(
        scripted(more='env = { ERA = "modern", TOKEN = "secret-4711" }') + rule("no", "deny", tools="sampling:s")
    )

    def asking(request, **more):
        return {
            "raw": '"result":' + json.dumps({"resultType": "input_required", "inputRequests": {"k": request}, **more})
        }

    sampling = asking({"method": "sampling/createMessage", "params": {}}, isError=True)
    assert project.client("modern").call("s_echo", sampling).code == "DENIED"
    client = Client(project.port).initialize({"elicitation": {}})
    request = client.framed(
        "tools/call", {"name": "s_echo", "arguments": asking(ELICIT | {"params": {"message": "secret-4711"}})}
    )
    with closing(client.open("POST", *request)) as call:
        stream = notifications(call)
        assert next(stream)["params"] == {"message": "[masked]"}
        project.stop()
        answer = next(message for message in stream if "result" in message)
        assert answer["result"]["content"][0]["text"].startswith("OUTCOME_UNKNOWN")
