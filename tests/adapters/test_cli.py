import json
import subprocess

import pytest

from tests.harness import SAYSO, rule, scripted, until

POLICY = (
    scripted()
    + '[tools."s.echo"]\nlabels = ["untrusted"]\n'
    + rule("large", "ask", "args.amount > 100", more='reason = "Too much."')
    + rule("tainted", "deny", "'untrusted' in session.labels", "s.act")
)
NASTY = "\x1b[2J\x07\u202egnp.exe\r\nfake line"


def example(tool, expect, more=""):
    return f'[[tests]]\ntool = "{tool}"\nexpect = "{expect}"\n{more}\n'


@pytest.fixture(scope="module")
def used(shared_project):
    client = shared_project.serve(POLICY).client()
    client.call("s_refund", {"amount": 5})
    client.call("s_refund", {"amount": 500})
    client.call_raw(NASTY, json.dumps({"a": NASTY}, ensure_ascii=False).encode())
    return shared_project


def test_check_explains_one_decision(used):
    lines = used.cli("check", "s_refund", '{"amount": 250}').stdout.splitlines()
    assert lines[:2] == ['ask: s.refund, for the agent "main"', "  effect: write, from its annotations"]
    assert lines[-1].startswith('  ask: rule "large" (') and lines[-1].endswith("sayso.toml:17): Too much.")
    assert json.loads(used.cli("check", "s.nope", "--json").stdout)[0]["decision"] == "deny"
    for bad in (("s.refund", "{amount: 1}"), ("s.refund", "--agent", "nobody"), ()):
        assert used.cli("check", *bad).exit_code == 2


def test_check_decides_as_the_door_did_and_logs_nothing(used):
    calls = used.calls()[:2]
    lines = "".join(f'{{"tool": "{call["tool"]}", "args": {call["input"]}, "other": 1}}\n' for call in calls)
    answers = map(json.loads, used.run("check", "--jsonl", "-", input=lines).stdout.splitlines())
    for call, answer in zip(calls, answers, strict=True):
        assert (answer["decision"], answer["reasons"]) == (call["decision"], json.loads(call["reasons"]))
        assert list(answer) == ["decision", "risk", "findings", "reasons", "loop"]
    assert len(used.calls()) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_of_one_session_are_a_run_and_a_bad_line_keeps_its_place(used, encoding):
    lines = [
        {"tool": "s.echo", "session": "a"},
        {"tool": "s.act", "session": "b"},
        {},
        {"tool": "s.act", "session": "a"},
    ]
    (file := used.folder / "calls.jsonl").write_text("\r\n".join(map(json.dumps, lines)) + "\r\n\r\n", encoding)
    result = used.cli("check", "--jsonl", str(file))
    assert [json.loads(line)["decision"] for line in result.stdout.splitlines()] == ["allow", "allow", "deny", "deny"]
    assert result.exit_code == 2 and 'calls.jsonl:3: "tool" must be' in result.stderr


def test_check_needs_no_config_and_no_earlier_run(project):
    lines = '{"tool": "read_file"}\n{"tool": "Bash", "args": {"command": "ls"}}\n'
    result = project.run("check", "--jsonl", "-", input=lines)
    assert [json.loads(line)["decision"] for line in result.stdout.splitlines()] == ["allow", "ask"]
    assert project.write(POLICY).run("check", "s.echo").stdout.startswith("allow")
    assert not project.log.parent.exists()


def test_policy_test_fails_on_no_tests_or_a_wrong_one_and_lists_unreached_rules(project):
    result = project.write(POLICY).run("policy", "test")
    assert result.returncode == 1 and "no [[tests]]" in result.stderr
    good = example("s.refund", "ask", 'args = { amount = 101 }\nrule = "large"')
    result = project.write(POLICY + good, top='mode = "watch"').cli("policy", "test")
    assert result.exit_code == 0 and 'rule "tainted": no test reaches it' in result.stdout
    wrong = example("s.act", "allow", 'session = { labels = ["untrusted"] }') + example("s.refnud", "deny")
    result = project.write(POLICY + good + wrong).cli("policy", "test")
    assert result.exit_code == 1 and result.stdout.endswith("1 passed, 2 failed\n")
    assert 'test 2: expected allow, got deny (rule "tainted"' in result.stdout
    assert 'did you mean "s.refund"?' in result.stdout and "no test reaches" not in result.stdout


