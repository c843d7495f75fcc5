"""The official conformance suite, against both sides of Sayso."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT, TESTS, free_port, listening, needs_node_22, rule, until

SUITE = TESTS / "node/node_modules/@modelcontextprotocol/conformance"
pytestmark = [needs_node_22, pytest.mark.slow]


def scored(revision, side):
    block = re.search(rf"^{side}:\n((?:\s+[-#].*\n)+)", (SUITE / f"requirements/{revision}.yaml").read_text(), re.M)[1]
    return re.findall(r"^\s+- (\S+)", block, re.M)


def run(folder, *arguments):
    """What the suite printed, and the checks that it wrote."""
    command = ["node", SUITE / "dist/index.js", *arguments, "-o", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"NO_COLOR": "1"})
    checks = {
        re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", f.parent.name): json.loads(f.read_text())
        for f in folder.rglob("checks.json")
    }
    return result, checks


def flaws(checks):
    return [(c["id"], c["status"], c.get("errorMessage")) for c in checks if c["status"] in ("FAILURE", "WARNING")]


@pytest.mark.parametrize(("transport", "path"), [("http", "/mcp"), ("stdio", "/mcp/s")])
@pytest.mark.parametrize(("revision", "count"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_the_server_suite(project, revision, count, transport, path):
    server = f"command = '{sys.executable}'\nargs = ['{TESTS}/servers/complete.py']"
    if transport == "http":
        project.spawn([sys.executable, TESTS / "servers/complete.py", str(port := free_port())])
        server = until(lambda: listening(port), 30) and f'url = "http://127.0.0.1:{port}/mcp"'
    project.serve(f'[servers.s]\n{server}\nprefix = ""\n{rule("all", "allow", tools="*")}', 'anonymous = "main"')
    if revision > "2026":  # The suite waits only 600 ms for a stream, and a process takes longer to start.
        assert project.client("modern", key=None).call("test_simple_text").code == "ok"
    url = project.url.replace("/mcp", path)
    _, checks = run(project.folder / "results", "server", "--url", url, "--requirements", revision)
    names = scored(revision, "server")
    assert len(names) == count
    assert {name: flaws(checks[name]) for name in names if flaws(checks[name])} == {}

    # No pass is an empty one: each scenario checked something, and each call reached the server and did its work.
    assert [name for name in names if not any(check["status"] == "SUCCESS" for check in checks[name])] == []
    assert [c["id"] for name in names for c in checks[name] if c["status"] == "SKIPPED"] == []
    known = set(project.client("modern", key=None).tools())
    calls = [call for call in project.calls() if call["tool"].removeprefix("s.") in known or ":" in call["tool"]]
    assert {call["status"] for call in calls} == {"ok", "error"}
    failing = {call["tool"] for call in calls} - {call["tool"] for call in calls if call["status"] == "ok"}
    assert failing <= {"s.test_error_handling", "s.test_missing_capability"}
    assert {"resource:s", "prompt:s", "sampling:s", "s.test_simple_text"} <= {call["tool"] for call in calls}


def client_scenarios(auth):
    revisions = ("2025-11-25", "2026-07-28") if SUITE.exists() else ()
    return [(r, name) for r in revisions for name in scored(r, "client") if name.startswith("auth/") == auth]


@pytest.mark.parametrize(("revision", "scenario"), client_scenarios(auth=False) + client_scenarios(auth=True))
def test_the_client_suite(tmp_path, revision, scenario):
    assert len(client_scenarios(auth=False)) == 11
    command = f"{sys.executable} -m tests.conformance.client"
    result, checks = run(tmp_path, "client", "--command", command, "--scenario", scenario, "--spec-version", revision)
    (checks,) = checks.values()
    assert (flaws(checks), result.returncode) == ([], 0), result.stderr[-3000:]
    assert any(check["status"] == "SUCCESS" for check in checks)
