"""What `sayso contracts diff` and `check` read and print."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from sayso.catalog import Catalog
from sayso.config.load import Config
from sayso.config.source import Problem
from sayso.config.variables import Variables
from sayso.contracts.changes import least_version
from sayso.contracts.contract import Interface
from sayso.contracts.history import Step, interfaces
from sayso.contracts.loading import Loading
from sayso.contracts.registry import Contracts
from sayso.contracts.traffic import traffic
from sayso.state import StateDir
from sayso_adapters.cli.context import Stop
from sayso_adapters.cli.definitions import pins_to_check
from sayso_adapters.cli.output import counted, plain, table
from sayso_audit.reader import Reader
from sayso_policies.conditions import suggest_or_list

_COLOURS = {"breaking": "red", "review": "yellow", "compatible": "green"}


def standalone(files: Sequence[str]) -> Contracts:
    paths = [Path(os.path.abspath(file)) for file in dict.fromkeys(files)]
    return Loading(paths[0].parent, Variables({})).contracts(paths, None)


def interface_of(text: str, config: Callable[[], Config]) -> Interface:
    """A file's one contract, or `NAME@VERSION` from the config or its lock."""
    if "@" not in text or os.path.exists(text):
        if len(found := list(standalone([text]))) != 1:
            raise Stop(f"{text} declares {counted(len(found), 'contract')}; name one as NAME@VERSION")
        return found[0].interface
    shelf = config().shelf
    if text not in (known := interfaces(shelf.contracts, shelf.lock)):
        raise Stop(f'there is no "{text}"{suggest_or_list(text, known)}')
    return known[text]


def print_step(step: Step) -> None:
    against = "as it was locked" if step.rewritten else step.old
    click.secho(plain(f"{step.name} {against} -> {step.new}"), bold=True)
    for change in step.changes:
        click.echo(
            f"  {click.style(f'{change.kind:10}', fg=_COLOURS[change.kind])}  {plain(f'{change.where}: {change.text}')}"
        )
    least = least_version(step.old, step.changes)
    unsure = ", if the review finds no harm" if step.changes and step.changes[0].kind == "review" else ""
    click.echo(f"  needs version {least} or later{unsure}" if step.changes else "  no changes")


def step_record(step: Step) -> Iterator[dict[str, Any]]:
    return ({"name": step.name, "old": str(step.old), "new": str(step.new), **one._asdict()} for one in step.changes)


def surroundings(config: Config) -> list[Problem]:
    """What is amiss between the contracts and the lock file, the policy and the servers' tools."""
    leaning = config.contracts.behind or any(
        one.postcondition and not one.postcondition.version for one in config.contracts
    )
    problems = Catalog(config, pins_to_check(config) if leaning else {}).contract_problems
    if config.contracts and not config.shelf.lock:
        text = "there is no such file, so nothing holds a version to its past; run `sayso contracts lock`"
        return [*problems, Problem(config.lock_file, None, text, "warning")]
    return problems


def traffic_problems(config: Config, *, quiet: bool) -> list[Problem]:
    """Refusals are an error for calls that would get the version unasked: those to the same major."""
    with Reader(StateDir(config.state_dir).log) as reader:
        found = traffic(reader, config.contracts)
    rows, problems = [], []
    for (contract, agent, major), counts in found.items():
        fields = ", ".join(f"{field or 'the object'} ({times:,})" for field, times in counts.fields.most_common(5))
        rows.append(
            (contract, agent, f"{major}.x", f"{counts.calls:,}", f"{counts.refused:,}", f"{counts.masked:,}", fields)
        )
        if counts.refused and contract in config.contracts.allowed(contract.spec.name, agent):
            calls = f'{counted(counts.calls, "call")} by "{agent}" to {major}.x'
            text = f"{contract} would refuse {counts.refused:,} of {calls}"
            problems.append(contract.problem(("version",), text, warning=major != contract.major))
    if rows and not quiet:
        table(("CONTRACT", "AGENT", "CALLED", "CALLS", "WOULD REFUSE", "MASKED", "BECAUSE OF"), rows, fit=False)
    elif not quiet:
        click.echo("the log has no calls to earlier versions")
    return problems
