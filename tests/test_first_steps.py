"""What a newcomer does first: the demo, the example config, and installing."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT, free_port

UV = [sys.executable, "-m", "uv", "-q"]


def check_demo(output):
    for part in ("< Ship on Friday.", "< DENIED", "< APPROVAL_PENDING", "payroll.txt, todo.txt", "(7 calls): no edit"):
        assert part in output
    assert "[amount_cents] expected a whole number" in output and '"result.refunded_cents": 500' in output
    assert len(ids := re.findall(r'"refund_id":"(.*?)"', output)) == 2 and ids[0] == ids[1]
    assert len(output.splitlines()) <= 40


def test_the_demo(project):
    result = project.run("demo")
    assert (result.returncode, list(project.folder.iterdir())) == (0, [])
    check_demo(result.stdout)


@pytest.mark.parametrize("real_uvx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_example_config(project, monkeypatch, real_uvx):
    if real_uvx:
        monkeypatch.setenv("HOME", str(project.folder))
    else:  # The same servers are installed here, so this stand-in needs no network.
        (project.folder / "uvx").write_text(f'#!/bin/sh\nexec "{os.path.dirname(sys.executable)}/$1"\n')
        (project.folder / "uvx").chmod(0o755)
        monkeypatch.setenv("PATH", f"{project.folder}{os.pathsep}{os.environ['PATH']}")
    project.config.write_text((ROOT / "config.example.toml").read_text().replace(":7297", f":{free_port()}"))
    assert project.run("policy", "check").stdout.endswith("0 errors, 0 warnings\n")
    assert project.cli("policy", "test").stdout == "4 passed, 0 failed\n"
    client = project.start().client(key=project.cli("keys", "show").stdout.strip())
    assert json.loads(client.call("time_get_current_time", {"timezone": "UTC"}).text)["timezone"] == "UTC"
    assert client.call("git_git_create_branch", {"repo_path": ".", "branch_name": "release/1"}).code == "DENIED"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_sayso_runs_the_demo_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*UV, "build", "--out-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*UV, "venv", "-p", sys.executable, tmp_path / "env"], check=True)
    subprocess.run(
        [*UV, "pip", "install", "-p", tmp_path / "env", "-c", ROOT / "constraints.txt", requirement], check=True
    )
    check_demo(subprocess.check_output([tmp_path / "env/bin/sayso", "demo"], cwd=tmp_path, text=True))
