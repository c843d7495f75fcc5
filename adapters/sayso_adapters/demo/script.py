"""The demo's scenes. Everything that it prints comes from the calls and commands that it really makes."""

import asyncio
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import click

from sayso_adapters.cli.audit import audit
from sayso_adapters.cli.context import FAILED, Stop

_RULE = """\
[[rules]]
name = "payroll-is-private"
tools = ["notes.*"]
when = 'args.name.contains("payroll")'
then = "deny"
"""
_CONFIG = f"""\
listen = "127.0.0.1:0"
state_dir = "state"
contracts = ["contracts/refund_order.toml", "contracts/order_status-2.0.0.toml"]

[agents.assistant]
key = "${{DEMO_KEY}}"
delegate = ["tenant"]

[servers.notes]
command = "${{DEMO_PYTHON}}"
args = ["-m", "sayso_adapters.demo.notes"]
cwd = "notes"
share = "all"

{_RULE}reason = "Payroll is not for agents."
"""
_NOTES = {"todo.txt": "Ship on Friday.", "payroll.txt": "Salaries for January."}
_REFUND = {"order_id": "A-1001", "amount_cents": 500}
_SCENES: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("A read goes through.", "notes_read_note", {"name": "todo.txt"}),
    ("The rule refuses a call.", "notes_read_note", {"name": "payroll.txt"}),
    ("A destructive call waits for a person, with no rule needed.", "notes_delete_note", {"name": "todo.txt"}),
    ("A contract from examples/shop names what is wrong.", "refund_order", {"order_id": "A-1001", "amount_cents": "5"}),
    ("Its refund is confirmed by a read, and sent twice it runs once.", "refund_order", _REFUND),
    ("", "refund_order", _REFUND),
)
_NEXT = """\
For your own agent, write sayso.toml:  [servers.git]
                                       command = "uvx"
                                       args = ["mcp-server-git"]
run `sayso serve`, and give the agent http://127.0.0.1:7297/mcp, with the bearer
token that `sayso keys show --config sayso.toml` prints."""


def run() -> None:
    with TemporaryDirectory(prefix="sayso-demo-") as scratch:
        folder, key = Path(scratch), secrets.token_urlsafe(24)
        shutil.copytree(_shop(), folder, ignore=shutil.ignore_patterns("sayso.*", "shop.db*"), dirs_exist_ok=True)
        folder.chmod(0o700)
        (folder / "sayso.toml").write_text(_CONFIG)
        (folder / "notes").mkdir()
        for name, text in _NOTES.items():
            (folder / "notes" / name).write_text(text)
        click.secho("An MCP server of notes is behind Sayso, with one rule:", bold=True)
        click.echo(textwrap.indent(_RULE.split("\n", 2)[2], "  "), nl=False)
        with _broker(folder, key) as messages:
            asyncio.run(_play(messages, key))
        click.echo(f"  files afterwards: {', '.join(sorted(os.listdir(folder / 'notes')))}")
        for title, command in (("Every call is in the log", "list"), ("The log is a hash chain", "verify")):
            click.secho(f"{title}: sayso audit {command}", bold=True)
            if audit([command, "--db", str(folder / "state" / "audit.db")], standalone_mode=False):
                raise Stop("the demo's log does not verify", FAILED)
        click.echo(f"\n{_NEXT}")


def _shop() -> Path:
    """A wheel has the example beside this file, and a checkout at its top."""
    here = Path(__file__).parent
    return here / "shop" if (here / "shop").is_dir() else here.parents[2] / "examples" / "shop"


@contextmanager
def _broker(folder: Path, key: str) -> Iterator[IO[str]]:
    env = os.environ | {"DEMO_KEY": key, "DEMO_PYTHON": sys.executable, "OTEL_SDK_DISABLED": "true"}
    command = [sys.executable, "-m", "sayso_adapters", "serve", "--config", "sayso.toml"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield process.stderr
        finally:
            process.terminate()


async def _play(messages: IO[str], key: str) -> None:
    # Imported while the broker starts, since each takes about a second.
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    url, headers = _address(messages), {"Authorization": f"Bearer {key}", "X-Sayso-Subject": '{"tenant": "north"}'}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        for number, (title, tool, arguments) in enumerate(_SCENES, 1):
            result = await client.call_tool(tool, arguments)
            text = " ".join(block.text for block in result.content[:1] if block.type == "text")
            if evidence := (meta := result.meta or {}).get("sayso/evidence"):
                text += " (stored)" if meta.get("sayso/repeat") else f" (saw {json.dumps(evidence['observed'])})"
            if title:
                click.secho(f"{number}. {title}", bold=True)
                click.echo(f"  > {tool} {json.dumps(arguments)}")
            answer = f"  < {text.partition(' Nothing ran.')[0]}"
            click.secho(answer, fg="yellow" if result.is_error else "green")


def _address(messages: IO[str]) -> str:
    said = []
    for line in messages:
        if line.startswith("ready: "):
            return line.split()[1]
        said.append(line)
    raise Stop(f"the demo's broker did not start:\n{''.join(said)}", FAILED)
