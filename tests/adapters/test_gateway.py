"""Clients of both eras, with servers of both eras on both transports."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.harness import ERAS, MODERN, OTHER_KEY, alive, free_port, rule, scripted, until

SERVERS = [f"{transport}_{era}" for transport in ("stdio", "http") for era in (*ERAS, "both")]


@pytest.fixture(scope="module")
def served(shared_project):
    servers = ""
    for era in (*ERAS, "both"):
        servers += scripted(f"stdio_{era}", f'env = {{ ERA = "{era}" }}')
        servers += f'[servers.http_{era}]\nurl = "{shared_project.http_server({"ERA": era})}"\n'
    servers += scripted("fragile", 'env = { DIES_ON_PROBE = "1" }')
    servers += scripted("hasty", 'timeout = "0.4s"')
    servers += scripted("everyone", 'share = "all"\nprefix = ""') + scripted("each", 'share = "agent"')
    servers += f'[servers.moved]\nurl = "{shared_project.http_server()}/"\n'
    away = shared_project.http_server({"MOVED_TO": shared_project.http_server()})
    servers += f'[servers.away]\nurl = "{away}/"\n'
    return shared_project.serve(servers + rule("hidden", "deny", tools="each.refund"))


@pytest.mark.parametrize("server", [*SERVERS, "fragile", "moved"])
@pytest.mark.parametrize("era", ERAS)
def test_any_client_calls_any_server_and_gets_its_progress(served, era, server):
    for path, name in (("/mcp", f"{server}_echo"), (f"/mcp/{server}", "echo")):
        client = served.client(era, path=path)
        assert name in client.tools()
        reply = client.call(name, {"progress": 2}, meta={"progressToken": "mine"})
        assert [note["params"]["progressToken"] for note in reply.messages[:-1]] == ["mine"] * 2
        assert reply.code == "ok" and reply.result.get("resultType") == {"modern": "complete"}.get(era)
        assert served.calls()[-1]["tool"] == f"{server}.echo"


def test_a_server_of_both_eras_is_spoken_to_in_the_clients(served):
    for era in ERAS:
        served.client(era).call("http_both_echo")
        assert served.received()[-1]["headers"]["MCP-Protocol-Version"] == {"modern": MODERN}.get(era, "2025-11-25")


def test_an_endpoint_for_one_server_reaches_no_other(served):
    client = served.client(path="/mcp/each")
    assert set(client.tools()) == {"echo", "act", "delete_all"}
    assert [client.call(name).error["code"] for name in ("hasty_echo", "hasty.echo")] == [-32602] * 2
    assert client.call("refund", {"amount": 1}).code == "DENIED"
    assert client.http("POST", "{}", path="/mcp/nope").status == 404


def test_share_says_who_gets_the_same_process(served):
    clients = [served.client(), served.client(), served.client("modern"), served.client(key=OTHER_KEY)]
    for tool, processes in (("stdio_both_echo", 4), ("each_echo", 2), ("echo", 1)):
        first, second = ([client.call(tool).facts["pid"] for client in clients] for _ in range(2))
        assert first == second and len(set(first)) == processes


def test_clients_that_share_a_server_and_their_ids_each_get_their_own_answer(served):
    def call(n):
        raw = f'"result":{{"content":[{{"type":"text","text":"{n}"}}]}}'
        arguments = {"raw": raw, "progress": 1, "say": str(n), "sleep": n % 5 / 50}
        reply = served.client().call("echo", arguments, meta={"progressToken": 1}, id=1)
        return reply.messages[0]["params"]["message"], reply.text

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(call, range(40))) == [(str(n), str(n)) for n in range(40)]


def test_ending_a_session_ends_its_servers(served):
    client = served.client()
    facts = client.call("stdio_both_echo", {"spawn": True}).facts
    client.call("http_legacy_echo")
    before = len(served.received("DELETE"))
    assert client.http("DELETE").status == 200
    until(lambda: not alive(facts["pid"]) and not alive(facts["child"]) and len(served.received("DELETE")) > before)
    assert client.call("echo").status == 404


@pytest.mark.parametrize("era", ERAS)
def test_a_cancelled_call_is_cancelled_upstream_under_the_id_that_the_server_knows(served, era):
    client, before = served.client(era), len(served.received())
    request = client.framed("tools/call", {"name": "stdio_both_echo", "arguments": {"sleep": 20}}, id="mine")
    heard = len(served.received("notifications/cancelled"))
    with closing(client.open("POST", *request)) as connection:
        (sent,) = until(lambda: served.received()[before:])
        if era == "legacy":
            client.notify("notifications/cancelled", {"requestId": "mine"})
            assert connection.getresponse().read() == b""
    assert until(lambda: served.received("notifications/cancelled")[heard:])[0]["params"]["requestId"] == sent["id"]
    until(lambda: served.calls()[-1]["status"] == "cancelled")


def test_a_legacy_client_that_only_loses_its_connection_has_not_cancelled(served):
    client, before = served.client(), len(served.received())
    with closing(client.open("POST", *client.framed("tools/call", {"name": "echo", "arguments": {"sleep": 0.3}}))):
        until(lambda: served.received()[before:])
    until(lambda: served.calls()[-1]["status"] == "ok")


def test_a_timeout_bounds_silence_and_progress_renews_it(served):
    client = served.client()
    assert client.call("hasty_echo", {"progress": 6, "pause": 0.1}, meta={"progressToken": 1}).code == "ok"
    assert "did not answer within 0.4 s" in client.call("hasty_act", {"sleep": 5}).text
    assert [served.calls()[-1][column] for column in ("status", "fault")] == ["unknown", "upstream"]


def test_an_http_server_that_forgot_the_session_gets_a_new_one_and_the_call_once(served):
    client = served.client()
    client.call("http_legacy_act", {"forget": True})
    before = len(served.received())
    assert "was restarted" in client.call("http_legacy_act").result["content"][1]["text"]
    assert len(served.received()) == before + 1


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (401, "UNAVAILABLE"),
        (429, "UNAVAILABLE"),
        (500, "OUTCOME_UNKNOWN"),
        (202, "OUTCOME_UNKNOWN"),
        (400, "UNAVAILABLE"),
    ],
)
def test_an_http_status_tells_whether_the_call_may_have_run_and_it_is_not_sent_again(served, status, code):
    before = len(served.received())
    assert served.client().call("http_legacy_act", {"status": status}).code == code
    assert len(served.received()) == before + 1


def test_a_redirect_to_another_origin_is_not_followed(served):
    assert "HTTP 307" in served.client().call("away_echo").text


def test_the_longest_idle_process_makes_room_and_its_session_is_told(project):
    project.serve(scripted() + "[bounds]\nprocesses = 2")
    clients = [project.client() for _ in range(3)]
    pids = [client.call("s_echo").facts["pid"] for client in clients]
    assert [alive(pid) for pid in pids] == [False, True, True]
    assert "was restarted" in clients[0].call("s_echo").result["content"][1]["text"]


def test_a_server_that_comes_up_late_is_announced_to_both_eras(project):
    project.serve(f'[servers.s]\nurl = "http://127.0.0.1:{free_port()}/mcp"')
    legacy, modern = project.client(), project.client("modern")
    assert legacy.tools() == {}
    listen = modern.framed("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, id="sub")
    with closing(legacy.open("GET")) as old, closing(modern.open("POST", *listen)) as new:
        old, new = (
            (json.loads(line[5:]) for line in stream.getresponse() if line.startswith(b"data:"))
            for stream in (old, new)
        )
        assert next(new)["method"] == "notifications/subscriptions/acknowledged"
        project.write(scripted())
        assert next(old) == {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
        assert next(new)["params"] == {"_meta": {"io.modelcontextprotocol/subscriptionId": "sub"}}
    assert "s_echo" in legacy.tools()


def test_watch_mode_records_what_it_would_have_done(project):
    rules = rule("no", "deny", tools="s.act") + rule("trial", "deny", "args.amount > 1", more='mode = "watch"')
    project.serve(scripted() + rules, agent='mode = "watch"')
    watched, enforced = project.client(), project.client(key=OTHER_KEY)
    assert "s_act" in watched.tools() and "s_act" not in enforced.tools()
    calls = [(watched, "s_act"), (watched, "s_delete_all"), (enforced, "s_refund"), (enforced, "s_act")]
    assert [client.call(tool, {"amount": 2}).code for client, tool in calls] == ["ok", "ok", "ok", "DENIED"]
    would = [[r["name"] for r in json.loads(call["reasons"]) if r.get("watch")] for call in project.calls()]
    assert would == [["no"], ["bounded"], ["trial"], []]
    assert "allow (would deny)" in project.cli("audit", "list").stdout
    assert watched.call("s_act", meta={"sayso/subject": {"a": "b"}}).code == "DENIED"


def test_a_tools_own_error_about_a_session_is_passed_on_and_not_retried(served):
    before, error = len(served.received()), {"code": 1, "message": "Charged, but the yoga session is full"}
    for status in (400, 404):
        assert served.client().call("http_legacy_act", {"status": status, "error": error}).error == error
    assert len(served.received()) == before + 2


def test_a_write_that_its_client_gave_up_on_asks_when_it_is_repeated(served):
    client, before = served.client("modern"), len(served.received())
    with closing(client.open("POST", *client.framed("tools/call", {"name": "act", "arguments": {"sleep": 7}}))):
        until(lambda: served.received()[before:])
    until(lambda: served.calls()[-1]["output"] == '{"sent":true}')
    assert client.call("act", {"sleep": 7}).code == "APPROVAL_PENDING"


def test_a_reload_ends_a_server_before_it_starts_the_next_and_tells_its_session(project):
    client = project.serve(scripted(more='env = { STUBBORN = "1" }')).client()
    old = client.call("s_echo").facts["pid"]
    project.write(scripted())
    until(lambda: "reloaded" in project.output)
    assert "was restarted" in client.call("s_echo").result["content"][1]["text"]
    assert not alive(old)
