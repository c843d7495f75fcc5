"""No durable record, no dispatch."""

import os
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from sayso_audit.reader import Reader
from sayso_audit.verify import verify
from tests.harness import needs, rule, scripted, until

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
CAN_MOUNT = shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode


def call_until_refused(client, pad):
    for number in range(3000):
        if (code := client.call("s_act", {"n": number, "pad": pad}).code) != "ok":
            return number, code
    pytest.fail("the log never filled")


def statuses(reader):
    return dict(reader.rows("SELECT status, count(*) FROM calls GROUP BY 1"))


@needs("strace")
def test_the_sync_comes_before_the_dispatch_and_before_the_answer(project):
    trace = project.folder / "trace"
    calls = "trace=fsync,fdatasync,write,writev,pwrite64,sendmsg,sendto"
    project.serve(wrapper=["strace", "-f", "-qq", "-y", "-s", "5000", "-e", calls, "-o", trace])
    raw = '"result":{"content":[{"type":"text","text":"OUT\\u0050UT"}]}'
    assert project.client().call("s_act", {"mark": "INPUT", "raw": raw}).text == "OUTPUT"
    broker = project.status["pid"]
    os.kill(broker, 15)
    project.broker.wait(20)
    steps, syncing = [], set()
    for line in trace.read_text().splitlines():
        thread = line.split()[0]
        if re.search(r"sync\(\d+<.*audit\.db-wal>", line) or (thread in syncing and "sync resumed" in line):
            syncing.add(thread)
            if line.endswith("= 0"):
                syncing.remove(thread)
                steps.append("sync")
        elif "audit.db-wal" in line and "INPUT" in line:
            steps.append("outcome" if line.count("u0050") > 1 else "intent")
        elif thread == str(broker) and "u0050" in line:
            steps.append("dispatch" if "tools/call" in line else "answer")
    assert steps[steps.index("intent") :][:6] == ["intent", "sync", "dispatch", "outcome", "sync", "answer"]


@linux
def test_under_a_file_size_limit_calls_are_refused_and_those_under_way_are_recorded(project):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))

    client = project.serve(preexec_fn=limit).client()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.call, "s_act", {"sleep": 3})
        until(project.received)
        made, code = call_until_refused(client, 20_000)
        assert (code, slow.done()) == ("AUDIT_UNAVAILABLE", False)
        assert slow.result().code == "ok"
    assert client.http("GET", path="/readyz").status == 503
    assert len(project.received()) == made + 1
    resource.prlimit(project.broker.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    until(lambda: client.call("s_act").code == "ok")
    with Reader(project.log) as reader:
        assert (statuses(reader), verify(reader).problem) == ({"ok": made + 2}, None)


@pytest.mark.skipif(not CAN_MOUNT, reason="needs a mount namespace")
def test_when_another_program_fills_the_disk_room_is_kept_for_outcomes(project):
    (project.folder / "state").mkdir()
    project.serve(wrapper=["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs state && exec "$@"', "sh"])
    client, disk = project.client(), Path(f"/proc/{project.broker.pid}/cwd/state")
    with ThreadPoolExecutor() as pool:
        small = pool.submit(client.call, "s_act", {"sleep": 1.5, "pad": 100_000})
        huge = pool.submit(client.call, "s_act", {"sleep": 2.5, "pad": 5_000_000})
        until(lambda: len(project.received()) == 2)
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(4 << 20))
        made, code = call_until_refused(client, 0)
        assert (code, small.result().code, huge.result().code) == ("AUDIT_UNAVAILABLE", "ok", "OUTCOME_UNKNOWN")
    assert "withheld" in huge.result().text
    assert client.call("s_act").code == "AUDIT_UNAVAILABLE"
    assert len(project.received()) == made + 2
    until(lambda: "calls are refused: the log's disk is full" in project.output)
    for name in ("audit.db", "audit.db-wal"):
        shutil.copy(disk / name, project.folder / name)
    with Reader(project.folder / "audit.db") as reader:
        assert (statuses(reader), verify(reader).problem) == ({"ok": made + 1, "unknown": 1}, None)


@pytest.mark.skipif(not CAN_MOUNT, reason="needs a mount namespace")
def test_calls_go_again_when_the_disk_has_room(project):
    (project.folder / "state").mkdir()
    project.serve(wrapper=["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs state && exec "$@"', "sh"])
    client, filler = project.client(), Path(f"/proc/{project.broker.pid}/cwd/state/filler")
    filler.write_bytes(bytes(10 << 20))
    assert call_until_refused(client, 50_000)[1] == "AUDIT_UNAVAILABLE"
    filler.unlink()
    until(lambda: client.http("GET", path="/readyz").status == 200)
    assert client.call("s_act").code == "ok"


def replace(log):
    shutil.copy(log, log.with_name("copy"))
    os.replace(log.with_name("copy"), log)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(Path.unlink, id="deleted"),
        pytest.param(lambda log: Path(f"{log}-wal").unlink(), id="wal deleted"),
        pytest.param(lambda log: shutil.rmtree(log.parent), id="folder deleted"),
        pytest.param(replace, id="replaced"),
        pytest.param(lambda log: log.write_bytes(b""), id="emptied"),
        pytest.param(lambda log: log.write_bytes(bytes(log.stat().st_size)), id="overwritten"),
    ],
)
def test_a_log_that_is_deleted_or_replaced_refuses_calls(project, damage):
    client = project.serve().client()
    assert client.call("s_act").code == "ok"
    damage(project.log)
    for _ in range(2):
        reply = client.call("s_act")
        assert (reply.code, "deleted or replaced" in reply.text) == ("AUDIT_UNAVAILABLE", True)
    assert len(project.received()) == 1


def test_the_records_of_a_deleted_log_are_rescued(project):
    client = project.serve().client()
    client.call("s_act")
    project.log.unlink()
    client.call("s_act")
    (rescued,) = project.log.parent.glob("audit.rescued-*.db")
    with Reader(rescued) as reader:
        assert (statuses(reader)["ok"], verify(reader).problem) == (1, None)
    project.stop()
    assert project.start().client().call("s_act").code == "ok"


def test_a_locked_log_refuses_in_bounded_time_and_a_checkpoint_by_a_reader_does_not(project):
    client = project.serve(scripted(more='share = "all"') + rule("r", "deny", "!('s.echo' in session.called)")).client()
    with closing(sqlite3.connect(project.log, isolation_level=None)) as db, ThreadPoolExecutor(9) as pool:
        slow = pool.submit(client.call, "s_act", {"sleep": 0.5})
        until(project.received)
        db.execute("BEGIN IMMEDIATE")
        began = time.monotonic()
        assert {reply.code for reply in pool.map(lambda _: client.call("s_echo"), range(8))} == {"AUDIT_UNAVAILABLE"}
        assert slow.result().code == "OUTCOME_UNKNOWN"
        assert time.monotonic() - began < 15
        db.execute("ROLLBACK")
        until(lambda: [call["status"] for call in project.calls()] == ["unknown"])
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert client.call("s_refund", {"amount": 1}).code == "DENIED"  # What was not recorded did not happen.
    assert client.call("s_echo").code == "ok"
    assert len(project.received()) == 2
