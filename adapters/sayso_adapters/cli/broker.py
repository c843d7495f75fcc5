"""Commands that run a broker, or look at one that runs."""

from typing import TYPE_CHECKING

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, config_path, json_option, project_config
from sayso_adapters.cli.output import Messages, counted, note, plain, print_json, table

if TYPE_CHECKING:
    from sayso.broker import Broker


@click.command()
@config_option
def demo(given: str | None) -> None:
    """See Sayso at work, in a scratch folder."""
    from sayso_adapters.demo.script import run

    run()


@click.command()
@config_option
def serve(given: str | None) -> None:
    """Start the servers, and serve their tools behind the policy."""
    import resource
    from contextlib import suppress

    import uvloop

    from sayso.config.source import shown
    from sayso_adapters import wiring
    from sayso_adapters.http.listener import ListenError
    from sayso_audit.store import StoreUnavailable

    config, messages = project_config(given, serving=True), Messages()
    with suppress(ValueError, OSError):  # Each client takes a descriptor and each server three; a shell allows few.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240 if hard < 0 else min(hard, 65_536)), hard))

    def opened(broker: "Broker") -> None:
        messages.mask = lambda text: broker.redactor.text(text)

    def ready(url: str) -> None:
        note(f"log: {shown(config.state_dir / 'audit.db')}")
        for name, agent in config.agents.items():
            if name == config.settings.anonymous:
                note(f'agent "{name}" needs no key on this machine')
            elif not agent.key:
                note(f'agent "{name}" has a generated key: sayso keys show {name} --config {shown(config.path)}')
        note(f"ready: {url}/mcp")

    try:
        uvloop.run(wiring.serve(config, opened, ready))
    except ListenError as error:
        raise Stop(error) from None
    except StoreUnavailable as error:
        raise Stop(f"cannot start: {error}", FAILED) from None
    note("stopped")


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

    config = load(config_path(given))
    known = Keys(config, StateDir(config.state_dir))
    if operator:
        click.echo(known.operator)
    elif agent is None and len(known.agents) > 1:
        raise Stop(f"name the agent: {', '.join(known.agents)}")
    elif agent is not None and agent not in known.agents:
        raise Stop(f'there is no agent "{agent}"{suggest_or_list(agent, known.agents)}')
    else:
        click.echo(known.agents[agent or next(iter(known.agents))])
