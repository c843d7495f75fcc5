"""`sayso audit`: reading the log. None of it needs a broker."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, config_path, json_option, state_of
from sayso_adapters.cli.output import coloured, counted, plain, print_json, print_json_line, shortened, table

if TYPE_CHECKING:
    from sayso_audit.reader import Reader, Row

_F = TypeVar("_F", bound=Callable[..., Any])
_JSON_COLUMNS = (
    "subject",
    "reasons",
    "input",
    "output",
    "facts",
    "extras",
    "given",
    "returned",
    "told",
    "evidence",
    "late_output",
)
_HEADERS = ("ID", "TIME (UTC)", "AGENT", "TOOL", "DECISION", "STATUS", "INPUT")


def _log_options(command: _F) -> _F:
    db = click.option("--db", type=Path, metavar="FILE", help="Read this log, such as a copy, with no config.")
    return config_option(db(json_option(command)))


def _reader(given: str | None, db: Path | None) -> "Reader":
    from sayso_audit.reader import Reader

    return Reader(db or state_of(config_path(given)).log)


@click.group()
def audit() -> None:
    """Read, query and verify the log."""


@audit.command("list")
@click.option("-n", "--limit", type=click.IntRange(0, 10**9), default=50, show_default=True, help="How many.")
@_log_options
def list_calls(limit: int, given: str | None, db: Path | None, as_json: bool) -> None:
    """List the latest calls, oldest first."""
    with _reader(given, db) as reader:
        calls = reader.latest_calls(limit)
    if as_json:
        print_json(map(_nested, calls))
    else:
        table(_HEADERS, map(_summary, calls))


@audit.command()
@click.argument("id")
@_log_options
def show(id: str, given: str | None, db: Path | None, as_json: bool) -> None:
    """Show one call in full. The start of its id is enough."""
    with _reader(given, db) as reader:
        calls = reader.calls_starting(id, 2)
        notes = reader.notes(calls[0]["id"]) if calls else {}
    if len(calls) != 1:
        raise Stop(f'{"several calls have" if calls else "no call has"} an id that starts with "{id}"', FAILED)
    if as_json:
        print_json([_nested(calls[0] | notes)])
        return
    for column, value in calls[0].items():
        if column == "reasons":
            for reason in json.loads(value):
                verdict = f"would {reason['verdict']}" if reason.get("watch") else reason["verdict"]
                click.echo(
                    plain(f'{"reason":12} {verdict}: {reason["source"]} "{reason["name"]}": {reason.get("text", "")}')
                )
        elif value is not None:
            click.echo(f"{column:12} {coloured(plain(value))}")
    for name, value in notes.items():
        click.echo(f"{name:12} {plain(value)}")


@audit.command()
@click.option(
    "-n", "--limit", type=click.IntRange(0, 10**9), default=10, show_default=True, help="How many to start with."
)
@click.option("--follow/--no-follow", "-f", default=True, help="Whether to wait for more.")
@_log_options
def tail(limit: int, follow: bool, given: str | None, db: Path | None, as_json: bool) -> None:
    """Print calls as they end, until interrupted. With --json, one object a line."""
    with _reader(given, db) as reader:
        seen = reader.before_last_outcomes(limit)
        while True:
            head = reader.head()
            for start in range(seen, head, 1000):
                for call in reader.calls_settled(start, min(start + 1000, head)):
                    if as_json:
                        print_json_line(_nested(call))
                    else:
                        click.echo("  ".join(coloured(plain(cell)) for cell in _summary(call)))
            if not follow:
                return
            seen = head
            try:
                time.sleep(0.2)
            except KeyboardInterrupt:
                return


@audit.command()
@click.argument("query")
@_log_options
def sql(query: str, given: str | None, db: Path | None, as_json: bool) -> None:
    """Run a read-only query. The view `calls` has a row for each call.

    \b
    sayso audit sql "SELECT tool, decision, count(*) FROM calls GROUP BY 1, 2"
    """
    with _reader(given, db) as reader:
        columns, rows = reader.sql(query)
    if as_json:
        names = [name if name not in columns[:n] else f"{name}:{n + 1}" for n, name in enumerate(columns)]
        print_json(dict(zip(names, row, strict=True)) for row in rows)
    elif columns:
        table(columns, rows, fit=False)


@audit.command()
@_log_options
def verify(given: str | None, db: Path | None, as_json: bool) -> None:
    """Check that no record was changed, removed or reordered."""
    from dataclasses import asdict

    from sayso_audit.verify import verify

    with _reader(given, db) as reader:
        report = verify(reader)
    if as_json:
        print_json([{"ok": report.problem is None, **asdict(report), "proved": None if report.problem else "chain"}])
    elif report.problem:
        click.echo(f"FAILED: {plain(report.problem)}")
    else:
        click.echo(
            f"verified {counted(report.events, 'event')} ({counted(report.calls, 'call')}): no edit, gap or reordering"
        )
        click.echo(f"head {report.head}")
        click.echo("not proved without a checkpoint kept elsewhere: that the tail was not cut, or the log rewritten")
    if report.problem:
        raise click.exceptions.Exit(FAILED)


def _summary(call: "Row") -> Sequence[object]:
    watched = {reason["verdict"] for reason in json.loads(call["reasons"]) if reason.get("watch")}
    would = next((verdict for verdict in ("deny", "ask") if verdict in watched), None)
    decision = f"allow (would {would})" if would and call["decision"] == "allow" else call["decision"]
    when = call["time"][:19].replace("T", " ")
    return call["id"], when, call["agent"], call["tool"], decision, call["status"], shortened(call["input"] or "", 100)


def _nested(call: "Row") -> "Row":
    """The columns that hold JSON, as JSON. A number that a double would round is given as a string."""
    from sayso_policies.arguments import decode

    return {key: decode(value) if key in _JSON_COLUMNS and value else value for key, value in call.items()}
