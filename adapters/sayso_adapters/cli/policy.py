"""`sayso policy check` and `sayso policy test`."""

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, json_option, project_config
from sayso_adapters.cli.output import counted, note, plain, print_json, print_problems


@click.group()
def policy() -> None:
    """Check the policy against its tools, and run its tests."""


@policy.command("check")
@config_option
@json_option
def check(given: str | None, as_json: bool) -> None:
    """Check every rule against the schemas of the tools that it names."""
    from sayso.catalog import Catalog
    from sayso.config.source import ConfigError
    from sayso_adapters.cli.definitions import pins_to_check

    try:
        config = project_config(given)
    except ConfigError as error:
        if as_json:
            print_problems(error.problems, as_json)
        raise
    catalog = Catalog(config, pins_to_check(config))
    problems = sorted([*config.warnings, *catalog.problems], key=lambda problem: (problem.file, problem.line or 0))
    print_problems(problems, as_json)
    for server in catalog.unseen:
        note(f'server "{server}" has never answered, so rules on its tools were not checked against them')
    errors = sum(problem.severity == "error" for problem in problems)
    if not as_json:
        tools = counted(len(catalog.pins) + len(catalog.contracts.versions), "tool")
        checked = f"{counted(len(config.policy.rules), 'rule')} checked against {tools}"
        click.echo(f"{checked}: {counted(errors, 'error')}, {counted(len(problems) - errors, 'warning')}")
    if errors:
        raise click.exceptions.Exit(FAILED)


@policy.command("test")
@config_option
@json_option
def test(given: str | None, as_json: bool) -> None:
    """Run the policy's [[tests]], and list the rules that none of them reaches."""
    from sayso.config.source import refuse_errors
    from sayso.rehearsal import Rehearsal
    from sayso_adapters.cli.definitions import pins_to_check

    config = project_config(given)
    rehearsal = Rehearsal(config, pins_to_check(config))
    refuse_errors(rehearsal.catalog.problems)
    if not config.tests:
        raise Stop('there are no [[tests]]; each needs a "tool", its "args" and the decision to "expect"', FAILED)
    trials = list(rehearsal.trials())
    reached = {r.name for trial in trials if trial.decision for r in trial.decision.reasons if r.source == "rule"}
    unreached = [rule.name for rule in config.policy.rules if rule.name not in reached]
    failed = [trial for trial in trials if trial.failure]
    if as_json:
        print_json(
            {
                "name": trial.example.name,
                "tool": trial.example.tool,
                "expect": trial.example.expect,
                "decision": trial.decision and trial.decision.verdict,
                "passed": not trial.failure,
                "failure": trial.failure,
            }
            for trial in trials
        )
    else:
        for trial in failed:
            click.echo(plain(trial.place.problem("expect", str(trial.failure))))
    for trial in trials:
        if trial.doubt:
            click.echo(plain(trial.place.problem("expect", trial.doubt, warning=True)), err=as_json)
    for name in unreached:
        click.echo(plain(config.rule_places[name].problem("name", "no test reaches it", warning=True)), err=as_json)
    click.echo(f"{len(trials) - len(failed)} passed, {len(failed)} failed", err=as_json)
    if failed:
        raise click.exceptions.Exit(FAILED)
