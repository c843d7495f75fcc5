"""`sayso contracts`: listing, comparing, checking and locking them."""

from typing import TYPE_CHECKING

import click

from sayso_adapters.cli import drafting
from sayso_adapters.cli.context import FAILED, Stop, config_option, config_path, json_option
from sayso_adapters.cli.output import counted, note, plain, print_json, print_problems, table

if TYPE_CHECKING:
    from sayso.config.load import Config


@click.group(commands=[drafting.new, drafting.import_contracts])
def contracts() -> None:
    """Write, compare, check and lock versioned contracts."""


@contracts.command("list")
@config_option
@json_option
def list_contracts(given: str | None, as_json: bool) -> None:
    """Show every version of every contract."""
    from sayso.config.source import shown

    config = _config(given)
    lock = config.shelf.lock
    records = [
        {
            "name": one.spec.name,
            "version": one.spec.version,
            "effect": one.spec.effect,
            "handler": one.handled_by,
            "locked": bool(lock and one in lock),
            "changed": bool(lock and any(lock.changed([one]))),
            "deprecated": one.spec.deprecated is not None,
            "hash": one.hash,
            "file": shown(one.source.path),
        }
        for one in config.contracts
    ]
    if as_json:
        return print_json(records)
    rows = []
    for one in records:
        state = "locked, but changed" if one["changed"] else "locked" if one["locked"] else "unlocked"
        state += ", deprecated" if one["deprecated"] else ""
        rows.append((one["name"], one["version"], one["effect"], state, one["handler"] or "none"))
    return table(("CONTRACT", "VERSION", "EFFECT", "STATE", "HANDLER"), rows, fit=False)


@contracts.command()
@click.argument("old", required=False)
@click.argument("new", required=False)
@config_option
@json_option
def diff(old: str | None, new: str | None, given: str | None, as_json: bool) -> None:
    """Name each change as breaking, compatible or needing review.

    \b
    sayso contracts diff                  what is not locked yet, against the version before
    sayso contracts diff NAME             each version of one contract, against the one before
    sayso contracts diff OLD NEW          two files, or two of NAME@VERSION
    """
    from sayso.contracts.history import Step, steps
    from sayso_adapters.cli.comparing import interface_of, print_step, step_record

    if old and new:
        before, after = (interface_of(text, lambda: _config(given)) for text in (old, new))
        found = [Step(before, after)]
    else:
        shelf = _config(given).shelf
        if old and old not in shelf.contracts:
            raise Stop(f'there is no contract "{old}"; to compare files or versions, name two')
        found = [step for step in steps(shelf.contracts, shelf.lock) if (step.name == old if old else not step.locked)]
    if as_json:
        return print_json(record for step in found for record in step_record(step))
    for step in found:
        print_step(step)
    if not found:
        click.echo("there is no earlier version to compare with" if old else "no unlocked version has an earlier one")
    return None


@contracts.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--traffic", is_flag=True, help="Count the logged calls that the newest versions would refuse.")
@config_option
@json_option
def check(files: tuple[str, ...], traffic: bool, given: str | None, as_json: bool) -> None:
    """Fail if a version number is too small for its changes, or a locked version has changed.

    With FILEs, those are checked against each other, and no config is read.
    """
    from sayso.config.source import ConfigError, Problem
    from sayso.contracts.history import steps
    from sayso_adapters.cli.comparing import print_step, standalone, surroundings, traffic_problems

    if files and traffic:
        raise click.UsageError("--traffic reads a config's log, so it takes no FILE")
    try:
        config = None if files else _config(given, handlers=True)
        found, lock = (config.contracts, config.shelf.lock) if config else (standalone(files), None)
    except ConfigError as error:
        if as_json:
            print_problems(error.problems, as_json)
        raise
    problems: list[Problem] = [*(config.shelf.problems if config else ()), *(lock.broken_by(found) if lock else ())]
    for step in steps(found, lock):
        if problem := step.problem(reviewed=step.locked):
            problems.append(problem)
        if (problem or step.rewritten) and not as_json:
            print_step(step)
    problems += surroundings(config) if config else ()
    if config and traffic:
        problems += traffic_problems(config, quiet=as_json)
    print_problems(problems, as_json)
    errors = sum(problem.severity == "error" for problem in problems)
    summary = f"{counted(len(list(found)), 'version')} of {counted(len(found.versions), 'contract')} checked"
    click.echo(f"{summary}: {counted(errors, 'error')}, {counted(len(problems) - errors, 'warning')}", err=as_json)
    if errors or not found:
        raise click.exceptions.Exit(FAILED)


@contracts.command()
@click.option("--reviewed", is_flag=True, help="The changes that need review harm no caller.")
@config_option
def lock(reviewed: bool, given: str | None) -> None:
    """Record each version's hash. From then on, that version cannot change."""
    from sayso.config.source import shown
    from sayso.contracts.history import steps
    from sayso.contracts.lock import Lock
    from sayso_adapters.cli.comparing import print_step

    config = _config(given)
    before, problems = config.shelf.lock or Lock(None), []
    for step in steps(config.contracts, before):
        if not step.locked and (problem := step.problem(reviewed=reviewed)):
            print_step(step)
            problems.append(problem)
    if problems := [*before.broken_by(config.contracts), *problems]:
        raise Stop("\n".join([*map(str, problems), "nothing was locked"]), FAILED)
    if fresh := [contract for contract in config.contracts if contract not in before]:
        before.write(config.lock_file, fresh)
        note(f"lock: {shown(config.lock_file)}")
    click.echo("\n".join(f"locked {one} {one.hash[:12]}" for one in fresh) or "there is nothing new to lock")


@contracts.command()
@click.argument("operation")
@click.option("--force", is_flag=True, help="Even if it succeeded.")
@config_option
def release(operation: str, force: bool, given: str | None) -> None:
    """Free an operation's idempotency key, so that a repeat of it runs."""
    from sayso_adapters.cli.operator import ask_broker

    ask_broker(
        config_path(given, working_folder=True), "POST", "contracts/release", {"operation": operation, "force": force}
    )
    click.echo(plain(f"released {operation}"))


def _config(given: str | None, *, handlers: bool = False) -> "Config":
    from sayso.config.load import load

    config = load(config_path(given, working_folder=True), serving=False, handlers=handlers, drafting=True)
    if not config.settings.contracts:
        raise Stop('the config has no "contracts"; `sayso contracts new NAME` writes a first one')
    return config
