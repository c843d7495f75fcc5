"""What `sayso check` reads and writes."""

import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from sayso.catalog import Catalog
from sayso.config.load import load
from sayso.config.locate import find_config
from sayso.config.source import refuse_errors, shown
from sayso.rehearsal import Rehearsal, Rehearsed
from sayso_adapters.cli.context import Stop
from sayso_adapters.cli.definitions import looked_at, stored_pins
from sayso_adapters.cli.output import note
from sayso_adapters.mcp import wire
from sayso_policies.arguments import BadArguments, parse
from sayso_policies.values import Decision, Reason


class Checker:
    """A server that has no pins is asked for its tools when a call first names it. Nothing is kept."""

    def __init__(self, given: str | None) -> None:
        path = find_config(given, working_folder=True)
        note(f"config: {shown(path) if path else 'none, so the defaults apply'}")
        self.config = load(path, serving=False)
        self._pins = stored_pins(self.config) if path else {}
        self._asked: set[str] = set()
        self._rehearsal = Rehearsal(self.config, self._pins)
        refuse_errors(self._rehearsal.catalog.problems)

    def check(
        self, tool: str, input: bytes, agent: str | None, subject: dict[str, Any], session: str | None
    ) -> Rehearsed:
        if unseen := set(self._rehearsal.catalog.awaited(tool)) - self._asked:
            self._asked |= unseen
            self._pins = looked_at(self.config, self._pins, unseen, keep=False)
            self._rehearsal.learn(self._pins)
            refuse_errors(self._rehearsal.catalog.problems)
        return self._rehearsal.check(tool, input, agent, subject, session)

    @property
    def catalog(self) -> Catalog:
        return self._rehearsal.catalog

    def lines(self, file: str, agent: str | None, subject: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """One record for each line. A line that cannot be read is denied, and has an `error`."""
        limit = self.config.settings.bounds.message_size
        try:
            source = open(sys.stdin.fileno() if file == "-" else file, "rb")  # noqa: SIM115
            text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), errors="surrogateescape")
            with text:
                for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
                    if len(line) == limit and not line.endswith("\n"):
                        raise Stop(f"{file}:{number}: the line is longer than {limit:,} characters")
                    if line.strip():
                        yield self._line(line, agent, subject, f"{file}:{number}")
        except (OSError, UnicodeError) as error:
            raise Stop(f"{file}: cannot be read: {getattr(error, 'strerror', error)}") from None

    def _line(self, line: str, agent: str | None, subject: dict[str, Any], place: str) -> dict[str, Any]:
        try:
            data = line.encode(errors="surrogateescape")
            if (call := wire.members(data)) is None:
                raise ValueError("the line is not a JSON object")
            call = {key: value for key, value in call.items() if value != wire.NULL}
            if not (tool := wire.value(call.get("tool"), str)):
                raise ValueError('"tool" must be the name of a tool')
            if "agent" in call and not (agent := wire.value(call["agent"], str)):
                raise ValueError('"agent" must be the name of an agent')
            subject = parse(bytes(call["subject"])) if "subject" in call else subject
            session = bytes(call["session"]).decode() if "session" in call else None
            return as_record(self.check(tool, bytes(call.get("args", b"{}")), agent, subject, session).decision)
        except ValueError as error:
            denied = Decision.of([Reason("input", "line", "deny", str(error))])
            return as_record(denied) | {"error": f"{place}: {error}"}


def read_object(name: str, text: str) -> dict[str, Any]:
    try:
        return parse(os.fsencode(text))
    except BadArguments as error:
        raise Stop(f"""{name} must be a JSON object, such as '{{"path": "a.txt"}}': {error}""") from None


def as_record(decision: Decision) -> dict[str, Any]:
    return {
        "decision": decision.verdict,
        "risk": decision.risk,
        "findings": [finding.name for finding in decision.findings],
        "reasons": msgspec.to_builtins(decision.reasons),
        "loop": decision.loop,
    }
