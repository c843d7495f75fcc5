"""A project folder with a real broker in it, and plain clients for that broker."""

import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from sayso.state import StateDir
from sayso_adapters.cli.root import sayso

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SAYSO = [sys.executable, "-m", "sayso_adapters"]
KEY, OTHER_KEY, OPERATOR_KEY = "key-of-main-7f3a91", "key-of-other-c2d845", "key-of-operator-55e0b7"
MODERN = "2026-07-28"
ENVELOPE = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
ERAS = ("legacy", "modern")


def scripted(name="s", more=""):
    return f"[servers.{name}]\ncommand = '{sys.executable}'\nargs = ['-S', '{TESTS}/servers/scripted.py']\n{more}\n"


def rule(name, then, when=None, tools="s.refund", more=""):
    condition = f"when = '''{when} '''\n" if when else ""
    return f'[[rules]]\nname = "{name}"\ntools = ["{tools}"]\n{condition}then = "{then}"\n{more}\n'


def until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


needs_node = pytest.mark.skipif(not (TESTS / "node/node_modules").exists(), reason="needs npm")

_node = shutil.which("node") and subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])
needs_node_22 = pytest.mark.skipif(needs_node.args[0] or int(_node or 0) < 22, reason="needs Node 22")


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def messages(self):
        if "event-stream" not in self.headers.get("content-type", ""):
            return [json.loads(self.body)]
        return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data:")]

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def result(self):
        return self.messages[-1]["result"]

    @property
    def error(self):
        return self.messages[-1]["error"]

    @property
    def text(self):
        return self.result["content"][0]["text"]

    @property
    def code(self):
        """The code of a refusal, or "ok"."""
        return self.text.partition(":")[0] if self.result.get("isError") else "ok"

    @property
    def facts(self):
        assert self.code == "ok", self.text
        return json.loads(self.text)


