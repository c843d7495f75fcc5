"""The reference pages are checked against the code."""

import re
import shlex
import tomllib

import click
import pytest

from sayso.config import settings
from sayso.config.load import load
from sayso.config.source import Source
from sayso.config.variables import Variables
from sayso.contracts.building import build
from sayso.contracts.settings import ContractSettings
from sayso_adapters.cli.root import sayso
from sayso_adapters.mcp.upstream.children import INHERITED
from sayso_policies.conditions import GATHERED, GIVEN
from tests.harness import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
PAGES["shop"] = ROOT / "examples/shop/README.md"
TEXT = {name: page.read_text() for name, page in PAGES.items()}
CONTRACT_PAGES = "".join(TEXT[name] for name in ("contracts.md", "handlers.md", "versions.md"))


def commands(group, path="sayso"):
    for name, command in group.commands.items():
        yield from (
            commands(command, f"{path} {name}") if isinstance(command, click.Group) else [(f"{path} {name}", command)]
        )


def missing(names, *pages):
    return [name for name in names if not any(re.search(rf"`\[*{re.escape(name)}\b", TEXT[page]) for page in pages)]


def test_every_command_and_option_is_documented():
    found = dict(commands(sayso))
    options = {
        (param.secondary_opts or param.opts)[-1]
        for command in found.values()
        for param in command.params
        if isinstance(param, click.Option) and not param.hidden
    }
    assert missing([*found, *options], "commands.md") == []
    assert [
        name for name, command in found.items() if not any("--config" in param.opts for param in command.params)
    ] == []


def test_every_key_and_variable_is_documented():
    tables = [
        value for value in vars(settings).values() if isinstance(value, type) and issubclass(value, settings.Table)
    ]
    assert (
        missing({key for table in tables for key in table.model_fields}, "config.md", "policy.md", "tracing.md") == []
    )
    tables = [one for one in settings.Table.__subclasses__() if one.__module__ == ContractSettings.__module__]
    keys = {key for table in tables for key in table.model_fields}
    assert len(tables) == 4 and not [key for key in keys if not re.search(rf"(?m)`{key}`|^{key} =", CONTRACT_PAGES)]
    assert missing(GIVEN | GATHERED, "policy.md") == missing(INHERITED, "gateway.md") == []


@pytest.mark.parametrize("name", PAGES)
def test_examples_load_and_links_lead_somewhere(name, tmp_path):
    (tmp_path / "c.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", TEXT[name], re.DOTALL)))
    assert load(tmp_path / "c.toml").warnings == []
    for text in re.findall(r"```toml contract\n(.*?)```", TEXT[name], re.DOTALL):
        source = Source(tmp_path / "contract.toml", text)
        if "name" in source.data:
            assert build(source, Variables({})).input.shape.names
        else:
            ContractSettings.model_validate({"name": "t", "version": "1.0.0", "input": {}, "output": {}} | source.data)
    for text in re.findall(r"```toml agent\n(.*?)```", TEXT[name], re.DOTALL):
        assert settings.Settings.model_validate(tomllib.loads(text)).agents
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[name]):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        assert not anchor or re.search(
            rf"^#+ [`[]*{anchor.replace('-', '.`?')}[]`]*$", path.read_text(), re.I | re.M
        ), anchor


def test_the_commands_on_the_log_page_run(project):
    project.serve().client().call("s_echo")
    lines = re.findall(r"^sayso (audit .*)", TEXT["log.md"], re.MULTILINE)
    assert [len(project.cli(*shlex.split(line)).stdout.splitlines()) > 1 for line in lines] == [True] * 4
