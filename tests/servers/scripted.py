"""An MCP server that does exactly what a test tells it to, and writes down all that it is sent.

It uses the standard library alone, so that it starts at once. `scripted.py` speaks stdio; `scripted.py PORT_FILE`
speaks Streamable HTTP. In its working folder, `tools.json` replaces its tools and `received.jsonl` is the witness.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

MODERN = "2026-07-28"
VERSION = "io.modelcontextprotocol/protocolVersion"
ERA = os.environ.get("ERA", "both")
WITNESS = os.open(os.environ.get("WITNESS", "received.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
CAPABILITIES = json.loads(os.environ.get("CAPABILITIES", '{"tools": {}}'))
READ, WRITE = {"readOnlyHint": True}, {"destructiveHint": False}
TOOLS = [
    {"name": "echo", "inputSchema": {"type": "object"}, "annotations": READ},
    {"name": "act", "inputSchema": {"type": "object"}, "annotations": WRITE},
    {"name": "delete_all", "inputSchema": {"type": "object"}},
    {
        "name": "refund",
        "annotations": WRITE,
        "inputSchema": {
            "type": "object",
            "properties": {"amount": {"type": "number"}, "note": {"type": "string"}, "force": {"type": "boolean"}},
            "required": ["amount"],
        },
    },
]
calls, answers, declared = 0, {}, {}


def tools():
    if os.path.exists("tools.json"):
        with open("tools.json") as file:
            return file.read()
    return json.dumps(TOOLS)


def call(params, send):
    """Every tool behaves alike: its arguments say what to do."""
    global calls
    calls += 1
    args = params.get("arguments") or {}
    for step in range(args.get("progress", 0)):
        note = {"progressToken": params["_meta"]["progressToken"], "progress": step + 1, "message": args.get("say", "")}
        send(json.dumps({"jsonrpc": "2.0", "method": "notifications/progress", "params": note}))
        time.sleep(args.get("pause", 0))
    time.sleep(args.get("sleep", 0))
    for line in args.get("print", ()):
        send(line)
    if args.get("flood"):
        sys.stderr.write("noise\n" * args["flood"])
    if "ask" in args:
        answers[id := f"q{calls}"] = queue.Queue()
        send(json.dumps({"jsonrpc": "2.0", "id": id, **args["ask"]}))
        return '"result":' + json.dumps({"content": [{"type": "text", "text": json.dumps(answers[id].get())}]})
    if "exit" in args:
        print("Error: out of cheese", file=sys.stderr, flush=True)
        os._exit(args["exit"])
    if "raw" in args:
        return args["raw"]
    facts = {"pid": os.getpid(), "calls": calls, "cwd": os.getcwd(), "pad": "x" * args.get("pad", 0)}
    if args.get("env"):
        facts["env"] = dict(os.environ)
    if args.get("spawn"):
        facts["child"] = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid
    return '"result":' + json.dumps({"content": [{"type": "text", "text": json.dumps(facts)}]})


def answer(message, send):
    method, params = message["method"], message.get("params") or {}
    modern = VERSION in (params.get("_meta") or {})
    if (ERA == "legacy" and method == "server/discover") or (ERA == "modern" and not modern):
        body = '"error":{"code":-32601,"message":"not in this era"}'
    elif method == "initialize":
        declared.update(params["capabilities"] if os.environ.get("ADAPTS") else {})
        hello = {"protocolVersion": os.environ.get("REVISION", params["protocolVersion"]), "capabilities": CAPABILITIES}
        body = '"result":' + json.dumps(hello | {"serverInfo": {"name": "scripted", "version": "1"}})
    elif method == "server/discover":
        body = '"result":' + json.dumps({"supportedVersions": [MODERN], "capabilities": CAPABILITIES})
    elif method == os.environ.get("HANGS_ON"):
        return
    elif os.path.exists(canned := f"{os.environ.get('CANNED')}.{method.replace('/', '.')}.{params.get('cursor', '')}"):
        with open(canned) as file:
            body = file.read()
    elif method == "tools/list" and "roots" in declared:
        body = '"result":' + json.dumps({"tools": [*TOOLS, {"name": "get_roots", "inputSchema": {"type": "object"}}]})
    elif method == "tools/list":
        time.sleep(float(os.environ.get("SLOW_LIST", 0)))
        body = f'"result":{{"tools":{tools()}}}'
    elif method == "tools/call":
        body = call(params, send)
    else:
        body = '"error":{"code":-32601,"message":"no such method"}'
    if modern and body.startswith('"result":{') and "resultType" not in body:
        body = body.replace("{", '{"resultType":"complete",', 1)
    send(f'{{"jsonrpc":"2.0","id":{json.dumps(message["id"])},{body}}}')


def serve_stdio():
    lock = threading.Lock()

    def send(text):
        with lock:
            sys.stdout.buffer.write(text.encode(errors="surrogateescape") + b"\n")
            sys.stdout.buffer.flush()

    for line in sys.stdin.buffer:
        os.write(WITNESS, line)
        message = json.loads(line, parse_int=lambda digits: int(digits[:18]))
        if os.environ.get("DIES_ON_PROBE") and message.get("method") == "server/discover":
            os._exit(1)
        if message.get("method") == "notifications/roots/list_changed":
            answers["roots"] = queue.Queue()
            send('{"jsonrpc":"2.0","id":"roots","method":"roots/list"}')
        if "method" not in message:
            answers[message["id"]].put(message)
        elif "id" in message:
            threading.Thread(target=answer, args=(message, send), daemon=True).start()
    if os.environ.get("STUBBORN"):
        time.sleep(60)


def serve_http(port_file):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    sessions = set()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()

        def do_DELETE(self):
            os.write(WITNESS, b'{"method":"DELETE"}\n')
            self.reply(200)

        def do_GET(self):
            self.reply(405)

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            args = (message.get("params") or {}).get("arguments") or {}
            session = self.headers.get("Mcp-Session-Id")
            if self.path != "/mcp":
                return self.reply(307, Location=os.environ.get("MOVED_TO", "/mcp"))
            if session and session not in sessions:
                return self.reply(404)
            os.write(WITNESS, json.dumps(message | {"headers": dict(self.headers)}).encode() + b"\n")
            if args.get("forget"):
                sessions.clear()
            if "error" in args:
                self.reply(args["status"], Content_Type="application/json")
                return self.wfile.write(
                    json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": args["error"]}).encode()
                )
            if "id" not in message or "method" not in message or "status" in args:
                return self.reply(args.get("status", 202))
            fresh = {"Mcp_Session_Id": os.urandom(8).hex()} if message["method"] == "initialize" else {}
            sessions.update(fresh.values())
            self.reply(200, Content_Type="text/event-stream", **fresh)
            return answer(message, lambda text: self.wfile.write(f"data: {text}\r\n\r\n".encode()))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    with open(port_file, "w") as file:
        file.write(f"{server.server_port}\n")
    server.serve_forever()


if __name__ == "__main__":
    if os.environ.get("STUBBORN"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(float(os.environ.get("SLOW_START", 0)))
    serve_http(sys.argv[1]) if sys.argv[1:] else serve_stdio()