class Client:
    """Speaks MCP by hand, so that a test controls every byte."""

    def __init__(self, port, era="legacy", key=KEY, path="/mcp", headers=None):
        self.port, self.era, self.path, self.ids = port, era, path, itertools.count()
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self.headers |= ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})

    def initialize(self, capabilities=None, version="2025-11-25"):
        hello = {
            "protocolVersion": version,
            "capabilities": capabilities or {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        self.hello = self.request("initialize", hello)
        self.headers |= {"Mcp-Session-Id": self.hello.headers["mcp-session-id"], "MCP-Protocol-Version": version}
        assert self.notify("notifications/initialized").status == 202
        return self

    def open(self, method, body=None, headers=None, path=None):
        """Send a request, and leave its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        sent = {name: value for name, value in (self.headers | (headers or {})).items() if value is not None}
        connection.request(method, path or self.path, body, sent)
        return connection

    def http(self, method, body=None, headers=None, path=None):
        with closing(self.open(method, body, headers, path)) as connection:
            response = connection.getresponse()
            return Reply(response.status, {k.lower(): v for k, v in response.getheaders()}, response.read())

    def framed(self, method, params=None, id=None):
        params, headers = dict(params or {}), {}
        if self.era == "modern":
            params["_meta"] = ENVELOPE | params.get("_meta", {})
            headers = {
                "MCP-Protocol-Version": MODERN,
                "Mcp-Method": method,
                "Mcp-Name": params.get("name", params.get("uri")),
            }
        message = {"jsonrpc": "2.0", "id": next(self.ids) if id is None else id, "method": method, "params": params}
        return json.dumps(message), headers

    def request(self, method, params=None, headers=None, id=None):
        body, own = self.framed(method, params, id)
        return self.http("POST", body, own | (headers or {}))

    def notify(self, method, params=None):
        return self.http("POST", json.dumps({"jsonrpc": "2.0", "method": method, "params": params or {}}))

    def call(self, tool, arguments=None, meta=None, headers=None, id=None):
        params = {"name": tool, "arguments": arguments or {}} | ({"_meta": meta} if meta else {})
        return self.request("tools/call", params, headers, id)

    def call_raw(self, tool, arguments, more=b""):
        body, headers = self.framed("tools/call", {"name": tool, "arguments": "ARGUMENTS"})
        return self.http("POST", body.encode().replace(b'"ARGUMENTS"', arguments + more), headers)

    def post(self, tool, arguments=None, headers=None):
        """Call a contract at the HTTP door."""
        body = arguments if isinstance(arguments, bytes) else json.dumps(arguments or {})
        return self.http("POST", body, headers, f"/tools/{tool}")

    def tools(self):
        return {tool["name"]: tool for tool in self.request("tools/list").result["tools"]}


class Relay:
    """`sayso stdio`, spoken to by hand."""

    def __init__(self, process):
        self.process, self.ids = process, itertools.count()

    def send(self, method, params=None, notification=False):
        message = {"jsonrpc": "2.0", "method": method, "params": params or {}}
        self.process.stdin.write(
            json.dumps(message if notification else message | {"id": next(self.ids)}).encode() + b"\n"
        )
        self.process.stdin.flush()

    def read(self):
        return Reply(200, {}, self.process.stdout.readline())

    def request(self, method, params=None):
        self.send(method, params)
        while "method" in (reply := self.read()).messages[0]:
            pass
        return reply

    def initialize(self):
        self.hello = self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}})
        self.send("notifications/initialized", notification=True)
        return self

    def call(self, tool, arguments=None):
        return self.request("tools/call", {"name": tool, "arguments": arguments or {}})


class Project:
    def __init__(self, folder):
        self.folder, self.config, self.log = folder, folder / "sayso.toml", folder / "state/audit.db"
        self.processes, self.relayed = [], False

    def write(self, text="", top="", agent=""):
        """A config with two agents and an operator. `top` and `agent` add keys to the top level and to "main"."""
        self.config.write_text(
            f'listen = "127.0.0.1:0"\nstate_dir = "state"\noperator_key = "{OPERATOR_KEY}"\n{top}\n'
            f'[agents.main]\nkey = "{KEY}"\n{agent}\n[agents.other]\nkey = "{OTHER_KEY}"\n{text}'
        )
        return self

    def spawn(self, command, env=None, **options):
        process = subprocess.Popen(command, **{"cwd": self.folder, "env": os.environ | (env or {}), **options})
        self.processes.append(process)
        return process

    def start(self, env=None, wrapper=(), **options):
        with (self.folder / "output").open("w") as output:
            self.broker = self.spawn(
                [*wrapper, *SAYSO, "serve", "--config", self.config], env, stderr=output, **options
            )
        until(lambda: "ready: " in self.output or self.broker.poll() is not None, 30)
        assert "ready: " in self.output, self.output
        self.url = self.output.split("ready: ")[1].split()[0]
        self.port = int(self.url.split(":")[-1].removesuffix("/mcp"))
        return self

    def serve(self, text=None, top="", agent="", **options):
        return self.write(scripted() if text is None else text, top, agent).start(**options)

    def stop(self):
        self.broker.terminate()
        assert self.broker.wait(20) == 0, self.output

    def http_server(self, env=None):
        """Start the scripted server on HTTP, and return its address."""
        file = self.folder / f"port-{len(self.processes)}"
        self.spawn([sys.executable, "-S", TESTS / "servers/scripted.py", file], env, stderr=subprocess.DEVNULL)
        return f"http://127.0.0.1:{until(lambda: file.exists() and file.read_text().strip())}/mcp"

    def client(self, era="legacy", **options):
        client = Client(self.port, era, **options)
        return client.initialize() if era == "legacy" else client

    @asynccontextmanager
    async def official_client(self, era, path="", key=KEY, **options):
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as http,
            mcp.Client(
                streamable_http_client(self.url + path, http_client=http),
                mode="legacy" if era == "legacy" else "auto",
                **options,
            ) as client,
        ):
            yield client

    def relay(self, *args, command=SAYSO, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.relayed = True
        return Relay(self.spawn([*command, "stdio", *args, "--config", self.config], **pipes, **options))

    def canned(self, server, method, result, cursor=""):
        """What a scripted server with `CANNED = SERVER` in its environment answers."""
        (self.folder / f"{server}.{method.replace('/', '.')}.{cursor}").write_text(f'"result":{json.dumps(result)}')

    def admin(self, method="GET", action="status"):
        return Client(self.port, key=OPERATOR_KEY).http(method, path=f"/admin/{action}")

    @property
    def status(self):
        return json.loads(self.admin().body)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def cli(self, *args, input=None):
        result = CliRunner().invoke(sayso, [*args, "--config", str(self.config)], input, catch_exceptions=False)
        assert "Traceback" not in result.output
        return result

    def run(self, *args, **options):
        """A command in a process of its own."""
        result = subprocess.run([*SAYSO, *args], cwd=self.folder, capture_output=True, text=True, timeout=60, **options)
        assert "Traceback" not in result.stderr
        return result

    def login(self, server):
        browser = {"BROWSER": f"{sys.executable} {TESTS}/servers/browser.py %s"}
        return self.run("login", server, "--config", self.config, env=os.environ | browser)

    def sql(self, query, *parameters):
        with closing(sqlite3.connect(f"file:{self.log}?mode=ro", uri=True)) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(query, parameters)]

    def calls(self):
        return self.sql("SELECT * FROM calls ORDER BY id")

    def received(self, method="tools/call"):
        """What the scripted server says that it was sent."""
        file = self.folder / "received.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        return [message for message in map(json.loads, lines) if message.get("method") == method]

    def close(self):
        for process in reversed(self.processes):
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
        if self.relayed and (running := StateDir(self.log.parent).announcement()):  # A relay of ours started it.
            os.kill(pid := int(running.split()[1]), signal.SIGTERM)
            until(lambda: not alive(pid), 30)
        for file in (self.folder / "output", self.folder / "state/broker.log"):
            assert not file.exists() or "Traceback" not in file.read_text(), file.read_text()
