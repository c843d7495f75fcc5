"""The tables of `audit.db`. docs/log.md describes the format."""

import sqlite3

FORMAT = 1
STRETCH = 1024
APPLICATION_ID = int.from_bytes(b"SAYS")

_CALLS = """CREATE VIEW calls AS SELECT
  intent.call AS id,
  json_extract(intent.body, '$.parent') AS parent,
  intent.time AS time,
  json_extract(intent.body, '$.agent') AS agent,
  json_extract(intent.body, '$.subject') AS subject,
  intent.session AS session,
  json_extract(intent.body, '$.door') AS door,
  json_extract(intent.body, '$.tool') AS tool,
  json_extract(intent.body, '$.version') AS version,
  json_extract(intent.body, '$.schema_hash') AS schema_hash,
  json_extract(intent.body, '$.policy_hash') AS policy_hash,
  json_extract(intent.body, '$.decision') AS decision,
  coalesce(json_extract(input.notes, '$.reasons'), json_extract(intent.body, '$.reasons')) AS reasons,
  json_extract(intent.body, '$.risk') AS risk,
  json_extract(intent.body, '$.approved_by') AS approved_by,
  coalesce(json_extract(outcome.body, '$.status'), 'running') AS status,
  json_extract(outcome.body, '$.fault') AS fault,
  json_extract(outcome.body, '$.duration_ms') AS duration_ms,
  json_extract(intent.body, '$.trace_id') AS trace_id,
  input.content AS input,
  output.content AS output
FROM events AS intent
LEFT JOIN events AS outcome ON outcome.call = intent.call AND outcome.kind = 'outcome'
LEFT JOIN payloads AS input ON input.seq = intent.seq
LEFT JOIN payloads AS output ON output.seq = outcome.seq
WHERE intent.kind = 'intent'"""

_CONTRACT_CALLS = """CREATE VIEW contract_calls AS SELECT
  calls.id, calls.parent, calls.time, calls.agent, calls.subject, calls.session, calls.tool, calls.version,
  calls.schema_hash,
  json_extract(intent.body, '$.handler_hash') AS handler_hash,
  json_extract(intent.body, '$.runs_as') AS runs_as,
  calls.decision, calls.status, calls.fault,
  json_extract(outcome.body, '$.code') AS code,
  coalesce(json_extract(outcome.body, '$.repeats'), calls.id) AS operation,
  calls.input,
  coalesce(json_extract(input.notes, '$.given'), calls.input) AS given,
  calls.output,
  json_extract(output.notes, '$.returned') AS returned,
  json_extract(output.notes, '$.told') AS told,
  json_extract(output.notes, '$.mismatch') AS mismatch,
  coalesce(json_extract(output.notes, '$.evidence'), json_extract(late_output.notes, '$.evidence')) AS evidence,
  json_extract(late.body, '$.status') AS late_status,
  late_output.content AS late_output
FROM calls
JOIN events AS intent ON intent.call = calls.id AND intent.kind = 'intent'
LEFT JOIN events AS outcome ON outcome.call = calls.id AND outcome.kind = 'outcome'
LEFT JOIN events AS late ON late.call = calls.id AND late.kind = 'late'
LEFT JOIN payloads AS input ON input.seq = intent.seq
LEFT JOIN payloads AS output ON output.seq = outcome.seq
LEFT JOIN payloads AS late_output ON late_output.seq = late.seq
WHERE calls.version IS NOT NULL"""

# What queries read through, by name. The verifier compares these too: a changed view could hide a call.
OBJECTS = {
    "events": "CREATE TABLE events (seq INTEGER PRIMARY KEY, time TEXT NOT NULL, kind TEXT NOT NULL, call TEXT, "
    "session TEXT, digest TEXT, body TEXT NOT NULL, hash TEXT NOT NULL)",
    "payloads": "CREATE TABLE payloads (seq INTEGER PRIMARY KEY, salt TEXT NOT NULL, notes TEXT, "
    "content TEXT NOT NULL)",
    "documents": "CREATE TABLE documents (hash TEXT PRIMARY KEY, kind TEXT NOT NULL, text TEXT NOT NULL)",
    "calls": _CALLS,
}
# A log gets these when a broker opens it, and is whole without them.
VIEWS = {"contract_calls": _CONTRACT_CALLS}
_SUPPORT = (
    "CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    "CREATE INDEX events_by_call ON events (call)",
    # By stretch of the chain first: by session alone, each commit would rewrite a page for every session in it.
    f"CREATE INDEX events_by_session ON events (seq / {STRETCH}, session) WHERE session IS NOT NULL",
    *(
        f"CREATE TRIGGER {table}_refuse_{action.lower()} BEFORE {action} ON {table} "
        "BEGIN SELECT raise(ABORT, 'the log is append-only'); END"
        for table in ("events", "payloads", "documents")
        for action in ("UPDATE", "DELETE")
    ),
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class LogError(Exception):
    """The log cannot be opened or queried."""


def is_blank(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master").fetchone() is None


def create(db: sqlite3.Connection) -> None:
    for statement in (*OBJECTS.values(), *_SUPPORT):
        db.execute(statement)


def add_views(db: sqlite3.Connection) -> None:
    for name in VIEWS.keys() - {name for (name,) in db.execute("SELECT name FROM sqlite_master")}:
        db.execute(VIEWS[name])


def check_format(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise LogError("it is not a Sayso log")
    if (found := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
        raise LogError(f"it has format {found}, and this version of Sayso reads format {FORMAT}; upgrade Sayso")
