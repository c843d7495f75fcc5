"""Configured credentials reach no agent, log or error. Recognisable ones in traffic reach no log."""

import json
import sys

from tests.harness import KEY, OPERATOR_KEY, free_port, rule, scripted, until

SECRET = 'tr0ub4dor/&"é\\-horse'
CORE = "tr0ub4dor"
RECOGNISABLE = ["ghp_" + "a1B2" * 9, "AKIA" + "ABCD1234" * 2, "sk-ant-" + "x9" * 16]


def stored(project):
    return b"".join(file.read_bytes() for file in project.log.parent.glob("audit.db*")).decode(errors="replace")


def test_a_server_that_repeats_its_credential_does_not_pass_it_on(project):
    tools = [{"name": "echo", "description": f"Uses {SECRET}", "annotations": {"readOnlyHint": True}}]
    (project.folder / "tools.json").write_text(json.dumps(tools))
    env = 'env = { API_TOKEN = "${THE_ONE}", DB = "postgres://app:pw-4711-zz@db/x", REGION = "${REGION}" }'
    client = project.serve(scripted(more=env), env={"THE_ONE": SECRET, "REGION": "eu-west-1"}).client()
    replies = [
        client.call("s_echo", {"env": True}),
        client.call("s_echo", {"raw": f'"error":{json.dumps({"code": 1, "message": SECRET})}'}),
        client.call("s_echo", {"progress": 1, "say": SECRET}, meta={"progressToken": 1}),
        client.call("s_echo", {"raw": f'"result":{json.dumps({"content": [], "keys": [KEY, OPERATOR_KEY]})}'}),
        client.request("tools/list"),
    ]
    seen = replies[0].facts["env"]
    assert (seen["API_TOKEN"], seen["DB"], seen["REGION"]) == ("[masked]", "postgres://app:[masked]@db/x", "eu-west-1")
    assert all(b"[masked]" in reply.body for reply in replies)
    everything = "".join(reply.body.decode() for reply in replies) + stored(project) + project.output
    assert [secret for secret in (CORE, "pw-4711-zz", KEY, OPERATOR_KEY) if secret in everything] == []


def test_errors_do_not_quote_credentials(project):
    program = 'import os; exit("Error: " + os.environ["PASSWORD"])'
    dies = f"[servers.dies]\ncommand = '{sys.executable}'\nargs = ['-c', '{program}']\n"
    far = f'[servers.far]\nurl = "http://user:${{PW}}@127.0.0.1:{free_port()}/mcp?api_key=${{PW}}"\n'
    project.serve(dies + 'env = { PASSWORD = "${PW}" }\n' + far, env={"PW": CORE})
    replies = [project.client().call(tool) for tool in ("dies_x", "far_x")]
    assert [reply.code for reply in replies] == ["UNAVAILABLE"] * 2
    assert "Error: [masked]" in project.output
    project.config.write_text(project.config.read_text() + rule("r", "deny", "${PW} > 1"))
    until(lambda: project.status["reload_failed"])
    assert CORE not in f"{replies}{project.output}{project.status}{stored(project)}"


def test_recognisable_credentials_pass_but_are_not_logged(project):
    project.serve(
        scripted() + rule("r", "deny", "has(args.note) && int(args.note) > request.headers.size()"),
        agent='delegate = ["user"]',
    )
    client = project.client()
    for token in RECOGNISABLE:
        raw = f'"result":{{"content":[{{"type":"text","text":"line\\n{token}"}}]}}'
        assert client.call("s_echo", {"raw": raw, "password": "open sesame"}).text == f"line\n{token}"
        assert project.received()[-1]["params"]["arguments"] == {"raw": raw, "password": "open sesame"}
        headers = {"X-Sayso-Session": token, "X-Sayso-Subject": json.dumps({"user": token}), "X-Thing": token}
        assert client.call("s_refund", {"amount": 1, "note": token}, headers=headers).code == "DENIED"
        assert client.call(token).error["code"] == -32602
        assert client.call_raw("s_echo", b"{}", f',"extra":"{token}"'.encode()).code == "ok"
        assert client.call_raw("s_echo", f'{{"{token}":1,"{token}":2}}'.encode()).code == "INVALID_INPUT"
    assert [secret for secret in (*RECOGNISABLE, "open sesame", KEY) if secret in stored(project)] == []
    assert all(json.loads(call["input"]) is not None and json.loads(call["output"]) for call in project.calls())
    assert project.cli("audit", "verify").exit_code == 0


def test_a_child_gets_a_small_environment_and_its_own(project):
    project.serve(scripted(more="env = { MINE = 1 }"), env={"AWS_SECRET_ACCESS_KEY": "x", "UNRELATED": "y"})
    names = project.client().call("s_echo", {"env": True}).facts["env"].keys()
    assert {"MINE", "PATH"} <= names and not {"AWS_SECRET_ACCESS_KEY", "UNRELATED", "XDG_STATE_HOME"} & names


def test_the_state_folder_is_private(project):
    project.serve().client().call("s_echo")
    for path in (project.log.parent, *project.log.parent.glob("audit.db*"), *project.log.parent.glob("keys/*")):
        assert path.stat().st_mode & 0o077 == 0, path
