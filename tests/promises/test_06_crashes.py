"""After a crash every dispatched call has an outcome or is marked unknown, and none is sent twice."""

import http.client
import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import alive, scripted, until


def test_sigkill_under_load_leaves_no_call_unaccounted_for(project):
    project.write(scripted(more='share = "all"'))
    numbers, answered, chance = itertools.count(), set(), random.Random(6)

    def keep_calling(client):
        try:
            while True:
                number = next(numbers)
                assert client.call("s_act", {"n": number, "sleep": number % 3 * 0.01}).code == "ok"
                answered.add(number)
        except (OSError, http.client.HTTPException):
            return

    for _ in range(4):
        project.start()
        with ThreadPoolExecutor(12) as pool:
            before = len(answered)
            workers = [pool.submit(keep_calling, project.client()) for _ in range(12)]
            until(lambda before=before: len(answered) > before + 50)
            time.sleep(chance.random() / 10)
            project.broker.kill()
            for worker in workers:
                worker.result()
    project.start()

    witnessed = Counter(message["params"]["arguments"]["n"] for message in project.received())
    logged = {json.loads(call["input"])["n"]: call["status"] for call in project.calls()}
    assert set(witnessed.values()) == {1}
    assert answered <= witnessed.keys() <= logged.keys()
    assert {logged[number] for number in answered} == {"ok"}
    assert set(logged.values()) == {"ok", "unknown"}
    assert len(project.calls()) == len(logged)
    assert project.cli("audit", "verify").exit_code == 0


def test_a_call_that_was_open_in_a_crash_asks_when_it_is_repeated(project):
    client = project.serve().client()
    connection = client.open("POST", *client.framed("tools/call", {"name": "s_act", "arguments": {"sleep": 9, "a": 1}}))
    until(project.received)
    project.broker.kill()
    connection.close()
    for _ in range(2):
        client.port = project.start().port
        assert client.call_raw("s_act", b'{"a": 1, "sleep": 9}').code == "APPROVAL_PENDING"
        project.stop()
    assert [(call["status"], call["fault"]) for call in project.calls()[:1]] == [("unknown", "sayso")]
    assert len(project.received()) == 1


def test_a_server_that_dies_in_mid_call_is_not_sent_it_again(project):
    client = project.serve().client()
    reply = client.call("s_act", {"exit": 3})
    assert reply.text.startswith("OUTCOME_UNKNOWN") and "status 3" in reply.text and "may have acted" in reply.text
    assert client.call("s_act", {"exit": 3}).code == "APPROVAL_PENDING"
    assert len(project.received()) == 1
    assert len(client.call("s_act").result["content"]) == 1
    assert "out of cheese" in project.status["servers"][0]["last_error"]
    for _ in range(2):
        assert "only reads" in client.call("s_echo", {"exit": 0}).text


@pytest.mark.slow
def test_a_stop_waits_for_the_calls_under_way(project):
    client = project.serve().client()
    with ThreadPoolExecutor() as pool:
        quick, endless = (pool.submit(client.call, "s_act", {"sleep": seconds}) for seconds in (1, 60))
        until(lambda: len(project.received()) == 2)
        project.stop()
    assert (quick.result().code, endless.result().code) == ("ok", "OUTCOME_UNKNOWN")
    assert sorted(call["status"] for call in project.calls()) == ["ok", "unknown"]
    assert project.sql("SELECT kind FROM events ORDER BY seq DESC")[0] == {"kind": "stop"}


@pytest.mark.slow
def test_servers_and_their_children_end_with_the_broker(project):
    project.write(scripted(more='env = { STUBBORN = "1" }'))
    for end in (project.stop, lambda: project.broker.kill()):
        facts = project.start().client().call("s_echo", {"spawn": True}).facts
        assert alive(facts["pid"]) and alive(facts["child"])
        end()
        until(lambda facts=facts: not alive(facts["pid"]) and not alive(facts["child"]))
