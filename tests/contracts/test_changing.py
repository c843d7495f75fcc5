"""`sayso contracts new`, `lock`, `diff` and `check`, and what a running broker makes of their files."""

import json
import sqlite3
from contextlib import closing

from tests.contracts.shelf import AGENT, TOP, contract, handlers, serve
from tests.harness import OTHER_KEY, free_port, scripted, until

NOTE = '{ text = "string:..20", card = "string:1..8:optional:sensitive" }'


def edit(file, *pairs):
    text = file.read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)


def run(project, *args):
    result = project.cli("contracts", *args)
    return result.exit_code, result.output


def test_new_writes_what_can_be_served_at_once(project):
    assert project.run("contracts", "new", "greet").returncode == 0
    assert project.run("contracts", "new", "greet").stdout == "wrote contracts/greet-2.0.0.toml\n"
    assert [
        project.run("contracts", "new", *args).returncode for args in (["../x"], ["greet", "--version", "1.0.0"])
    ] == [2, 2]
    project.config.write_text(
        f'listen = "127.0.0.1:{free_port()}"\nstate_dir = "state"\nanonymous = "local"\n{project.config.read_text()}'
    )
    assert project.start().client(key=None).post("greet", {"person": "you"}).json == {"greeting": "Hello, you."}
    assert [
        (one["version"], one["handler"]) for one in json.loads(project.cli("contracts", "list", "--json").stdout)
    ] == [
        ("1.0.0", "greet_handler:run"),
        ("2.0.0", "greet_handler:run"),
    ]


def test_a_locked_version_cannot_change_and_its_successor_must_say_how_much_did(project):
    handlers(project, "def note(**fields): pass")
    file = contract(project, "note", input=NOTE, python="note")
    project.write("", TOP)
    assert run(project, "lock")[0] == 0
    edit(file, "handler =", 'deprecated = true\ntimeout = "1s"\nhandler =')  # These promise nothing.
    assert run(project, "check")[0] == 0

    edit(file, "..20", "..10")
    refusal = "note-1.0.0.toml:2: note 1.0.0 is locked, and has changed (input.text: maxLength went from 20 to 10)"
    assert refusal in project.run("serve").stderr
    assert [(code, refusal in said) for code, said in (run(project, "check"), run(project, "lock"))] == [(1, True)] * 2
    assert "breaking    input.text" in run(project, "diff")[1]

    edit(file, '"1.0.0"', '"1.1.0"')
    assert [(code, "needs version 2.0.0" in said) for code, said in (run(project, "check"), run(project, "lock"))] == [
        (1, True)
    ] * 2
    assert "a breaking change needs version 2.0.0" in project.run("serve").stderr
    (change,) = json.loads(project.cli("contracts", "diff", "note@1.0.0", "note@1.1.0", "--json").stdout)
    assert (change["kind"], change["where"], change["rule"]) == ("breaking", "input.text", "bound")

    edit(file, "..10", "..20", ":sensitive", "")
    assert [run(project, *args)[0] for args in (["check"], ["lock"], ["lock", "--reviewed"], ["check"])] == [1, 1, 0, 0]

    edit(project.folder / "sayso.lock", '"maxLength": 20', '"maxLength": 21')
    assert 'the entry "note@1.0.0" does not match its hash' in run(project, "check")[1]


def test_bare_files_are_enough_for_check_and_diff(project):
    for name, version, errors in (("a", "1.0.0", []), ("b", "1.1.0", ["GONE"]), ("c", "2.0.0", ["GONE"])):
        bare = {"name": "t", "version": version, "input": {"id": "string:uuid"}, "output": {}, "errors": errors}
        (project.folder / f"{name}.json").write_text(json.dumps(bare))
    assert (
        project.run("contracts", "diff", "a.json", "b.json").stdout.splitlines()[1]
        == "  breaking    errors.GONE: added"
    )
    assert [project.run("contracts", "check", "a.json", other).returncode for other in ("b.json", "c.json")] == [1, 0]
    project.write("", 'contracts = ["a.json", "c.json"]')
    assert run(project, "check")[0] == 0


