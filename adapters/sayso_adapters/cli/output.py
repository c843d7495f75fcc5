"""Printing. Text from agents, tools and files stays text: nothing in it can move the cursor or hide the rest."""

import json
import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from sayso.config.source import Problem

_COLOURS = {"allow": "green", "ok": "green", "up": "green", "ask": "yellow", "deny": "red", "down": "red"}


def plain(text: object) -> str:
    """One line, with control and invisible characters spelt out."""
    text = "" if text is None else str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def coloured(word: str) -> str:
    return click.style(word, fg=_COLOURS[word.strip()]) if word.strip() in _COLOURS else word


def note(text: object) -> None:
    """Anything that is not the command's data goes to standard error."""
    click.echo(plain_lines(str(text)), err=True)


def print_json(items: Iterable[Any]) -> None:
    click.echo(json.dumps(list(items), indent=2, default=_blob))


def print_json_line(item: Any) -> None:
    click.echo(json.dumps(item, default=_blob))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, fit: bool = True) -> None:
    """On a terminal the last column is cut to `fit` the screen."""
    lines = [[plain(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(headers) - 1)]
    room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)
    for number, (*cells, last) in enumerate(lines):
        last = shortened(last, max(room, 24)) if fit and sys.stdout.isatty() else last
        padded = [*(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)), last]
        text = "  ".join(map(coloured, padded)).rstrip()
        click.echo(text if number else click.style(text, bold=True))


def print_difference(lines: Iterable[str]) -> None:
    for line in lines:
        click.secho(plain(line), fg={"+": "green", "-": "red"}.get(line[0]))


def print_problems(problems: Iterable["Problem"], as_json: bool) -> None:
    if as_json:
        print_json({"file": p.file, "line": p.line, "severity": p.severity, "message": p.text} for p in problems)
    else:
        for problem in problems:
            click.echo(plain(problem))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


class Messages(logging.Handler):
    """Prints what the broker and its libraries report, masked once `mask` is set."""

    def __init__(self) -> None:
        super().__init__()
        self.mask: Callable[[str], str] = str
        logging.basicConfig(handlers=[self], level=logging.WARNING, format="%(message)s")
        logging.getLogger("sayso").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        # A library's traceback tells its user nothing. One of ours is a bug to report.
        text = self.format(record) if record.name in ("sayso", "asyncio") else record.getMessage()
        try:
            note(self.mask(text if record.exc_info else plain(text)))
        except OSError:
            return  # A closed terminal or a full disk must not fail the call that was being reported on.


def _blob(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
