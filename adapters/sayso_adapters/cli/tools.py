"""`sayso tools list` and `sayso tools accept`."""

import click

from sayso_adapters.cli.context import Stop, config_option, config_path, json_option
from sayso_adapters.cli.output import counted, plain, print_difference, print_json, table


@click.group()
def tools() -> None:
    """List the tools, and accept changes to them."""


@tools.command("list")
@click.option("--agent", help="The agent to show the policy for. By default the anonymous one, else the first.")
@config_option
@json_option
def list_tools(agent: str | None, given: str | None, as_json: bool) -> None:
    """Show each tool's effect, where that came from, and what the policy would do with it."""
    from sayso.config.load import load
    from sayso.rehearsal import Rehearsal, UnknownAgent
    from sayso_adapters.cli.definitions import fresh_pins

    config = load(config_path(given), serving=False)
    rehearsal = Rehearsal(config, fresh_pins(config))
    catalog = rehearsal.catalog
    try:
        picked = (catalog.contracts.pick(name, rehearsal.agent(agent)) for name in catalog.contracts.versions)
        listed = {one.spec.name: catalog.tool_of(one) for one in picked if one and one.served}
        listed |= {name: catalog.tools[name] for name in catalog.pins}
        records = [
            {
                "name": name,
                "exposed_as": catalog.exposed.get(name, name),
                "effect": tool.effect,
                "effect_source": tool.effect_source,
                "labels": tool.labels,
                "changed": name in catalog.pins and catalog.pins[name].changed is not None,
                "policy": rehearsal.outlook(agent, tool),
            }
            for name, tool in listed.items()
        ]
    except UnknownAgent as error:
        raise Stop(error) from None
    if as_json:
        print_json(records)
        return
    rows = (
        (
            r["name"],
            r["exposed_as"],
            r["effect"],
            r["effect_source"],
            f"{r['policy']}{' (changed)' * bool(r['changed'])}",
        )
        for r in records
    )
    table(("TOOL", "CLIENTS SEE", "EFFECT", "FROM", "POLICY"), rows, fit=False)


@tools.command()
@click.argument("patterns", nargs=-1, metavar="[TOOL]...")
@click.option("--yes", is_flag=True, help="Accept without asking.")
@config_option
def accept(patterns: tuple[str, ...], yes: bool, given: str | None) -> None:
    """Show how tools have changed since they were pinned, and pin the new definitions."""
    from sayso.catalog import Catalog
    from sayso.config.load import load
    from sayso.state import Busy, StateDir
    from sayso_adapters.cli.definitions import fresh_pins
    from sayso_adapters.cli.operator import ask_broker
    from sayso_policies.conditions import suggest
    from sayso_policies.rules import matches

    config = load(config_path(given), serving=False)
    catalog = Catalog(config, fresh_pins(config))
    pins, wanted = catalog.pins, set() if patterns else set(catalog.pins)
    for pattern in patterns:
        named = {n for n in pins if matches(n, [pattern, f"{pattern}.*"]) or catalog.exposed[n] == pattern}
        if not named:
            raise Stop(f'"{pattern}" matches no tool{suggest(pattern, pins)}')
        wanted |= named
    changed = {name: pin.changed.hash for name, pin in pins.items() if pin.changed and name in wanted}
    if not changed:
        click.echo(f"no {'such ' * bool(patterns)}tool has changed")
        return
    for name in changed:
        click.secho(plain(name), bold=True)
        print_difference(pins[name].difference())
    if not yes:
        click.confirm(f"Accept {counted(len(changed), 'change')}?", abort=True)
    try:
        with StateDir(config.state_dir).owned():
            import uvloop

            from sayso_adapters import wiring

            uvloop.run(wiring.accept(config, changed))
    except Busy:
        ask_broker(config.path, "POST", "tools/accept", {"tools": changed})
    click.echo(f"accepted {counted(len(changed), 'change')}")