def test_traffic_counts_the_calls_that_a_new_version_would_refuse_by_agent(project):
    handlers(project, "def note(**fields): pass")
    contract(project, "note", input=NOTE, python="note")
    main, other = serve(project).client(), project.client(key=OTHER_KEY)
    for client, arguments in [
        (main, {"text": "short"}),
        (main, {"text": "rather too long"}),
        (main, {"text": "also much too long"}),
        (main, {"wrong": "even then"}),
        (other, {"text": "short", "card": "123"}),
    ]:
        client.post("note", arguments)
    contract(project, "note", version="2.0.0", input=NOTE.replace("20", "10").replace("8", "4"), python="note")
    code, said = run(project, "check", "--traffic")
    assert [line.split()[2:] for line in said.splitlines() if line.startswith("note 2.0.0")] == [
        ["main", "1.x", "3", "2", "0", "text", "(2)"],
        ["other", "1.x", "1", "0", "1"],
    ]
    assert (code, 'would refuse 2 of 3 calls by "main"' in said) == (0, True)


def test_a_reload_does_not_take_the_loss_of_a_lock_or_of_a_narrowing(project):
    file = contract(project, "narrow", 'handler = { tool = "s.echo" }')
    project.write(scripted(), TOP)
    run(project, "lock")
    client = serve(project, scripted()).client()
    for gone in (file, project.folder / "sayso.lock"):
        gone.unlink()
        until(lambda: any(f"{gone.name}: the file is gone" in line for line in project.status["reload_failed"]))  # noqa: B023
    assert client.call("s_echo").code == "DENIED"
    assert (project.cli("reload").exit_code, client.call("s_echo").code) == (0, "ok")


def test_a_relay_serves_contracts_and_the_last_good_ones_if_a_file_is_broken(project):
    handlers(project, "def note(**fields): pass")
    file = contract(project, "note", input=NOTE, python="note")
    project.write("", TOP, AGENT)
    for _ in range(2):
        assert project.relay("--agent", "main").initialize().call("note", {"text": "a"}).facts == {}
        project.cli("stop")
        file.write_text("name = ")
        (project.folder / "handlers.py").write_text("def (")


def test_a_log_from_before_contracts_gains_their_view(project):
    project.serve().client().call("s_echo")
    project.stop()
    with closing(sqlite3.connect(project.log)) as db:
        db.execute("DROP VIEW contract_calls")
    assert (
        project.cli("audit", "verify").exit_code
        == project.cli("audit", "show", project.calls()[0]["id"]).exit_code
        == 0
    )
    assert project.cli("audit", "sql", "SELECT count(*) FROM contract_calls").stdout.split()[-1] == "0"
    project.start().stop()
    assert (project.sql("SELECT * FROM contract_calls"), len(project.calls())) == ([], 1)
    with closing(sqlite3.connect(project.log)) as db:
        db.executescript("DROP VIEW contract_calls; CREATE VIEW contract_calls AS SELECT 1")
    assert "`contract_calls` was changed" in project.cli("audit", "verify").stdout


def test_two_harmless_steps_do_not_add_up_to_a_break(project):
    project.write("", TOP)
    for version, output in (("1.0.0", '{ x = "string:optional" }'), ("1.1.0", "{}")):
        contract(project, "t", version=version, output=output)
        assert run(project, "lock", "--reviewed")[0] == 0
    contract(project, "t", version="1.2.0", output='{ x = "integer" }')
    assert "t 1.0.0 -> 1.2.0: a breaking change" in run(project, "check")[1]


def test_traffic_is_tried_against_its_own_major_too_and_a_masked_value_counts_only_if_its_field_changed(project):
    handlers(project, "def note(**fields): pass")
    contract(project, "note", input=NOTE, python="note")
    serve(project, agent='versions = { note = "1" }').client().post("note", {"text": "rather too long", "card": "123"})
    project.stop()
    contract(project, "note", version="1.1.0", input=NOTE.replace("20", "10"), python="note")
    contract(project, "note", version="2.0.0", input=NOTE.replace("20", "30"), python="note")
    said = run(project, "check", "--traffic")[1]
    rows = [line.split()[1:7] for line in said.splitlines() if " main " in line]
    assert rows == [["1.1.0", "main", "1.x", "1", "1", "0"], ["2.0.0", "main", "1.x", "1", "0", "0"]]
    assert (
        ':2: note 1.1.0 would refuse 1 of 1 call by "main"' in said
        and "sayso.lock: warning: there is no such file" in said
    )


def test_a_misspelt_argument_does_not_leave_a_tool_unnarrowed(project):
    contract(project, "narrow", 'handler = { tool = "s.refund", fixed = { amount = 1, not = "x" } }')
    code, said = run(project.write(scripted(), TOP), "check")
    assert (code, 'has no argument "not"; did you mean "note"?' in said) == (1, True)
