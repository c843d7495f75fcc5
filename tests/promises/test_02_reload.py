"""An invalid config never loads; a failed reload keeps the last good one and says so."""

import threading
import time

import pytest

from tests.harness import KEY, alive, rule, scripted, until

NO_ACTS = rule("no-acts", "deny", tools="s.act")
LARGE = rule("large", "deny", "args.amount > 100")


@pytest.fixture
def served(project):
    (project.folder / "policy").mkdir()
    project.rules = project.folder / "policy/rules.toml"
    project.rules.write_text("# The rules.\n" + NO_ACTS + LARGE)
    return project.serve(top='policy = ["policy/*.toml"]')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (rule("r", "ask", "args.ammount > 1"), 'has no argument "ammount"; did you mean "amount"?'),
        (rule("r", "ask", "args.amount >"), "bad condition"),
        ("[[rules]\n", "not valid TOML"),
    ],
)
def test_an_invalid_config_does_not_start(project, text, cause):
    result = project.write(scripted() + text).run("serve")
    assert (result.returncode, "ready" in result.stderr) == (2, False)
    assert cause in result.stderr


def test_each_kind_of_bad_save_keeps_the_last_good_policy_and_says_so(served):
    client, good = served.client(), served.rules.read_text()
    for damage, cause in [
        (lambda: served.rules.write_text(good[:35]), "not valid TOML"),
        (lambda: served.rules.write_text(good[: good.index('then = "deny"')]), '"then" is missing'),
        (lambda: served.rules.write_text(""), "the file is empty"),
        (lambda: served.rules.write_text("# The rules.\n"), "the file was emptied"),
        (lambda: served.rules.write_text(good.replace("amount", "amont")), 'no argument "amont"'),
        (served.rules.unlink, "the file is gone"),
    ]:
        damage()
        until(lambda cause=cause: cause in "".join(served.status["reload_failed"]))
        assert cause in served.output
        assert client.call("s_act").code == client.call("s_refund", {"amount": 101}).code == "DENIED"
        served.rules.write_text(good)
        until(lambda: not served.status["reload_failed"])
    assert len(served.sql("SELECT 1 FROM events WHERE kind = 'reload_failed'")) == 6
    assert served.received() == []


def test_a_cut_that_is_still_valid_toml_is_half_saved(served):
    served.rules.write_text(NO_ACTS + "# Refunds are limited.\n" + LARGE)
    until(lambda: "reloaded" in served.output)
    served.rules.write_text(NO_ACTS + "# Refunds are li")
    until(lambda: "half-saved" in served.output)
    assert served.client().call("s_refund", {"amount": 101}).code == "DENIED"


def test_a_file_that_is_still_being_written_is_waited_for(served):
    client = served.client()
    with served.rules.open("w") as file:
        file.write(NO_ACTS)
        file.flush()
        until(lambda: "still writing" in served.output)
        assert client.call("s_refund", {"amount": 101}).code == "DENIED"
        file.write(LARGE.replace("100", "500"))
    until(lambda: "reloaded" in served.output)
    assert [client.call("s_refund", {"amount": amount}).code for amount in (101, 501)] == ["ok", "DENIED"]


def test_an_emptied_config_is_not_taken_for_the_defaults(served):
    served.config.write_text("")
    until(lambda: "the file was emptied" in served.output)
    assert served.client().call("s_act").code == "DENIED"


def test_removing_a_rule_or_on_request_a_file_is_taken(served):
    client = served.client()
    served.rules.write_text("# The rules.\n" + NO_ACTS)
    until(lambda: client.call("s_refund", {"amount": 101}).code == "ok")
    served.rules.unlink()
    until(lambda: "the file is gone" in served.output)
    assert served.cli("reload").exit_code == 0
    assert client.call("s_act").code == "ok"
    assert served.sql("SELECT body FROM events WHERE kind = 'policy'")[-1]["body"].count('"by":"operator"') == 1


def test_reloads_drop_no_call(served):
    codes, stop = [], threading.Event()

    def keep_calling():
        client = served.client()
        while not stop.is_set():
            codes.append(client.call("s_echo", {"sleep": 0.05}).code)

    threads = [threading.Thread(target=keep_calling) for _ in range(4)]
    for thread in threads:
        thread.start()
    for number in range(3):
        served.rules.write_text(LARGE.replace("100", str(number)))
        served.write(scripted(more=f'env = {{ ROUND = "{number}" }}'), top='policy = ["policy/*.toml"]')
        until(lambda number=number: served.output.count("reloaded") > number)
        time.sleep(0.2)
    stop.set()
    for thread in threads:
        thread.join()
    assert set(codes) == {"ok"}
    assert len(served.received()) == len(served.calls()) == len(codes)
    hashes = {call["policy_hash"] for call in served.calls()}
    assert len(hashes) == 4
    assert hashes <= {row["hash"] for row in served.sql("SELECT hash FROM documents WHERE kind = 'policy'")}


def test_servers_and_keys_follow_the_config(project):
    client = project.serve().client()
    old = client.call("s_echo").facts["pid"]
    project.write(scripted("t"))
    until(lambda: "t_echo" in client.tools())
    assert "s_echo" not in client.tools()
    until(lambda: not alive(old))
    project.config.write_text(project.config.read_text().replace(KEY, "a-new-key-0123"))
    until(lambda: client.request("tools/list").status == 401)


def test_a_rule_that_turns_out_not_to_fit_stops_its_tool(project):
    client = project.serve("").client()
    project.write(scripted() + rule("large", "deny", "has(args.ammount) && args.ammount > 100"))
    until(lambda: project.status["policy_errors"])
    assert client.call("s_refund", {"amount": 500}).code == "DENIED"
    assert client.call("s_echo").code == "ok"
    assert 'did you mean "amount"?' in project.output
