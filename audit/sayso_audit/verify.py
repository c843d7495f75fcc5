"""The verifier. It shares only the two hash functions with the writer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from sayso_audit.chain import ORIGIN, event_hash, payload_digest
from sayso_audit.reader import Reader
from sayso_audit.schema import OBJECTS, VIEWS, LogError

_PAGE_BYTES = 16 << 20
_SIZES = """SELECT seq, coalesce(length(CAST(content AS BLOB)), 0) FROM events LEFT JOIN payloads USING (seq)
WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT 2000"""
_EVENTS = """SELECT seq, time, kind, call, session, digest, body, hash, salt, CAST(notes AS BLOB), CAST(content AS BLOB)
FROM events LEFT JOIN payloads USING (seq) WHERE seq > ? AND seq <= ? ORDER BY seq"""


@dataclass
class Report:
    """How far the chain holds, and the first thing wrong with it."""

    events: int = 0
    calls: int = 0
    head: str = ORIGIN
    problem: str | None = None


def verify(reader: Reader) -> Report:
    report = Report()
    try:
        report.problem = next(_problems(reader, report), None)
    except LogError as error:
        report.problem = f"the log is damaged: {error}"
    return report


def _problems(reader: Reader, report: Report) -> Iterator[str]:
    stored = dict(reader.rows("SELECT name, sql FROM sqlite_master"))
    expected = OBJECTS | {name: sql for name, sql in VIEWS.items() if name in stored}
    yield from (f"the definition of `{name}` was changed" for name, sql in expected.items() if stored.get(name) != sql)
    named: set[str] = set()
    for seq, time, kind, call, session, digest, body, hash, salt, notes, content in _events(reader):
        where = f" (call {call})" if call else ""
        if seq != report.events + 1:
            yield f"event {report.events + 1} is missing: the next is {seq}"
        if "" in (call, session, digest) or hash != event_hash(
            report.head, seq, time, kind, call, session, digest, body
        ):
            yield f"event {seq} was changed, moved or inserted{where}"
        if content is None and digest is not None:
            yield f"the payload of event {seq} is missing{where}"
        if content is not None and (notes == b"" or digest != payload_digest(str(salt), notes, content)):
            yield f"the payload of event {seq} was changed{where}"
        if call is None:
            named.update(json.loads(body).get("documents", ()))
        report.events, report.head = seq, hash
        report.calls += kind == "intent"
    if not report.events:
        yield "the log has no events"
    for (seq,) in reader.rows("SELECT seq FROM payloads WHERE seq > (SELECT max(seq) FROM events) LIMIT 1"):
        yield f"event {seq} is missing: only its payload is left"
    for (hash,) in reader.rows("SELECT hash FROM documents"):
        named.discard(hash)
        if sha256(reader.document(hash)).hexdigest() != hash:
            yield f"the document {hash} was changed"
    yield from (f"the document {hash} is missing" for hash in sorted(named))


def _events(reader: Reader) -> Iterator[Any]:
    """Every event up to the present head, in pages of bounded size: an open transaction would make the WAL grow."""
    after, head = -(2**63), reader.head()
    while sizes := reader.rows(_SIZES, after, head):
        total, until = 0, after
        for seq, size in sizes:
            if total > _PAGE_BYTES:
                break
            total, until = total + size, seq
        yield from reader.rows(_EVENTS, after, until)
        after = until
