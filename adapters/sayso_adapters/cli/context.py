"""What commands share: their options, the config that they act on, and how they end."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from sayso_adapters.cli.output import note

if TYPE_CHECKING:
    from sayso.config.load import Config
    from sayso.state import StateDir

_F = TypeVar("_F", bound=Callable[..., Any])

FAILED, BAD_USAGE = 1, 2


class Stop(click.ClickException):
    def __init__(self, message: object, exit_code: int = BAD_USAGE) -> None:
        super().__init__(str(message))
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        note(self.message)


def config_option(command: _F) -> _F:
    return click.option("--config", "given", metavar="FILE", help="The config file to use.")(command)


def json_option(command: _F) -> _F:
    return click.option("--json", "as_json", is_flag=True, help="Print a JSON list of objects.")(command)


def config_path(given: str | None, *, working_folder: bool = False) -> Path:
    from sayso.config.locate import FILE_NAME, find_config, user_config
    from sayso.config.source import shown

    if (path := find_config(given, working_folder=working_folder)) is None:
        if Path(FILE_NAME).exists():
            raise Stop(
                f"this command does not look in the working folder; add --config {FILE_NAME}, or set SAYSO_CONFIG"
            )
        places = f"./{FILE_NAME} or {user_config()}" if working_folder else user_config()
        raise Stop(f"there is no config at {places}; write one, or name one with --config")
    note(f"config: {shown(path)}")
    return path


def project_config(given: str | None) -> "Config":
    from sayso.config.load import load

    return load(config_path(given, working_folder=True), serving=False)


def state_of(config: Path) -> "StateDir":
    """Found without loading the policy, so that the log and the broker can be reached when that is broken."""
    from sayso.config.locate import read_setting, state_dir
    from sayso.state import StateDir

    return StateDir(state_dir(config, read_setting(config, "state_dir")))
