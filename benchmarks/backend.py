"""An MCP server that costs almost nothing, whose tools echo: `backend.py PORT`, or `backend.py` for stdio."""

import os
import sys

import msgspec

MODERN = "2026-07-28"
ECHO = {
    "name": "echo",
    "description": "Returns its text.",
    "inputSchema": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "n": {"type": "integer", "minimum": 0}},
        "required": ["text"],
        "additionalProperties": False,
    },
}
LISTS = {
    "tools/list": {"tools": [ECHO, *(ECHO | {"name": f"echo_{n}"} for n in range(1, int(os.environ.get("TOOLS", 1))))]},
    "prompts/list": {"prompts": []},
    "resources/list": {"resources": []},
    "resources/templates/list": {"resourceTemplates": []},
    "server/discover": {"supportedVersions": [MODERN], "capabilities": {"tools": {}}},
}


def answer(data):
    message = msgspec.json.decode(data)
    if "id" not in message or "method" not in message:
        return None
    method, params = message["method"], message.get("params") or {}
    modern = "io.modelcontextprotocol/protocolVersion" in params.get("_meta", ())
    if method == "tools/call":
        result = {"content": [{"type": "text", "text": params["arguments"]["text"]}], "isError": False}
    elif method == "initialize":
        info = {"name": "backend", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    else:
        result = LISTS.get(method, {}) | ({"cacheScope": "public", "ttlMs": 60_000} if modern else {})
    result |= {"resultType": "complete"} if modern else {}
    return msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], "result": result})


def serve_stdio():
    rest = b""
    while data := os.read(0, 1 << 20):
        *lines, rest = (rest + data).split(b"\n")
        sys.stdout.buffer.writelines(reply + b"\n" for reply in map(answer, lines) if reply)
        sys.stdout.buffer.flush()


def serve_http(port):
    import uvloop
    from aiohttp import web

    async def post(request):
        reply = answer(await request.read())
        return web.Response(body=reply, content_type="application/json") if reply else web.Response(status=202)

    app = web.Application(client_max_size=64 << 20)
    app.router.add_post("/mcp", post)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else serve_stdio()
