"""`sayso check`: the decision on a call, without running or logging it."""

import os
from typing import Any

import click

from sayso_adapters.cli.context import BAD_USAGE, Stop, config_option, json_option
from sayso_adapters.cli.output import coloured, note, plain, print_difference, print_json, print_json_line


@click.command()
@click.argument("tool", required=False)
@click.argument("arguments", default="{}")
@click.option("--agent", help="The agent that calls. By default the anonymous one, else the first.")
@click.option("--subject", default="{}", metavar="JSON", help="Whom the agent acts for.")
@click.option(
    "--jsonl", metavar="FILE", help="Decide one call a line, and print one line for each. - is standard input."
)
@config_option
@json_option
def check(
    tool: str | None,
    arguments: str,
    agent: str | None,
    subject: str,
    jsonl: str | None,
    given: str | None,
    as_json: bool,
) -> None:
    """Explain the decision on a call, without running it.

    \b
    sayso check git.git_log '{"repo_path": ".", "max_count": 500}'
    sayso check --jsonl calls.jsonl
    """
    from sayso.rehearsal import UnknownAgent
    from sayso_adapters.cli.checking import Checker, as_record, read_object
    from sayso_policies.conditions import suggest

    if (tool is None) == (jsonl is None):
        raise click.UsageError("give either a TOOL and its ARGUMENTS as JSON, or --jsonl FILE")
    checker = Checker(given)
    try:
        acting_for = read_object("--subject", subject)
        if tool is None:
            assert jsonl
            return _each_line(checker.lines(jsonl, agent, acting_for))
        read_object("ARGUMENTS", arguments)
        checked = checker.check(tool, os.fsencode(arguments), agent, acting_for, None)
    except UnknownAgent as error:
        raise Stop(error) from None
    if as_json:
        return print_json([as_record(checked.decision)])
    name = checked.tool.name if checked.tool else tool
    version = f" {checked.tool.version}" if checked.tool and checked.tool.version else ""
    click.echo(f'{coloured(checked.decision.verdict)}: {plain(name)}{version}, for the agent "{checked.agent}"')
    if found := checked.tool:
        source = {
            "config": "[tools]",
            "contract": "its contract",
            "annotations": "its annotations",
            "name": "its name",
        }[found.effect_source]
        click.echo(f"  effect: {found.effect}, from {source}")
    for reason in checked.decision.reasons:
        verdict = f"would {reason.verdict}" if reason.watch else reason.verdict
        place = checker.config.rule_places.get(reason.name) if reason.source == "rule" else None
        where = f" ({place.problem('name', '').place})" if place else ""
        click.echo(plain(f'  {verdict}: {reason.source} "{reason.name}"{where}: {reason.text}'))
    if pin := checker.catalog.pins.get(name):
        print_difference(pin.difference())
    if found is None and (hint := suggest(tool, checker.catalog.tools)):
        note(hint.removeprefix("; "))
    if found and found.schema is None and found.schema_hash is None:
        note("no server is known to have this tool, so it was judged by its name and [tools] alone")
    return None


def _each_line(records: Any) -> None:
    unreadable = False
    for record in records:
        print_json_line(record)
        if "error" in record:
            unreadable = True
            note(record["error"])
    if unreadable:
        raise click.exceptions.Exit(BAD_USAGE)
