import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness import alive, rule, scripted, until

LABELS = '[tools."s.echo"]\nlabels = ["untrusted"]\n' + rule("r", "deny", "'untrusted' in session.labels", "s.act")


def test_a_session_is_named_by_header_then_meta_then_conversation_then_connection(project):
    client, meta = project.serve().client(), {"sayso/session": "meta", "sessionId": "conversation"}
    client.call("s_echo", meta=meta, headers={"X-Sayso-Session": "header"})
    client.call("s_echo", meta=meta)
    client.call("s_echo", meta={"sessionId": "conversation"})
    client.call("s_echo")
    project.client("modern").call("s_echo")
    *named, implicit = [call["session"] for call in project.calls()]
    assert named == ["header", "meta", "conversation", client.headers["Mcp-Session-Id"].partition(".")[0]]
    assert implicit.startswith("implicit:")


def test_labels_outlive_memory_and_a_restart(project):
    project.serve(scripted() + LABELS + "[bounds]\nsessions = 2")
    labelled, implicit, clean = project.client(), project.client("modern"), project.client()
    for client in (labelled, implicit):
        assert [client.call(tool).code for tool in ("s_act", "s_echo", "s_act")] == ["ok", "ok", "DENIED"]
    assert project.client().call("s_act").code == clean.call("s_act").code == "ok"
    assert project.status["sessions"] == 2
    assert labelled.call("s_act").code == "DENIED"
    project.broker.kill()
    labelled.port = implicit.port = clean.port = project.start().port
    assert [client.call("s_act").code for client in (labelled, implicit, clean)] == ["DENIED", "DENIED", "ok"]
    notes = project.sql("SELECT notes FROM payloads WHERE notes LIKE '%deny%'")[-1]["notes"]
    assert '"facts":{"session.labels":["untrusted"]}' in notes


def test_idleness_ends_an_implicit_session_and_frees_a_named_ones_server(project):
    project.serve(scripted() + LABELS + '[bounds]\nsession_idle = "0.5s"')
    named, implicit, listening = project.client(), project.client("modern"), project.client()
    stream = listening.open("GET")
    assert stream.getresponse().status == 200 or stream.close()
    pids = [client.call("s_echo").facts["pid"] for client in (named, implicit, listening)]
    until(lambda: not alive(pids[0]) and not alive(pids[1]))
    assert (named.call("s_act").code, implicit.call("s_act").code) == ("DENIED", "ok")
    assert "has lost what it kept" in named.call("s_echo").result["content"][1]["text"]
    assert len(named.call("s_echo").result["content"]) == 1
    time.sleep(0.3)
    assert listening.call("s_echo").facts["pid"] == pids[2]


def test_calls_side_by_side_are_all_counted(project):
    client = project.serve(scripted() + rule("few", "deny", "session.calls >= 5", "s.*")).client()
    with ThreadPoolExecutor(20) as pool:
        codes = [reply.code for reply in pool.map(lambda _: client.call("s_echo", {"sleep": 0.1}), range(20))]
    assert codes.count("ok") == len(project.received()) == 5
