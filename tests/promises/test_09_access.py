"""Every door needs a key. Keys stay in their place, foreign pages stay out, and no one sees another's sessions."""

import json

import pytest

from tests.harness import ERAS, KEY, OPERATOR_KEY, OTHER_KEY, Client, rule, scripted


@pytest.fixture(scope="module")
def served(shared_project):
    far = f'[servers.far]\nurl = "{shared_project.http_server()}"\nheaders = {{ X-Api-Key = "upstream-9f8e7d" }}\n'
    labels = '[tools."s.echo"]\nlabels = ["untrusted"]\n' + rule("r", "deny", "'untrusted' in session.labels", "s.act")
    return shared_project.serve(scripted() + far + labels, 'hosts = ["sayso.example"]', 'delegate = ["tenant"]')


@pytest.mark.parametrize("key", [None, "wrong", KEY[:-1], OPERATOR_KEY, "é"])
@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/mcp"), ("POST", "/mcp/s"), ("GET", "/mcp"), ("DELETE", "/mcp"), ("POST", "/mcp/nope")],
)
def test_the_door_needs_an_agents_key(served, key, method, path):
    client = Client(served.port, key=key)
    reply = client.http(method, client.framed("tools/call", {"name": "s_echo"})[0], path=path)
    assert (reply.status, reply.headers["www-authenticate"][:6]) == (401, "Bearer")


def test_a_key_may_travel_in_its_own_header(served):
    assert served.client(key="something-else", headers={"X-Sayso-Key": KEY}).call("s_echo").code == "ok"


@pytest.mark.parametrize(("key", "status"), [(None, 401), ("wrong", 401), (KEY, 403), (OPERATOR_KEY, 200)])
def test_only_the_operator_opens_admin(served, key, status):
    for method, path in (("GET", "/admin/status"), ("POST", "/admin/reload")):
        assert Client(served.port, key=key).http(method, path=path).status == status


@pytest.mark.parametrize("era", ERAS)
def test_an_agents_key_and_subject_do_not_go_upstream(served, era):
    client = served.client(era, headers={"X-Sayso-Key": KEY, "Cookie": "a=b"})
    assert (
        client.call("far_echo", meta={"sayso/subject": {"tenant": "acme"}, "sayso/session": "s", "x": 1}).code == "ok"
    )
    sent = served.received()[-1]
    assert sent["headers"]["X-Api-Key"] == "upstream-9f8e7d" and sent["params"]["_meta"]["x"] == 1
    assert not [word for word in (KEY, "acme", "a=b", "sayso/session") if word in json.dumps(sent)]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "http://127.0.0.1.evil.example:PORT"}, 403),
        ({"Host": "evil.example:PORT"}, 403),
        ({"Host": "evil.example:PORT", "Origin": "http://evil.example:PORT"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "evil.example@localhost"}, 403),
        ({"Host": "localhost:x"}, 403),
        ({"Host": ""}, 403),
        ({"Host": "localhost:PORT"}, 200),
        ({"Host": "[::1]:PORT", "Origin": "http://localhost:PORT"}, 200),
        ({"Host": "Sayso.example", "Origin": "https://sayso.example"}, 200),
    ],
)
def test_foreign_origins_and_hosts_are_refused(served, headers, status):
    headers = {name: value.replace("PORT", str(served.port)) for name, value in headers.items()}
    assert Client(served.port, "modern", headers=headers).request("tools/list").status == status
    assert Client(served.port, key=OPERATOR_KEY, headers=headers).http("GET", path="/admin/status").status == status


def test_another_agent_cannot_use_or_end_an_mcp_session(served):
    mine = served.client()
    theirs = Client(served.port, key=OTHER_KEY, headers={"Mcp-Session-Id": mine.headers["Mcp-Session-Id"]})
    assert [theirs.call("s_echo").status, theirs.http("GET").status, theirs.http("DELETE").status] == [404] * 3
    assert mine.call("s_echo").code == "ok"


@pytest.mark.parametrize("session", [{"X-Sayso-Session": "the-same"}, {}])
def test_agents_and_subjects_share_neither_labels_nor_servers(served, session):
    callers = [
        served.client("modern", headers=session | {"X-Sayso-Subject": '{"tenant": "a"}'}),
        served.client("modern", headers=session | {"X-Sayso-Subject": '{"tenant": "b"}'}),
        served.client("modern", headers=session, key=OTHER_KEY),
    ]
    first = callers[0].call("s_echo").facts["pid"]
    assert callers[0].call("s_act").code == "DENIED"
    assert len({first, *(caller.call("s_act").facts["pid"] for caller in callers[1:])}) == 3
    assert [call["subject"] for call in served.calls()[-3:]] == ['{"tenant":"a"}', '{"tenant":"b"}', None]


def test_an_agent_sets_only_the_subject_that_it_may_delegate(served):
    for key, subject in ((OTHER_KEY, {"tenant": "a"}), (KEY, {"tenant": "a", "role": "admin"})):
        assert served.client(key=key).call("s_echo", meta={"sayso/subject": subject}).code == "DENIED"
        assert served.calls()[-1]["status"] == "refused"


def test_anonymous_is_one_agent_on_this_machine_and_never_the_operator(project):
    project.serve(top='anonymous = "other"')
    assert project.client(key=None).call("s_echo").code == "ok"
    assert project.calls()[0]["agent"] == "other"
    assert Client(project.port, key="wrong").call("s_echo").status == 401
    assert Client(project.port, key=None, headers={"X-Forwarded-For": "192.0.2.1"}).call("s_echo").status == 401
    assert Client(project.port, key=None, headers={"Content-Type": "text/plain"}).call("s_echo").status == 415
    assert Client(project.port, key=None).http("GET", path="/admin/status").status == 401


def test_with_no_agents_there_is_one_with_a_generated_key(project):
    project.config.write_text(f'listen = "127.0.0.1:0"\nstate_dir = "state"\n{scripted()}')
    key = project.cli("keys", "show").stdout.strip()
    project.start()
    assert Client(project.port, key=None).call("s_echo").status == 401
    assert project.client(key=key).call("s_echo").code == "ok"
    assert project.calls()[0]["agent"] == "local" and key not in project.output
    assert "up" in project.cli("status").stdout