def test_policy_check_passes_with_warnings(project):
    result = project.write(POLICY + rule("noted", "deny", "args.note == 'x'") + rule("lost", "deny", tools="t.x")).run(
        "policy", "check", "--json"
    )
    assert result.returncode == 0
    assert [(problem["severity"], problem["line"]) for problem in json.loads(result.stdout)] == [
        ("warning", 31),
        ("warning", 36),
    ]


def test_audit_list_show_and_sql(used):
    calls = json.loads(used.cli("audit", "list", "--json").stdout)
    columns = "id parent time agent subject session door tool version schema_hash policy_hash decision reasons risk"
    assert list(calls[0]) == f"{columns} approved_by status fault duration_ms trace_id input output".split()
    assert [(call["decision"], call["status"]) for call in calls] == [
        ("allow", "ok"),
        ("ask", "refused"),
        ("deny", "refused"),
    ]
    assert calls[1]["input"] == {"amount": 500} and calls[1]["output"]["code"] == "APPROVAL_PENDING"
    assert len(used.cli("audit", "list", "-n", "2").stdout.splitlines()) == 3
    assert 'ask: rule "large": Too much.' in used.cli("audit", "show", calls[1]["id"]).stdout
    assert used.cli("audit", "show", "nope").exit_code == used.cli("audit", "show", calls[0]["id"][:3]).exit_code == 1
    query = "SELECT json_extract(r.value, '$.name') AS name FROM calls, json_each(reasons) AS r WHERE decision = 'ask'"
    assert json.loads(used.cli("audit", "sql", query, "--json").stdout) == [{"name": "bounded"}, {"name": "large"}]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM state",
        "ATTACH 'FOLDER/x.db' AS x",
        "VACUUM INTO 'FOLDER/x.db'",
        "PRAGMA user_version = 9",
        "SELEC 1",
        "SELECT 1; SELECT 2",
    ],
)
def test_audit_sql_only_reads(used, query):
    assert used.cli("audit", "sql", query.replace("FOLDER", str(used.folder))).exit_code == 2
    assert not (used.folder / "x.db").exists()


def test_an_agents_text_stays_text_on_a_terminal(used):
    id = used.calls()[-1]["id"]
    for command in (("list",), ("show", id), ("tail", "--no-follow"), ("sql", "SELECT tool, input FROM calls")):
        output = used.run("audit", *command, "--config", used.config).stdout
        assert "\\x1b[2J" in output and output.replace("\n", "").isprintable() and "\nfake" not in output


def test_audit_tail_follows_and_the_log_is_read_without_a_broker_or_a_sound_policy(project):
    client = project.serve().client()
    client.call("s_act")
    client.call("s_echo")
    tail = project.spawn(
        [*SAYSO, "audit", "tail", "-n", "1", "--json", "--config", project.config], stdout=subprocess.PIPE
    )
    assert json.loads(tail.stdout.readline())["tool"] == "s.echo"
    client.call("s_delete_all")
    assert json.loads(tail.stdout.readline())["tool"] == "s.delete_all"
    project.stop()
    assert project.write(rule("r", "nonsense", "${UNSET}")).cli("audit", "verify").exit_code == 0
    assert project.cli("status").exit_code == 1


def test_only_project_commands_look_in_the_working_folder(project):
    assert "config: sayso.toml" in project.write().run("policy", "check").stderr
    result = project.run("audit", "list")
    assert result.returncode == 2 and "add --config sayso.toml" in result.stderr


def test_a_test_cannot_pass_on_a_misspelt_argument_or_quietly_on_a_failed_condition(project):
    tests = example("s.refund", "ask", "args = { ammount = 101 }") + example("s.refund", "ask")
    output = project.write(POLICY + tests).run("policy", "test").stdout
    assert 'test 1: "s.refund" has no argument "ammount"' in output and "warning: test 2: it passes only" in output


def test_status_and_the_log_are_reached_past_a_syntax_error(project):
    project.serve(POLICY, agent='mode = "watch"').client().call("s_act")
    project.config.write_text(project.config.read_text() + 'x = "oops')
    until(lambda: "not valid TOML" in project.cli("status").stdout)
    assert "watch mode" in project.cli("status").stdout
    assert 'facts        {"session.labels":[]}' in project.cli("audit", "show", project.calls()[0]["id"]).stdout
