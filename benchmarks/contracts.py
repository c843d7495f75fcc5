"""A call to a Python contract, beside the same call relayed to a stdio server. Both are Sayso, with the same policy.

Exits 1 if a plain contract costs more CPU than the relayed call with its server, an answer is wrong, or the log lacks
a call.
"""

import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop

from benchmarks import peers
from benchmarks.load import Connection, measure

HANDLERS = """\
def plain(text, n):
    return {"text": text}

async def awaited(text, n):
    return {"text": text}
"""
CONTRACT = """\
name = "echo"
version = "1.0.0"
effect = "write"
handler = {{ python = "handlers:{function}" }}
input = {{ text = "string", n = "integer:0.." }}
output = {{ text = "string" }}
{more}
"""


class OverMcp(Connection):
    async def echo(self, arguments):
        _, result = await self.request("tools/call", {"name": "echo", "arguments": arguments})
        return result.get("structuredContent", {"text": result})["text"]


class OverHttp(Connection):
    async def echo(self, arguments):
        _, body = await self.send(self.head.replace(b"/mcp", b"/tools/echo", 1), msgspec.json.encode(arguments))
        return msgspec.json.decode(body).get("text", body)


@dataclass(frozen=True)
class Case:
    title: str
    connections: int = 32
    size: int = 100
    function: str = "plain"
    more: str = ""
    door: type = OverMcp
    required: bool = False


CASES = (
    Case("`def`", required=True),
    Case("`async def`", function="awaited", required=True),
    Case("`def`, at `POST /tools`", door=OverHttp, required=True),
    Case("`def`", connections=1),
    Case("`def`", size=65_536),
    Case("`def`, at `POST /tools`", size=65_536, door=OverHttp),
    Case("`def`, with an idempotency key", more='idempotency = ["n"]'),
    Case("`def`, with a sensitive field", more='sensitive = ["text"]'),
)


def compare(case, scratch, options):
    """The medians of the relayed call's measures and of the contract's, taken in alternation, and of their ratios."""
    folders, ports = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2)], [peers.free_port() for _ in range(2)]
    relayed = peers.Case("stdio")
    (folders[0] / "sayso.toml").write_text(peers.config(relayed, ports[0], None))
    policy = peers.config(relayed, ports[1], None, "echo")
    without_server = policy[: policy.index("[servers")] + policy[policy.index("[[rules]]") :]
    (folders[1] / "sayso.toml").write_text(f'contracts = ["echo.toml"]\n{without_server}')
    (folders[1] / "echo.toml").write_text(CONTRACT.format(function=case.function, more=case.more))
    (folders[1] / "handlers.py").write_text(HANDLERS)
    serve = [[sys.executable, "-m", "sayso_adapters", "serve", "--config", folder / "sayso.toml"] for folder in folders]
    with peers.running(serve[0], ports[0]) as first, peers.running(serve[1], ports[1]) as second:
        sides, load = (
            ((first, ports[0], Connection), (second, ports[1], case.door)),
            (case.connections, case.size, options.seconds),
        )
        rounds = [
            [uvloop.run(measure(pid, port, "/mcp", peers.KEY, *load, kind)) for pid, port, kind in sides]
            for _ in range(options.rounds)
        ]
    for folder, side in zip(folders, zip(*rounds, strict=True), strict=True):
        peers.check_log(folder, sum(one.calls for one in side))
    alone = statistics.median(own.cpu_us / relayed.cpu_us for relayed, own in rounds)
    whole = statistics.median(own.cpu_us / (relayed.cpu_us + relayed.backend_us) for relayed, own in rounds)
    return *peers.medians(rounds), alone, whole


def main():
    parser = peers.parser_for(__doc__, CASES)
    parser.set_defaults(rounds=15, seconds=0.6)  # The two are close, and a shared machine's speed drifts.
    options, missed = parser.parse_args(), False
    print("| Handler | Connections | Bytes | CPU µs a call | Ratio | With the server | Median ms |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.scratch) as scratch:
        for case in (CASES[number] for number in options.cases):
            relayed, own, alone, ratio = compare(case, scratch, options)
            missed |= case.required and ratio > 1
            cpu, waits = (
                f"{relayed[key]:{form}} / {own[key]:{form}}" for key, form in (("cpu_us", ",.0f"), ("median_ms", ".2f"))
            )
            cells = (
                case.title,
                case.connections,
                f"{case.size:,}",
                cpu,
                f"{alone:.2f}",
                f"{ratio:.2f}{' (at most 1)' * case.required}",
                waits,
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
