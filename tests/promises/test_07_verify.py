"""`audit verify` finds any edit, gap or reordering, and says what it did not prove."""

import hashlib
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso_audit.reader import Reader
from sayso_audit.verify import verify

COLUMNS = {
    "events": ("time", "kind", "call", "session", "digest", "body", "hash"),
    "payloads": ("salt", "notes", "content"),
    "documents": ("hash", "text"),
}


@pytest.fixture(scope="module")
def logged(shared_project):
    client = shared_project.serve().client()
    for tool in ("s_echo", "s_delete_all", "s_act", "nothing"):
        client.call(tool, {"text": "é"})
    shared_project.stop()
    return shared_project


def after(project, script, *parameters):
    """What the verifier says of a copy of the log once someone has been at it."""
    copy = project.folder / "copy.db"
    copy.unlink(missing_ok=True)
    with closing(sqlite3.connect(project.log)) as db:
        db.execute("VACUUM INTO ?", (str(copy),))
    with closing(sqlite3.connect(copy, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous = OFF")
        for (trigger,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            db.execute(f"DROP TRIGGER {trigger}")
        db.execute(script, parameters) if parameters else db.executescript(script)
    with Reader(copy) as reader:
        return verify(reader).problem


def test_a_sound_log_verifies_and_the_limit_of_the_proof_is_stated(logged):
    result = logged.cli("audit", "verify")
    assert result.exit_code == 0
    assert "(4 calls): no edit, gap or reordering" in result.stdout and "tail was not cut" in result.stdout
    assert after(logged, "SELECT 1") is None


@given(st.data())
def test_any_change_to_any_cell_is_found(logged, data):
    table = data.draw(st.sampled_from(list(COLUMNS)))
    column = data.draw(st.sampled_from(COLUMNS[table]))
    row = data.draw(st.sampled_from(logged.sql(f"SELECT rowid AS id, {column} AS value FROM {table}")))
    old = row["value"] or ""
    at = data.draw(st.integers(0, len(old)))
    new = data.draw(
        st.sampled_from([old[:at] + "~" + old[at + 1 :], old + " ", "" if row["value"] is None else old[1:]])
    )
    assert after(logged, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", new, row["id"])


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("DELETE FROM events WHERE seq = 1", "event 1 is missing"),
        ("DELETE FROM events WHERE seq = 6; DELETE FROM payloads WHERE seq = 6", "event 6 is missing"),
        ("DELETE FROM events WHERE seq = 6; UPDATE events SET seq = seq - 1 WHERE seq > 6", "event 6 was changed"),
        (
            "UPDATE events SET seq = 0 WHERE seq = 5; UPDATE events SET seq = 5 WHERE seq = 6; "
            "UPDATE events SET seq = 6 WHERE seq = 0",
            "event 5 was changed, moved",
        ),
        (
            "INSERT INTO events SELECT 0, time, kind, call, session, digest, body, hash FROM events WHERE seq = 5",
            "missing",
        ),
        (
            "INSERT INTO events SELECT max(seq) + 1, time, kind, call, session, digest, body, hash FROM events",
            "inserted",
        ),
        ("UPDATE events SET kind = CAST(kind AS BLOB) WHERE seq = 5", "event 5 was changed"),
        ("DELETE FROM payloads WHERE seq = 5", "payload of event 5 is missing"),
        ("INSERT INTO payloads VALUES (2, 's', NULL, '{}')", "payload of event 2 was changed"),
        ("DELETE FROM events WHERE seq > 6", "only its payload is left"),
        ("DELETE FROM events; DELETE FROM payloads", "no events"),
        ("DELETE FROM documents WHERE kind = 'policy'", "is missing"),
        ("DROP VIEW calls; CREATE VIEW calls AS SELECT 1 AS id", "`calls` was changed"),
        ("DROP TABLE payloads", "`payloads` was changed"),
    ],
)
def test_gaps_reordering_and_hiding_are_found(logged, script, problem):
    assert problem in after(logged, script)


def test_a_failed_verification_exits_1(logged):
    after(logged, "DELETE FROM events WHERE seq = 3")
    result = logged.cli("audit", "verify", "--json", "--db", str(logged.folder / "copy.db"))
    assert (result.exit_code, json.loads(result.stdout)[0]["ok"]) == (1, False)


def test_a_slip_of_the_hand_cannot_change_the_log(logged):
    with closing(sqlite3.connect(logged.log)) as db, pytest.raises(sqlite3.IntegrityError, match="append-only"):
        db.execute("UPDATE events SET kind = 'x'")


def test_the_hashes_are_those_that_the_format_page_gives(logged):
    def sha(*fields):
        return hashlib.sha256("\n".join(str(field or "") for field in fields).encode()).hexdigest()

    previous = "0" * 64
    for e in logged.sql("SELECT * FROM events LEFT JOIN payloads USING (seq) ORDER BY seq"):
        assert e["digest"] == (e["salt"] and sha(e["salt"], e["notes"], e["content"]))
        previous = sha(previous, e["seq"], e["time"], e["kind"], e["call"], e["session"], e["digest"], e["body"])
        assert e["hash"] == previous
    assert previous in logged.cli("audit", "verify").stdout
