"""Bad input gets a short message that names the cause, and everything else keeps working."""

import json
import socket
import sys

import pytest

from tests.harness import ENVELOPE, KEY, MODERN, scripted

PING = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
HEAD = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nX-Sayso-Key: %b\r\n" % KEY.encode()
WHOLE = HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(PING), PING)
LAST = WHOLE.replace(b"Host", b"Connection: close\r\nHost")


@pytest.fixture(scope="module")
def served(shared_project):
    broken = (
        '[servers.absent]\ncommand = "no-such-program"\n'
        f"[servers.dies]\ncommand = '{sys.executable}'\nargs = ['-c', 'import no_such_module']\n"
        + scripted("lacks", 'env = { TOKEN = "${NO_SUCH_VARIABLE}" }')
        + scripted("lost", 'cwd = "nowhere"')
    )
    return shared_project.serve(scripted() + broken + '[bounds]\nmessage_size = "1MiB"')


@pytest.fixture(autouse=True)
def still_working(served):
    yield
    assert served.client("modern").call("s_echo").code == "ok"


def talk(project, *parts):
    with socket.create_connection(("127.0.0.1", project.port), 10) as sock:
        for part in parts:
            sock.sendall(part)
        return b"".join(iter(lambda: sock.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0",', -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":NaN}}', -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":"\xff"}}', -32700, "not UTF-8"),
        (b"7", -32600, "Expected `object`"),
        (b"[" + PING + b"]", -32600, "batch"),
        (b'{"id":1,"method":"ping"}', -32600, '"jsonrpc"'),
        (b'{"jsonrpc":"2.0","id":1}', -32600, '"method" is missing'),
        (b'{"jsonrpc":"2.0","id":1,"method":5}', -32600, "method"),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600, '"id"'),
        (b'{"jsonrpc":"2.0","method":"tools/call","params":{"name":"s_act"}}', -32600, 'needs an "id"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":[]}', -32600, "params"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"_meta":1}}', -32602, "_meta"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call"}', -32602, '"name"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"x"}}', -32602, 'no tool "x"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"tasks/get"}', -32601, "tasks/get"),
        pytest.param(b'{"params":{"a":' + b"[" * 500_000, -32600, "nested", id="deep"),
    ],
)
def test_malformed_json_rpc(served, body, code, cause):
    error = served.client().http("POST", body).error
    assert error["code"] == code and cause in error["message"] and len(error["message"]) < 150


def test_limits_from_both_sides(served):
    client = served.client()

    def nested(levels):
        return client.call_raw("s_echo", b'{"a":%b%b}' % (b"[" * (levels - 3), b"]" * (levels - 3)))

    assert nested(128).code == "ok" and "more than 128 levels" in nested(129).error["message"]
    room = (1 << 20) - len(client.framed("tools/call", {"name": "s_echo", "arguments": {"a": ""}}, id=1)[0])
    assert client.call("s_echo", {"a": "x" * room}, id=1).code == "ok"
    for size in (room + 1, 20 << 20):
        reply = client.call("s_echo", {"a": "x" * size}, id=1)
        assert reply.status == 413 and "1,048,576 bytes" in reply.error["message"]
    assert client.http("POST", (b" " * 65536 for _ in range(40))).status == 413
    assert "larger than bounds.message_size" in client.call("s_echo", {"pad": 2 << 20}).text


def test_arguments_that_are_no_object_are_refused_and_logged(served):
    assert "must be a JSON object, not array" in served.client().call_raw("s_echo", b"[1]").text
    assert [served.calls()[-1][column] for column in ("status", "fault", "input")] == ["refused", "model", "[1]"]


@pytest.mark.parametrize(
    "headers", [{"X-Sayso-Subject": "acme"}, {"X-Sayso-Subject": '{"a":{}}'}, {"X-Sayso-Session": "x" * 300}]
)
def test_a_malformed_subject_or_session(served, headers):
    assert served.client().call("s_echo", headers=headers).status == 400


