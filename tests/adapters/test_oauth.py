"""Signing in to a server. The conformance suite covers discovery and registration; this covers what follows."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest


class Provider(BaseHTTPRequestHandler):
    """An authorization server, and an MCP server that takes only its newest token. Refresh tokens work once."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        base, query = self.server.url, dict(parse_qsl(urlsplit(self.path).query))
        if "protected-resource" in self.path:
            return self.reply(200, {"resource": f"{base}/mcp", "authorization_servers": [base]})
        if "authorization-server" in self.path:
            endpoints = {f"{name}_endpoint": f"{base}/{name}" for name in ("authorization", "token", "registration")}
            return self.reply(200, {"issuer": base, "code_challenge_methods_supported": ["S256"], **endpoints})
        if self.path.startswith("/authorization"):
            return self.reply(
                302, Location=f"{query['redirect_uri']}?{urlencode({'code': 'c', 'state': query['state']})}"
            )
        return self.reply(405)

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/registration":
            return self.reply(201, json.loads(body) | {"client_id": "sayso"})
        if self.path == "/token":
            form = dict(parse_qsl(body))
            server.grants.append(form["grant_type"])
            if form["grant_type"] == "refresh_token" and form["refresh_token"] != server.refresh:
                return self.reply(400, {"error": "invalid_grant"})
            time.sleep(0.2)
            server.access, server.refresh = (f"{kind}.{len(server.grants)}.opaque" for kind in ("access", "refresh"))
            return self.reply(
                200, {"access_token": server.access, "refresh_token": server.refresh, "token_type": "Bearer"}
            )
        if self.headers.get("Authorization") != f"Bearer {server.access}":
            return self.reply(401, WWW_Authenticate="Bearer")
        message = json.loads(body)
        results = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": "get_me"}]},
            "tools/call": {"content": [{"type": "text", "text": f"You are {server.access}"}]},
        }
        return self.reply(
            200, {"jsonrpc": "2.0", "id": message.get("id"), "result": results.get(message["method"], {})}
        )


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.url, server.access, server.refresh, server.grants = (
            f"http://127.0.0.1:{server.server_port}",
            "none",
            "none",
            [],
        )
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_tokens_are_kept_privately_and_refreshed_once_for_all_callers(project, provider):
    project.serve(f'[servers.s]\nurl = "{provider.url}/mcp"')
    assert "`sayso login s`" in project.client().call("s_get_me").text
    assert project.login("s").stdout == 'signed in to "s"\n'
    clients = [project.client() for _ in range(5)]
    assert {client.call("s_get_me").text for client in clients} == {"You are [masked]"}

    provider.access = "expired"
    with ThreadPoolExecutor(5) as pool:
        assert {reply.text for reply in pool.map(lambda client: client.call("s_get_me"), clients)} == {
            "You are [masked]"
        }
    assert provider.grants == ["authorization_code", "refresh_token"]
    project.stop()
    assert project.start().client().call("s_get_me").code == "ok"
    for file in project.log.parent.rglob("*"):
        if file.is_file() and b".opaque" in file.read_bytes():
            assert "oauth" in file.parts and file.stat().st_mode & 0o077 == 0

    provider.access = provider.refresh = "revoked"
    assert "`sayso login s`" in project.client().call("s_get_me").text
    assert "opaque" not in project.output


def test_login_names_what_stands_in_its_way(project):
    project.write(
        '[servers.s]\nurl = "http://127.0.0.1:1/mcp"\n'
        '[servers.k]\nurl = "http://127.0.0.1:1"\nheaders.Authorization = "x"'
    )
    for server, cause in (("s", "could not reach"), ("k", "has an Authorization header"), ("ss", 'did you mean "s"?')):
        assert cause in project.cli("login", server).stderr
