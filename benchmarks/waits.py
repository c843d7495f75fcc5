"""How long a user waits: for a relay's first answer, and for a long list of tools. Exits 1 past a bound."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.peers import BACKEND, KEY, free_port, running

SAYSO = Path(sys.executable).with_name("sayso")
HELLO = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}}
SERVERS, TOOLS, ROUNDS = 20, 100, 30


def first_line(command):
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(json.dumps(HELLO).encode() + b"\n")
        process.stdin.flush()
        line, took = process.stdout.readline(), time.perf_counter() - began
    return took, line


def listing(port):
    connection, began = HTTPConnection("127.0.0.1", port), time.perf_counter()
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    connection.request("POST", "/mcp", message, {"Content-Type": "application/json", "X-Sayso-Key": KEY})
    body = connection.getresponse().read()
    return time.perf_counter() - began, body


def median_ms(measure, check):
    times, answers = zip(*(measure() for _ in range(ROUNDS)), strict=True)
    if not all(map(check, answers)):
        sys.exit(f"wrong answer: {answers[-1][:300]!r}")
    return statistics.median(times) * 1e3


def main():
    with tempfile.TemporaryDirectory() as folder:
        config, port = Path(folder, "sayso.toml"), free_port()
        server = f"command = '{BACKEND[0]}'\nargs = ['{BACKEND[1]}']\nenv.TOOLS = {TOOLS}\n"
        servers = "".join(f"[servers.s{n}]\n{server}" for n in range(SERVERS))
        config.write_text(f'listen = "127.0.0.1:{port}"\nstate_dir = "state"\n[agents.a]\nkey = "{KEY}"\n{servers}')
        with running([SAYSO, "serve", "--config", config], port):
            listing(port)
            time.sleep(3)
            bare = [sys.executable, "-c", "import json, socket; print(input())"]
            rows = [
                (
                    "Python starts, imports `json` and `socket`, and echoes a line",
                    median_ms(lambda: first_line(bare), bool),
                    None,
                ),
                (
                    "`sayso stdio` starts and gives its first answer, with the broker up",
                    median_ms(
                        lambda: first_line([SAYSO, "stdio", "--config", config]), lambda line: b"serverInfo" in line
                    ),
                    60,
                ),
                (
                    f"Listing {SERVERS * TOOLS:,} tools from {SERVERS} servers, once warm",
                    median_ms(
                        lambda: listing(port), lambda body: len(json.loads(body)["result"]["tools"]) == SERVERS * TOOLS
                    ),
                    50,
                ),
            ]
    print("| Wait | Median ms | Bound |\n|---|---|---|")
    for name, took, bound in rows:
        print(f"| {name} | {took:.1f} | {bound or ''} |")
    sys.exit(any(bound and took > bound for _, took, bound in rows))


if __name__ == "__main__":
    main()
