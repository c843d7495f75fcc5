"""Queries on the log. They open the file read-only, keep their transactions short, and need no broker."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from sayso_audit.schema import STRETCH, VIEWS, LogError, check_format

Row = dict[str, Any]

_STRETCHES_AT_ONCE = 32
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info"}
_IN_BODIES = ("code", "handler_hash", "runs_as", "repeats")
_IN_NOTES = ("facts", "extras", "given", "mismatch", "returned", "told", "evidence", "attempts")
_LAST = "\U0010ffff"


class Reader:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise LogError(f"there is no log at {path}")
        # SQLite wants to create its side files, which an archived log on read-only storage does not allow.
        archived = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
        try:
            self._db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable={archived:d}", uri=True)
            check_format(self._db)
        except (sqlite3.Error, LogError) as error:
            raise LogError(f"cannot read {path}: {error}") from None
        self._db.text_factory = lambda data: data.decode(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def rows(self, query: str, *parameters: object) -> list[Any]:
        return self._fetch(query, parameters)[1]

    def records(self, query: str, *parameters: object) -> list[Row]:
        columns, rows = self._fetch(query, parameters)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def sql(self, query: str) -> tuple[list[str], list[Any]]:
        """The columns and rows of a user's query, which can neither write nor attach another file."""
        for name in VIEWS.keys() - {name for (name,) in self.rows("SELECT name FROM sqlite_master")}:
            self.rows(VIEWS[name].replace("VIEW", "TEMP VIEW IF NOT EXISTS", 1))
        self._db.set_authorizer(_only_reads)
        try:
            return self._fetch(query, ())
        except LogError as error:
            refused = any(words in str(error) for words in ("authoriz", "readonly", "cannot modify"))
            raise LogError("the log is read-only: only SELECT is allowed" if refused else str(error)) from None
        finally:
            self._db.set_authorizer(None)

    def head(self) -> int:
        return int(self.rows("SELECT coalesce(max(seq), 0) FROM events")[0][0])

    def latest_calls(self, limit: int) -> list[Row]:
        """The newest calls, oldest first."""
        return self.records("SELECT * FROM calls ORDER BY id DESC LIMIT ?", limit)[::-1]

    def calls_starting(self, prefix: str, limit: int) -> list[Row]:
        return self.records("SELECT * FROM calls WHERE id >= ? AND id < ? LIMIT ?", prefix, prefix + _LAST, limit)

    def notes(self, call: str) -> Row:
        """What the log has of a call beyond its row in `calls`."""
        columns = [f"json_extract(body, '$.{name}') AS {name}" for name in _IN_BODIES]
        columns += [f"json_extract(notes, '$.{name}') AS {name}" for name in _IN_NOTES]
        found = self.records(
            f"SELECT {', '.join(columns)}, iif(kind = 'late', json_extract(body, '$.status'), NULL) AS late_status, "
            "iif(kind = 'late', content, NULL) AS late_output "
            "FROM events LEFT JOIN payloads USING (seq) WHERE call = ? ORDER BY seq",
            call,
        )
        notes: Row = {}
        for name, value in (item for row in found for item in row.items() if item[1]):
            notes.setdefault(name, value)
        return notes

    def is_open(self, call: str) -> bool:
        return not self.rows("SELECT 1 FROM events WHERE call = ? AND kind = 'outcome'", call)

    def valid_inputs(self, tools: Sequence[str]) -> Iterator[tuple[Row, bytes]]:
        """The intent and input of each of the agents' own calls to these contracts that fitted its version."""
        query = (
            "SELECT body, CAST(content AS BLOB) FROM events JOIN payloads USING (seq) WHERE seq > ? AND seq <= ? AND "
            "kind = 'intent' AND json_extract(body, '$.tool') IN (SELECT value FROM json_each(?))"
        )
        for start in range(0, self.head(), STRETCH):
            for body, input in self.rows(query, start, start + STRETCH, json.dumps(tools)):
                intent = json.loads(body)
                if (
                    "version" in intent
                    and "parent" not in intent
                    and all(reason["source"] != "contract" for reason in intent["reasons"])
                ):
                    yield intent, input

    def before_last_outcomes(self, count: int) -> int:
        """The position in the chain after which the last `count` outcomes lie."""
        rows = self.rows("SELECT seq FROM events WHERE kind = 'outcome' ORDER BY seq DESC LIMIT 1 OFFSET ?", count)
        return int(rows[0][0]) if rows else 0

    def calls_settled(self, after: int, until: int) -> list[Row]:
        """The calls whose outcomes lie in a stretch of the chain."""
        return self.records(
            "SELECT calls.* FROM events CROSS JOIN calls ON calls.id = events.call "
            "WHERE events.seq > ? AND events.seq <= ? AND events.kind = 'outcome' ORDER BY events.seq",
            after,
            until,
        )

    def open_calls(self) -> list[tuple[str, Row]]:
        """The intents that the last broker left without an outcome. Each start settles those before it."""
        marks = (
            "SELECT seq, kind FROM events WHERE call IS NULL AND kind IN ('start', 'stop') ORDER BY seq DESC LIMIT 1"
        )
        seq, kind = next(iter(self.rows(marks)), (0, "start"))
        if kind == "stop":
            return []
        rows = self.rows(
            "SELECT call, body FROM events AS intent WHERE seq > ? AND kind = 'intent' AND NOT EXISTS "
            "(SELECT 1 FROM events WHERE call = intent.call AND seq > intent.seq AND kind = 'outcome')",
            seq,
        )
        return [(call, json.loads(body)) for call, body in rows]

    def session_intents(self, session: str, until: int) -> Iterator[tuple[str, Row]]:
        """The time and body of a session's intents, newest first."""
        query = (
            "SELECT seq, time, body FROM json_each(?) AS stretch CROSS JOIN events INDEXED BY events_by_session "
            f"WHERE seq / {STRETCH} = stretch.value AND session = ? AND +seq <= ?"
        )
        stretches = range(until // STRETCH, -1, -1)
        for start in range(0, len(stretches), _STRETCHES_AT_ONCE):
            rows = self.rows(query, json.dumps(list(stretches[start : start + _STRETCHES_AT_ONCE])), session, until)
            yield from ((time, json.loads(body)) for _, time, body in sorted(rows, reverse=True))

    def state(self, prefix: str) -> dict[str, str]:
        """The state under a prefix, by the rest of each key."""
        rows = self.rows("SELECT key, value FROM state WHERE key >= ? AND key < ?", prefix, prefix + _LAST)
        return {key.removeprefix(prefix): value for key, value in rows}

    def value(self, key: str) -> str | None:
        return next((str(value) for (value,) in self.rows("SELECT value FROM state WHERE key = ?", key)), None)

    def values_ending(self, prefix: str, end: str) -> list[tuple[str, str]]:
        query = "SELECT key, value FROM state WHERE key >= ? AND key < ? AND substr(value, ?) = ?"
        return self.rows(query, prefix, prefix + _LAST, -len(end), end)

    def document(self, hash: str) -> bytes:
        for (text,) in self.rows("SELECT CAST(text AS BLOB) FROM documents WHERE hash = ?", hash):
            return bytes(text)
        raise LogError(f"the log has lost the document {hash}")

    def _fetch(self, query: str, parameters: Sequence[object]) -> tuple[list[str], list[Any]]:
        try:
            cursor = self._db.execute(query, parameters)
            return [column[0] for column in cursor.description or ()], cursor.fetchall()
        except (sqlite3.Error, UnicodeError, OverflowError) as error:
            raise LogError(str(error)) from None


def _only_reads(action: int, first: str | None, *_: str | None) -> int:
    # Table-valued functions such as json_each declare themselves with what looks like an update of the schema.
    declares = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    describes = action == sqlite3.SQLITE_PRAGMA and first in _SCHEMA_PRAGMAS
    return sqlite3.SQLITE_OK if action in _READING or declares or describes else sqlite3.SQLITE_DENY
