"""Servers and clients that misbehave harm only themselves."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import alive, scripted, until

OFFERS = """CAPABILITIES = '{"tools": {}, "prompts": {}, "resources": {"subscribe": true}}'"""
TOOL = {"annotations": {"readOnlyHint": True}}


@pytest.mark.slow
def test_servers_that_hang_neither_hide_the_others_nor_keep_on_delaying_them(project):
    project.canned("s", "prompts/list", {"prompts": [{"name": "p"}]})
    project.serve(
        scripted(more=f'env = {{ CANNED = "s", {OFFERS} }}')
        + scripted("stuck", 'env = { HANGS_ON = "tools/list" }')
        + scripted("slow", "env = { SLOW_START = 7 }")
        + scripted("mute", f'env = {{ HANGS_ON = "prompts/list", {OFFERS} }}')
    )
    assert project.client("modern").call("s_echo").code == "ok"
    assert [server["state"] for server in project.status["servers"][:3]] == ["up", "starting", "starting"]
    client = project.client()
    assert "s_echo" in client.tools()
    with closing(client.open("GET")) as stream:
        response = stream.getresponse()
        assert client.request("prompts/list").result == {"prompts": [{"name": "s_p"}]}
        assert b"list_changed" in next(line for line in response if line.startswith(b"data:"))
    assert "slow_echo" in client.tools()
    asked = len(project.received("prompts/list"))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(client.request, "prompts/list").result(4).result["prompts"]
    assert len(project.received("prompts/list")) == asked + 2


def test_pages_are_followed_and_a_cursor_that_loops_is_not(project):
    for cursor, name, following in (("", "one", "b"), ("b", "two", "c"), ("c", "three", "b")):
        project.canned(
            "s", "tools/list", {"tools": [{"name": name, **TOOL}, {"nameless": 1}], "nextCursor": following}, cursor
        )
    assert list(project.serve(scripted(more='env = { CANNED = "s" }')).client().tools()) == [
        "s_one",
        "s_two",
        "s_three",
    ]


def test_a_flood_on_the_error_output_blocks_nothing(project):
    client = project.serve().client()
    assert client.call("s_echo", {"flood": 5_000_000}).code == "ok"
    assert len(project.output) < 1000


@pytest.mark.slow
def test_a_server_that_keeps_failing_is_tried_with_growing_pauses(project):
    (project.folder / "fails.sh").write_text(
        'date +%s.%N >> tries; [ -e mended ] || { echo broken >&2; exit 1; }; exec "$@"'
    )
    project.serve(
        scripted().replace("command = ", "command = 'sh'\nargs = ['fails.sh', ").replace("\nargs = ['-S'", ", '-S'")
    )
    tries = project.folder / "tries"
    until(lambda: tries.exists() and len(tries.read_text().split()) >= 4)
    assert {project.client().call("s_echo").code for _ in range(20)} == {"UNAVAILABLE"}
    first, second, third, fourth = map(float, tries.read_text().split()[:4])
    assert fourth - third > third - second > second - first and len(tries.read_text().split()) <= 5
    assert "down" in (status := project.cli("status").stdout) and "it exited with status 1: broken" in status
    (project.folder / "mended").touch()
    until(lambda: project.status["servers"][0]["state"] == "up")


def test_a_server_that_dies_is_restarted_alone_and_its_subscriptions_are_renewed(project):
    project.canned("s", "resources/subscribe", {})
    project.serve(
        scripted(more=f'env = {{ CANNED = "s", {OFFERS} }}') + scripted("t") + scripted("shared", 'share = "all"')
    )
    client = project.client()
    assert client.request("resources/subscribe", {"uri": "a://b"}).result == {}
    pids = {name: client.call(f"{name}_echo").facts["pid"] for name in ("s", "t", "shared")}
    os.kill(pids["s"], signal.SIGKILL)
    os.kill(pids["shared"], signal.SIGKILL)
    until(lambda: len(project.received("resources/subscribe")) == 2 and len(project.received("initialize")) == 5)
    assert [client.call(f"{name}_echo").facts["pid"] == pid for name, pid in pids.items()] == [False, True, False]


def test_a_client_that_does_not_read_loses_notifications_and_delays_no_one(project):
    project.serve(scripted(more='share = "all"'))
    slow = project.client()
    arguments = {"progress": 300, "say": "x" * 200_000}
    request = slow.framed("tools/call", {"name": "s_echo", "arguments": arguments, "_meta": {"progressToken": 1}})
    with closing(slow.open("POST", *request)) as unread:
        until(lambda: [call["status"] for call in project.calls()] == ["ok"])
        assert project.client().call("s_echo").code == "ok"
        events = [line for line in unread.getresponse() if line.startswith(b"data:")]
    assert 1 < len(events) < 100 and "result" in json.loads(events[-1][5:])


def test_a_live_sessions_server_is_never_reaped(project):
    project.serve(scripted() + "[bounds]\nprocesses = 2")
    live = [project.client(), project.client()]
    with closing(live[0].open("GET")) as first, closing(live[1].open("GET")) as second:
        responses = [first.getresponse()]
        pid = live[0].call("s_echo").facts["pid"]
        assert {project.client().call("s_echo").code for _ in range(4)} == {"ok"}
        responses.append(second.getresponse())
        assert live[1].call("s_echo").code == "ok"
        assert "bounds.processes" in project.client().call("s_echo").text
        assert live[0].call("s_echo").facts["pid"] == pid


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_thousand_sessions_leave_nothing_behind(project):
    far = f'[servers.far]\nurl = "{project.http_server()}"\n'
    project.serve(scripted() + far + '[bounds]\nsession_idle = "2s"')
    process, pids = Path(f"/proc/{project.broker.pid}"), set()

    def session(number):
        client = project.client()
        pids.add(client.call("s_echo").facts["pid"])
        assert client.call("far_echo").code == "ok" and "s_echo" in client.tools()
        with closing(client.open("GET")) as stream:
            assert stream.getresponse().status == 200
        if number % 5:  # The others are abandoned.
            client.http("DELETE")

    def settled(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(session, numbers))
        until(
            lambda: project.status["sessions"] == 1 and [s["connections"] for s in project.status["servers"]] == [1, 0],
            30,
        )
        time.sleep(0.2)
        children = sum(len(file.read_text().split()) for file in process.glob("task/*/children"))
        return int((process / "statm").read_text().split()[1]), len(list((process / "fd").iterdir())), children

    live = project.client()
    with closing(live.open("GET")) as stream:
        response, browser = stream.getresponse(), live.call("s_echo").facts["pid"]
        (memory, *handles), (memory_after, *handles_after) = settled(range(1000)), settled(range(1000))
        print(f"memory {memory_after / memory - 1:+.1%}; descriptors and children {handles} then {handles_after}")
        assert response.status == 200 and live.call("s_echo").facts["pid"] == browser
    assert memory_after < memory * 1.02 and handles_after == handles
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists() and alive(pid)]