@pytest.mark.parametrize(
    ("meta", "headers", "code"),
    [
        ({}, {"Mcp-Name": "s_act"}, -32020),
        ({}, {"Mcp-Method": None}, -32020),
        ({}, {"MCP-Protocol-Version": "2025-11-25"}, -32020),
        ({"io.modelcontextprotocol/clientCapabilities": None}, {}, -32602),
        ({next(iter(ENVELOPE)): "2099-01-01"}, {"MCP-Protocol-Version": "2099-01-01"}, -32022),
    ],
)
def test_a_modern_request_must_agree_with_itself(served, meta, headers, code):
    reply = served.client("modern").call("s_echo", meta=meta, headers=headers)
    assert (reply.status, reply.error["code"]) == (400, code)
    assert code != -32022 or reply.error["data"]["supported"] == [MODERN]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ("absent", 'the command "no-such-program" was not found'),
        ("dies", "it exited with status 1"),
        ("lacks", "the variable NO_SUCH_VARIABLE is not set"),
        ("lost", "nowhere does not exist"),
    ],
)
def test_a_server_that_will_not_start_is_named_with_its_cause(served, server, cause):
    text = served.client().call(f"{server}_anything").text
    assert text.startswith("UNAVAILABLE") and cause in text
    assert any(f'server "{server}"' in line and cause in line for line in served.output.splitlines())
    assert cause in served.cli("status").stdout
    assert "No module named 'no_such_module'" in served.output


def test_rubbish_from_a_server_is_passed_over_and_a_broken_answer_fails_only_its_call(served):
    client = served.client()
    assert (
        client.call(
            "s_echo", {"print": ["Starting up...", "", '{"level":"info","id":3}', "[1]", '{"id":99,"result":{}}']}
        ).code
        == "ok"
    )
    for raw in ('"result":{"a":NaN}', '"result":5', '"neither":1'):
        assert client.call("s_echo", {"raw": raw}).code == "OUTCOME_UNKNOWN"


def test_a_taken_port_and_a_taken_state_folder(served, project):
    project.write().config.write_text(project.config.read_text().replace(":0", f":{served.port}"))
    for result, cause in (
        (project.run("serve"), "address already in use"),
        (served.run("serve"), "another broker is running"),
    ):
        assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP", 400),
        (HEAD + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (HEAD + b"Content-Length: -1\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        pytest.param(HEAD + b"X: " + b"x" * 70_000, 431, id="endless header"),
        (LAST.replace(b"Host: localhost\r\n", b"Host: localhost\r\nHost: evil.example\r\n"), 403),
        (LAST.replace(b"/mcp", b"/other"), 404),
        (LAST.replace(b"POST", b"PUT"), 405),
        (WHOLE.replace(b"HTTP/1.1", b"HTTP/1.0"), 200),
        (LAST.replace(b"Host", b"Connection: Upgrade\r\nUpgrade: h2c\r\nHost").replace(b"1.1", b"1.0"), 200),
        (
            HEAD
            + b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nHost: evil\r\n\r\n"
            % (len(PING), PING),
            200,
        ),
    ],
)
def test_http_of_every_quality(served, data, status):
    head, _, body = talk(served, data).partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status and json.loads(body)


def test_requests_in_a_pipeline_or_in_pieces_are_each_answered(served):
    assert talk(served, WHOLE * 500 + LAST).count(b'"result":{}') == 501
    assert talk(served, *(bytes([byte]) for byte in WHOLE + LAST)).count(b'"result":{}') == 2
    assert (
        talk(served, WHOLE.replace(b"Host", b"Connection: Upgrade\r\nUpgrade: h2c\r\nHost"), LAST).count(b'"result":{}')
        == 2
    )


def test_a_client_that_waits_to_be_asked_for_its_body_is_asked(served):
    with socket.create_connection(("127.0.0.1", served.port), 10) as sock:
        sock.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(PING))
        assert sock.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(PING)
        assert sock.recv(1000).endswith(b'"result":{}}')
