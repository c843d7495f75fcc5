import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from sayso_audit import sqlite
from sayso_audit.reader import Reader
from sayso_audit.schema import LogError
from sayso_audit.sqlite import SqliteStore
from sayso_audit.store import Add, Committed, Conflict, Event, Put, StoreUnavailable, Swap
from sayso_audit.verify import verify
from sayso_audit.writer import Writer


def event(call="c", session=None, content=b"{}"):
    return Event("intent", "2027-01-01T00:00:00.000Z", b'{"call":"%s"}' % call.encode(), call, session, content)


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path / "audit.db")
    yield store
    await store.close()


async def test_commits_that_arrive_together_share_a_sync(store, monkeypatch):
    groups, write = [], Writer.write
    monkeypatch.setattr(Writer, "write", lambda self, entries: groups.append(len(entries)) or write(self, entries))
    await asyncio.gather(*(store.commit([event(str(n))]) for n in range(200)))
    assert groups == [200]
    report = await store.read(verify)
    assert (report.calls, report.problem) == (200, None)


async def test_a_key_is_taken_once_and_the_losers_events_are_not_written(store):
    outcomes = await asyncio.gather(*(store.commit([event()], [Swap("k", None, str(n))]) for n in range(50)))
    assert [type(outcome) for outcome in outcomes] == [Committed] + [Conflict] * 49
    assert (await store.read(verify)).calls == 1
    assert await store.read(lambda reader: reader.state("")) == {"k": "0"}


async def test_a_total_stays_within_its_bound_and_claims_go_together(store):
    claims = ([Put(f"seen/{n}", "1"), Add("total", 3, 10)] for n in range(20))
    await asyncio.gather(*(store.commit([], pair) for pair in claims))
    assert await store.read(lambda reader: reader.state("")) == {
        "total": "9",
        "seen/0": "1",
        "seen/1": "1",
        "seen/2": "1",
    }


async def test_a_watcher_wakes_on_its_own_key_alone(store):
    watcher = store.watch("k")
    await store.commit([], [Put("other", "1")])
    await store.commit([], [Swap("k", "wrong", "1")])
    assert not watcher.done()
    await store.commit([], [Put("k", "1")])
    assert watcher.done()


async def test_a_disk_that_hangs_refuses_in_bounded_time_and_tells_what_landed(store, monkeypatch):
    answering, write = threading.Event(), Writer.write
    monkeypatch.setattr(sqlite, "DEADLINE_SECONDS", 0.2)
    monkeypatch.setattr(Writer, "write", lambda self, entries: answering.wait() and write(self, entries))
    first = store.commit([event("first")])
    await asyncio.sleep(0.05)
    stuck, queued = await asyncio.gather(first, store.commit([event("queued")]), return_exceptions=True)
    with pytest.raises(StoreUnavailable, match="does not answer"):
        await store.commit([event("later")])
    answering.set()
    assert (await stuck.late, queued.late) == (True, None)
    monkeypatch.undo()
    await store.commit([event("after")])
    assert await store.read(lambda reader: reader.rows("SELECT id FROM calls ORDER BY 1")) == [("after",), ("first",)]


async def test_a_sessions_intents_are_found_all_along_the_chain(store):
    await store.commit([event(f"{n:05}", "rare" if n % 7000 == 0 else "busy", None) for n in range(36_000)])
    found = await store.read(lambda reader: [body["call"] for _, body in reader.session_intents("rare", 35_000)])
    assert found == ["28000", "21000", "14000", "07000", "00000"]


async def test_stray_bytes_leave_the_log_readable(store):
    await store.commit([event(content=b'"\xff"')])
    assert await store.read(lambda reader: (verify(reader).problem, reader.latest_calls(1)[0]["input"])) == (
        None,
        '"\ufffd"',
    )


@pytest.mark.parametrize(
    ("script", "cause"),
    [("PRAGMA user_version = 2", "it has format 2"), ("PRAGMA application_id = 0", "not a Sayso log")],
)
def test_a_log_of_another_format_is_left_alone(tmp_path, script, cause):
    Writer(log := tmp_path / "audit.db").close()
    with closing(sqlite3.connect(log)) as db:
        db.execute(script)
    before = log.read_bytes()
    for opener in (Writer, Reader):
        with pytest.raises(LogError, match=cause):
            opener(log)
    assert log.read_bytes() == before
