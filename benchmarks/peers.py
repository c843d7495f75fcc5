"""Sayso, with every protection on, beside two proxies that check and record nothing.

Exits 1 if a required ratio is missed, an answer is wrong, or Sayso's log lacks a call. Linux only.
"""

import argparse
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks.load import measure

HERE = Path(__file__).parent
BACKEND = [sys.executable, str(HERE / "backend.py")]
PEERS = {"stdio": "mcp-proxy==0.13.0", "http": "fastmcp==4.2.12"}
KEY = "benchmark-key-0123456789"


@dataclass(frozen=True)
class Case:
    server: str
    connections: int = 32
    size: int = 100
    share: str = "all"
    rules: int = 20
    required: float | None = None

    def __str__(self):
        return f"{self.server} | {self.connections} | {self.size:,} | {self.share} | {self.rules:,}"


CASES = (
    Case("stdio", required=1 / 3),
    Case("http", required=1 / 6),
    Case("stdio", connections=1),
    Case("http", connections=1),
    Case("stdio", size=65_536),
    Case("http", size=65_536),
    Case("stdio", share="session"),
    Case("http", share="session"),
    Case("stdio", rules=1000),
)


def config(case, port, upstream, tool="bench.echo"):
    server = f'url = "{upstream}"' if case.server == "http" else f"command = '{BACKEND[0]}'\nargs = ['{BACKEND[1]}']"
    naming = ("has(args.n) && args.n > 1000000000", "args.text.contains('forbidden')", "args.text.matches('^DROP ')")
    others = [(f"other.tool_{n}", f"args.amount > {n}") for n in range(case.rules - len(naming))]
    rules = "".join(
        f'[[rules]]\nname = "rule-{n}"\ntools = ["{tool}"]\nwhen = "{when}"\nthen = "deny"\n'
        for n, (tool, when) in enumerate([*((tool, when) for when in naming), *others])
    )
    return (
        f'listen = "127.0.0.1:{port}"\nstate_dir = "state"\n[agents.load]\nkey = "{KEY}"\n'
        f'[servers.bench]\n{server}\nprefix = ""\nshare = "{case.share}"\n'
        f'[tools."bench.echo"]\neffect = "write"\n{rules}'
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextmanager
def running(command, port):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env | {"FASTMCP_CHECK_FOR_UPDATES": "off"}, **quiet) as process:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                if process.poll() is not None:
                    sys.exit(f"it would not start: {' '.join(map(str, command))}")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.terminate()


def install(folder, requirement):
    environment = folder / requirement.partition("=")[0]
    if not (environment / "installed").exists():
        uv = [sys.executable, "-m", "uv", "-q"]
        subprocess.run([*uv, "venv", "--clear", "-p", sys.executable, environment], check=True)
        packages = (requirement, "uvloop", "httptools")
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "-p", environment, *packages], check=True)
        (environment / "installed").touch()
    return environment / "bin"


def compare(case, peer_bin, upstream, scratch, options):
    """The medians of the peer's measures and of Sayso's, taken in alternation."""
    folder, ours, theirs = Path(tempfile.mkdtemp(dir=scratch)), free_port(), free_port()
    (folder / "sayso.toml").write_text(config(case, ours, upstream))
    if case.server == "stdio":
        flags = ("--host", "127.0.0.1", "--port", str(theirs), "--log-level", "WARNING")
        peer = [peer_bin / "mcp-proxy", *flags, "--", *BACKEND]
    else:
        peer = [peer_bin / "python", HERE / "fastmcp_proxy.py", str(theirs), upstream]
    sayso = [sys.executable, "-m", "sayso_adapters", "serve", "--config", folder / "sayso.toml"]
    with running(peer, theirs) as peer_pid, running(sayso, ours) as sayso_pid:
        sides, load = ((peer_pid, theirs, None), (sayso_pid, ours, KEY)), (case.connections, case.size, options.seconds)
        rounds = [
            [uvloop.run(measure(pid, port, "/mcp", key, *load)) for pid, port, key in sides]
            for _ in range(options.rounds)
        ]
    check_log(folder, sum(own.calls for _, own in rounds))
    return medians(rounds)


def check_log(folder, made):
    with closing(sqlite3.connect(folder / "state" / "audit.db")) as db:
        (logged,) = db.execute("SELECT count(*) FROM calls WHERE status = 'ok'").fetchone()
    if logged != made:
        sys.exit(f"{made} calls were made, and the log has {logged}")
    for file in (folder / "state").glob("audit.*"):
        file.unlink()


def medians(rounds):
    return [
        {name: statistics.median(getattr(one, name) for one in side) for name in ("cpu_us", "median_ms", "rss_mb")}
        for side in zip(*rounds, strict=True)
    ]


def sync_ms(folder):
    times = []
    with open(folder / "sync", "wb", buffering=0) as file:
        for _ in range(200):
            file.write(bytes(4096))
            began = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def parser_for(description, cases):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(cases)), help="rows to run, from 0")
    parser.add_argument("--scratch", type=Path, default=Path.cwd(), help="where the log goes: use a real disk")
    return parser


def main():
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--peers", type=Path, help="keep the peers' environments in this folder")
    options = parser.parse_args()
    missed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".bench-", dir=options.scratch)))
        bins = {server: install((options.peers or scratch).absolute(), peer) for server, peer in PEERS.items()}
        stack.enter_context(running([*BACKEND, str(port := free_port())], port))
        print(f"fsync: {sync_ms(scratch):.2f} ms; each pair is the peer's figure, then Sayso's\n")
        print("| Server | Connections | Bytes | share | Rules | CPU µs a call | Ratio | Median ms | RSS MB |")
        print("|---" * 9 + "|")
        for case in (CASES[number] for number in options.cases):
            peer, own = compare(case, bins[case.server], f"http://127.0.0.1:{port}/mcp", scratch, options)
            ratio = own["cpu_us"] / peer["cpu_us"]
            missed |= ratio > (case.required or ratio)
            bound = f" (at most {case.required:.3f})" if case.required else ""
            print(
                f"| {case} | {peer['cpu_us']:,.0f} / {own['cpu_us']:,.0f} | {ratio:.3f}{bound} "
                f"| {peer['median_ms']:.2f} / {own['median_ms']:.2f} | {peer['rss_mb']:.0f} / {own['rss_mb']:.0f} |",
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
