"""The command tree, and the one place where expected errors become a short message and an exit status."""

from typing import Any

import click

from sayso import __version__
from sayso_adapters.cli import audit, broker, check, contracts, login, policy, tools
from sayso_adapters.cli.context import Stop

_SECTIONS = {
    "Run": (
        broker.demo,
        broker.serve,
        broker.stdio,
        broker.status,
        broker.reload,
        broker.stop,
        broker.keys,
        login.login,
    ),
    "Policy": (check.check, policy.policy, tools.tools, contracts.contracts),
    "Log": (audit.audit,),
}


class _Sayso(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{command.name:9}", command.get_short_help_str(66)) for command in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            from sayso.config.source import ConfigError
            from sayso.state import StateError
            from sayso_audit.schema import LogError

            if isinstance(error, ConfigError | StateError | LogError):
                raise Stop(error) from None
            raise


@click.group(cls=_Sayso, commands=[command for commands in _SECTIONS.values() for command in commands])
@click.version_option(__version__, message="sayso %(version)s")
@click.help_option("-h", "--help")
def sayso() -> None:
    """One policy in front of your agents' tools, and every call in a log."""
