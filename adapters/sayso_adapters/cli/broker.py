"""Commands that run a broker, or look at one that runs."""

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, config_path, json_option, state_of
from sayso_adapters.cli.output import counted, note, plain, print_json, table


@click.command()
@config_option
def demo(given: str | None) -> None:
    """See Sayso at work, in a scratch folder."""
    from sayso_adapters.demo.script import run

    run()


@click.command()
@click.option("--background", is_flag=True, hidden=True)  # How a relay starts it.
@config_option
def serve(background: bool, given: str | None) -> None:
    """Start the servers, and serve their tools behind the policy."""
    from sayso_adapters.cli import serving

    path = config_path(given, working_folder=True)
    serving.in_background(path) if background else serving.in_foreground(path)


@click.command()
@click.argument("server", required=False)
@click.option("--agent", help="The agent that the client is. With several, this or SAYSO_KEY says which.")
@config_option
def stdio(server: str | None, agent: str | None, given: str | None) -> None:
    """Be an MCP server on stdio, starting the broker if need be."""
    from sayso_adapters.relay.stdio import run

    raise click.exceptions.Exit(run(str(config_path(given)), server, agent))


@click.command()
@config_option
def stop(given: str | None) -> None:
    """Stop the running broker, once its calls are over."""
    import time

    from sayso_adapters.cli.operator import ask_broker

    state = state_of(path := config_path(given))
    if (running := state.announcement()) is None:
        click.echo("no broker is running")
        return
    ask_broker(path, "POST", "stop")
    deadline = time.monotonic() + 30
    while state.announcement() == running:
        if time.monotonic() > deadline:
            raise Stop("the broker is still stopping", FAILED)
        time.sleep(0.05)
    click.echo("stopped")


@click.command()
@config_option
@json_option
def status(given: str | None, as_json: bool) -> None:
    """Show the running broker and its servers."""
    from sayso_adapters.cli.operator import ask_broker

    state = ask_broker(config_path(given), "GET", "status")
    if as_json:
        print_json([state])
        return
    click.echo(f"Sayso {state['version']}, process {state['pid']}, {counted(state['sessions'], 'session')}")
    click.echo(f"policy {state['policy_hash'][:12]}, {counted(state['rules'], 'rule')}")
    if served := state.get("contracts"):
        click.echo(f"serving {counted(len(served), 'contract version')}")
    for title, lines in (
        ("calls are refused", list(filter(None, [state["log_problem"]]))),
        ("the last reload failed, and the config before it is in force", state["reload_failed"]),
        ("watch mode: the policy is not enforced for", state["watched"]),
        ("rules that do not fit their tools", state["policy_errors"]),
    ):
        if lines:
            click.echo("\n  ".join([f"{title}:", *map(plain, lines)]))
    columns = ("name", "state", "tools", "connections", "last_error")
    rows = ([server[column] for column in columns] for server in state["servers"])
    table(("SERVER", "STATE", "TOOLS", "CONNECTIONS", "LAST ERROR"), rows, fit=False)


@click.command()
@config_option
def reload(given: str | None) -> None:
    """Reload now, even files that were emptied or removed."""
    from sayso_adapters.cli.operator import ask_broker

    answer = ask_broker(config_path(given), "POST", "reload")
    for warning in answer["warnings"]:
        note(warning)
    click.echo(f"reloaded: policy {answer['policy_hash'][:12]}")


@click.group()
def keys() -> None:
    """Show the keys that agents and the operator use."""


@keys.command("show")
@click.argument("agent", required=False)
@click.option("--operator", is_flag=True, help="Print the operator's key, for /admin.")
@config_option
def show_key(agent: str | None, operator: bool, given: str | None) -> None:
    """Print an agent's key. With one agent, its name may be left out."""
    from sayso.config.load import load
    from sayso.keys import Keys
    from sayso.state import StateDir
    from sayso_policies.conditions import suggest_or_list

    config = load(config_path(given), handlers=False)
    known = Keys(config, StateDir(config.state_dir))
    if operator:
        click.echo(known.operator)
    elif agent is None and len(known.agents) > 1:
        raise Stop(f"name the agent: {', '.join(known.agents)}")
    elif agent is not None and agent not in known.agents:
        raise Stop(f'there is no agent "{agent}"{suggest_or_list(agent, known.agents)}')
    else:
        click.echo(known.agents[agent or next(iter(known.agents))])
