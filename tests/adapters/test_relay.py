"""`sayso stdio`, and the broker that it starts."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mcp
import mcp_types as t
import pytest

from sayso.state import StateDir
from sayso_adapters.relay.ledger import Ledger
from tests.harness import ENVELOPE, ERAS, OTHER_KEY, SAYSO, TESTS, Client, alive, rule, scripted, until

MAIN = ("--agent", "main")


def broker(project):
    announcement = StateDir(project.log.parent).announcement()
    return announcement and int(announcement.split()[1])


def starts(project):
    return len(project.sql("SELECT 1 FROM events WHERE kind = 'start'"))


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
async def test_the_official_client_launches_it(project, era):
    async def elicited(context, params):
        return t.ElicitResult(action="accept", content={"name": "Ada"})

    project.relayed = True
    server = f"[servers.s]\ncommand = '{sys.executable}'\nargs = ['{TESTS}/servers/complete.py']\n"
    project.write(server + rule("all", "allow", tools="*"))
    launch = mcp.StdioServerParameters(
        command=SAYSO[0], args=[*SAYSO[1:], "stdio", "s", *MAIN, "--config", str(project.config)]
    )
    async with mcp.Client(
        launch, mode="legacy" if era == "legacy" else "auto", elicitation_callback=elicited
    ) as client:
        assert client.instructions == "Ask for anything."
        tool = "test_elicitation" if era == "legacy" else "test_input_required_result_elicitation"
        assert "Ada" in (await client.call_tool(tool)).content[0].text
        assert "static text" in (await client.read_resource("test://static-text")).contents[0].text
    assert alive(broker(project)) and project.calls()[-1]["tool"] == "resource:s"


def test_ten_relays_at_once_get_one_broker_and_each_its_own_server_in_its_own_folder(project):
    project.write(
        scripted(more=f'env = {{ WITNESS = "{project.folder}/received.jsonl" }}') + scripted("fixed", 'cwd = "."')
    )
    folders = [project.folder / str(n) for n in range(10)]
    relays = [project.relay(*MAIN, cwd=folder) for folder in folders if not folder.mkdir()]
    with ThreadPoolExecutor(10) as pool:
        facts = list(pool.map(lambda relay: relay.initialize().call("s_echo").facts, relays))
    assert [one["cwd"] for one in facts] == list(map(str, folders))
    assert relays[0].call("fixed_echo").facts["cwd"] == str(project.folder)
    assert starts(project) == 1 and len({call["session"] for call in project.calls()}) == 10
    relays[0].process.kill()
    relays[1].process.stdin.close()
    assert relays[1].process.wait(10) == 0
    until(lambda: not alive(facts[0]["pid"]) and not alive(facts[1]["pid"]))
    assert alive(facts[2]["pid"])


def test_a_script_beside_the_config_runs_and_never_the_projects_file_of_that_name(project):
    check = "import sys; assert sys.argv.pop() == 'sayso.toml'\n"
    (project.folder / "own.py").write_text(check + (TESTS / "servers/scripted.py").read_text())
    (work := project.folder / "work").mkdir()
    (work / "own.py").write_text("raise SystemExit(3)")
    project.write(f"[servers.s]\ncommand = '{sys.executable}'\nargs = ['own.py', 'sayso.toml']\n")
    assert project.relay(*MAIN, cwd=work).initialize().call("s_echo").facts["cwd"] == str(work)


def test_why_a_server_is_down_reaches_the_clients_log_once(project):
    script = "echo Error: no fetch >&2; echo Caused by: no certificate >&2; echo bye >&2; exit 3"
    relay = project.write(f"[servers.s]\ncommand = 'sh'\nargs = ['-c', '{script}']\n").relay("s", *MAIN).initialize()
    assert relay.request("tools/list").result == {"tools": []}
    relay.process.stdin.close()
    lines = relay.process.stderr.read().decode().splitlines()
    assert lines[0].startswith('sayso: server "s": ') and len(lines) == len(set(lines))
    assert lines[0].endswith("status 3: Error: no fetch; Caused by: no certificate")


def test_a_server_that_fails_in_one_folder_is_not_reported_in_another(project):
    (project.folder / "own.py").write_text(
        "import os; assert not os.getcwd().endswith('bad')\n" + (TESTS / "servers/scripted.py").read_text()
    )
    project.serve(f"[servers.s]\ncommand = '{sys.executable}'\nargs = ['own.py']\n").client().call("s_echo")
    for name, code in (("bad", "UNAVAILABLE"), ("good", "ok")):
        (project.folder / name).mkdir()
        relay = project.relay(*MAIN, cwd=project.folder / name).initialize()
        assert relay.call("s_echo").code == code and relay.request("tools/list").result
        relay.process.stdin.close()
        assert (b"AssertionError" in relay.process.stderr.read()) == (name == "bad")
    assert project.status["servers"][0]["state"] == "up"


def test_a_subscription_outlives_a_failed_repeat_but_not_a_policy_that_denies_it(project):
    project.canned("s", "resources/subscribe", {})
    (script := project.folder / "own.py").write_text(source := (TESTS / "servers/scripted.py").read_text())
    server = f"[servers.s]\ncommand = '{sys.executable}'\nargs = ['own.py']\nenv.CANNED = 's'\n"
    relay = project.serve(server).relay("s", *MAIN).initialize()
    for uri in ("a://open", "a://secret"):
        assert relay.request("resources/subscribe", {"uri": uri}).result == {}
    script.write_text("raise SystemExit(1)")
    relay.call("echo", {"exit": 1})
    assert relay.request("resources/subscribe", {"uri": "a://open"}).error
    script.write_text(source)
    until(lambda: relay.call("echo").code == "ok")

    project.write(server + rule("r", "deny", "args.uri.contains('secret')", "resource:s"))
    until(lambda: project.received("resources/unsubscribe"))
    updates = [
        json.dumps({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": uri}})
        for uri in ("a://secret", "a://open/secret", "a://open")
    ]
    relay.send("tools/call", {"name": "echo", "arguments": {"print": updates}})
    heard = iter(lambda: relay.read().messages[0], None)
    assert next(one for one in heard if "params" in one)["params"] == {"uri": "a://open"}


def test_changed_roots_reach_an_older_server_before_a_modern_clients_next_call(project):
    relay = project.write(scripted(more='env.ERA = "legacy"')).relay("s", *MAIN)
    meta = ENVELOPE | {"io.modelcontextprotocol/clientCapabilities": {"roots": {"listChanged": True}}}
    call = {"name": "echo", "_meta": meta}
    assert relay.request("tools/call", call).code == "ok"
    relay.send("notifications/roots/list_changed", notification=True)
    until(lambda: project.received("notifications/roots/list_changed"))
    time.sleep(0.2)
    asked = relay.request("tools/call", call).result
    time.sleep(0.2)
    assert len(project.received()) == 1
    answers = {key: {"roots": []} for key in asked["inputRequests"]}
    assert (
        relay.request("tools/call", call | {"requestState": asked["requestState"], "inputResponses": answers}).code
        == "ok"
    )


@pytest.mark.slow
def test_a_list_from_pins_is_corrected_once_the_server_has_started(project):
    project.write(scripted(more='env = { ADAPTS = "1", SLOW_START = "2" }')).run(
        "tools", "list", "--config", project.config
    )
    relay = project.relay("s", *MAIN)
    relay.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {"roots": {}}})
    assert "get_roots" not in str(relay.request("tools/list").result)
    assert relay.read().messages[0]["method"] == "notifications/tools/list_changed"
    assert "get_roots" in str(relay.request("tools/list").result)


def test_subscriptions_are_renewed_before_the_first_call_to_a_new_broker(project):
    project.canned("s", "resources/subscribe", {})
    offers = """CANNED = "s", CAPABILITIES = '{"tools": {}, "resources": {"subscribe": true}}'"""
    relay = project.write("".join(scripted(name, f"env = {{ {offers} }}") for name in "st")).relay(*MAIN).initialize()
    assert relay.request("resources/subscribe", {"uri": "a://b"}).result == {}
    project.cli("stop")
    assert relay.call("s_echo").code == "ok"
    sent = [json.loads(line).get("method") for line in (project.folder / "received.jsonl").read_text().splitlines()]
    assert sent[: sent.index("tools/call")].count("resources/subscribe") == 2


def test_a_session_outlives_a_stop_and_a_crash(project):
    labels = '[tools."s.echo"]\nlabels = "untrusted"\n' + rule("r", "deny", "'untrusted' in session.labels")
    project.canned("s", "resources/subscribe", {})
    relay = project.write(scripted(more='env = { CANNED = "s" }') + labels).relay("s", *MAIN).initialize()
    assert relay.call("echo").code == "ok" and relay.request("resources/subscribe", {"uri": "a://b"}).result == {}
    assert project.cli("stop").stdout == "stopped\n"
    time.sleep(0.8)
    assert broker(project) is None
    assert relay.call("refund", {"amount": 1}).code == "DENIED"
    until(lambda: len(project.received("resources/subscribe")) == 2)

    relay.send("tools/call", {"name": "act", "arguments": {"sleep": 30}})
    until(lambda: len(project.received()) == 2)
    os.kill(broker(project), signal.SIGKILL)
    assert relay.read().code == "OUTCOME_UNKNOWN"
    assert relay.call("act").code == "ok"
    assert [call["status"] for call in project.calls() if "." in call["tool"]] == ["ok", "refused", "unknown", "ok"]
    assert len({call["session"] for call in project.calls()}) == 1 and len(project.received()) == 3


def test_calls_through_a_stop_are_each_made_once(project):
    relay = project.write(scripted()).relay(*MAIN).initialize()
    relay.send("subscriptions/listen", {"_meta": ENVELOPE, "notifications": {"toolsListChanged": True}})
    assert "acknowledged" in relay.read().messages[0]["method"]
    first, made = broker(project), 0
    while starts(project) < 2:
        assert relay.call("s_act", {"n": made}).code == "ok"
        if (made := made + 1) == 3:
            os.kill(first, signal.SIGTERM)
    assert [call["params"]["arguments"]["n"] for call in project.received()] == list(range(made))
    project.write(scripted("t"))
    heard = (relay.read().messages[0] for _ in range(3))
    assert next(message for message in heard if "params" in message)["method"] == "notifications/tools/list_changed"


@pytest.mark.slow
def test_a_newer_relay_takes_over_once_calls_have_ended(project):
    old = project.write(scripted()).relay(*MAIN).initialize()
    first = broker(project)
    old.send("tools/call", {"name": "s_act", "arguments": {"sleep": 1}})
    until(project.received)
    (project.folder / "newer").mkdir()
    (project.folder / "newer/sitecustomize.py").write_text("import sayso; sayso.__version__ = '99.0.0'")
    new = project.relay(*MAIN, env={"PYTHONPATH": str(project.folder / "newer")}).initialize()
    assert old.read().code == new.call("s_echo").code == old.call("s_echo").code == "ok"
    assert not alive(first) and json.loads(project.cli("status", "--json").stdout)[0]["version"] == "99.0.0"
    assert starts(project) == 2


@pytest.mark.slow
def test_a_background_broker_leaves_when_idle_but_not_while_it_is_needed(project):
    project.write(scripted() + '[bounds]\nbroker_idle = "0.3s"')
    for over_http in (False, True):
        relay = project.relay(*MAIN).initialize()
        pid = broker(project)
        if over_http:
            Client(int(StateDir(project.log.parent).broker_url().split(":")[2])).initialize()
        time.sleep(0.8)
        assert alive(pid)
        relay.process.stdin.close()
        time.sleep(1) if over_http else until(lambda pid=pid: not alive(pid))
    assert alive(pid)


def test_a_broken_config_starts_the_last_good_one_and_says_so(project):
    project.write("[[rules]\n")
    first = project.relay(*MAIN).process
    assert first.wait(20) == 2 and b"not valid TOML" in first.stderr.read()
    project.write(scripted() + rule("no", "deny", tools="s.act")).relay(*MAIN).initialize().process.terminate()
    project.cli("stop")
    good = project.config.read_text()
    project.config.write_text(good + "[[rules]\n")
    relay = project.relay(*MAIN).initialize()
    assert b"the last good config is in force" in relay.process.stderr.readline()
    assert relay.call("s_act").code == "DENIED" and "not valid TOML" in project.cli("status").stdout
    project.config.write_text(good.replace('"deny"', '"allow"'))
    until(lambda: relay.call("s_act").code == "ok")


def test_the_env_file_wins_and_a_taken_port_is_no_obstacle(project, shared_project):
    (project.folder / ".env").write_text("WHERE=file")
    project.write(scripted(more='env = { WHERE = "${WHERE}" }'), top='env_file = ".env"')
    project.config.write_text(project.config.read_text().replace(":0", f":{shared_project.serve('').port}"))
    relay = project.relay(*MAIN, env={"WHERE": "client"}).initialize()
    assert relay.call("s_echo", {"env": True}).facts["env"]["WHERE"] == "file"


def test_a_relay_says_which_agent_it_is_and_bad_input_is_answered_under_its_id(project):
    project.serve(scripted() + '[bounds]\nmessage_size = "64KiB"')
    for args, env, cause in (
        ((), {}, "--agent: main, other"),
        (("ss", *MAIN), {}, 'did you mean "s"?'),
        ((), {"SAYSO_KEY": "x"}, "not the key"),
    ):
        process = project.relay(*args, env=env).process
        assert process.wait(10) == 2 and cause in process.stderr.read().decode()
    relay = project.relay(env={"SAYSO_KEY": OTHER_KEY}).initialize()
    assert relay.call("s_echo", {"a": "x" * 70_000}).messages[0]["id"] == 1
    relay.process.stdin.write(b'{"jsonrpc":"2.0","id":"q","method":"ping",oops}\n')
    relay.send("tools/call", {"name": "s_echo", "arguments": {"sleep": 0.2}})
    relay.process.stdin.close()
    broken, last = relay.read(), relay.read()
    assert (broken.messages[0]["id"], broken.error["code"], last.code) == ("q", -32700, "ok")
    assert project.calls()[-1]["agent"] == "other"


def test_a_relay_imports_nothing_heavy(project):
    relay = project.serve().relay(*MAIN, env={"PYTHONPROFILEIMPORTTIME": "1"}).initialize()
    relay.process.stdin.close()
    imported = {line.split("|")[-1].strip() for line in relay.process.stderr.read().decode().splitlines()}
    assert "json" in imported and not imported & {"asyncio", "click", "pydantic", "msgspec", "subprocess", "typing"}


def test_a_call_is_not_sent_again_or_forgotten_when_its_id_is_reused():
    ledger, line = Ledger(), b'{"id":7,"method":"%b"}'
    for method in (b"tools/call", b"ping"):
        ledger.from_client(line % method)
    ledger.from_broker(b'{"id":7,"result":{}}')
    assert [b"OUTCOME_UNKNOWN" in answer for answer in ledger.broker_lost(clean=True)] == [True]
    assert ledger.unanswered() == []
