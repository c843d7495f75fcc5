"""Running a broker: in a terminal, or in the background for a relay."""

import os
import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvloop

from sayso.broker import Broker
from sayso.config import last_good
from sayso.config.load import Config, load
from sayso.config.source import ConfigError, shown
from sayso_adapters import wiring
from sayso_adapters.cli.context import FAILED, Stop
from sayso_adapters.cli.output import Messages, note
from sayso_adapters.http.listener import ListenError
from sayso_audit.store import StoreUnavailable


def in_foreground(path: Path) -> None:
    _run(load(path), Messages(), lambda _: None)


def in_background(path: Path) -> None:
    """The relay hears all until the broker is ready. What it says after that goes to `broker.log`."""
    if os.fork():  # So that it is no child of the relay, whose client may end all its descendants.
        os._exit(0)

    def detach(config: Config) -> None:
        file = config.state_dir / "broker.log"
        with suppress(OSError):
            os.replace(file, file.with_suffix(".log.old"))
        try:
            os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        except OSError:
            os.dup2(1, 2)

    messages = Messages()
    try:
        _run(load(path, background=True), messages, detach)
    except ConfigError as error:
        _run(last_good.recall(path, error), messages, detach)


def _run(config: Config, messages: Messages, when_ready: Callable[[Config], None]) -> None:
    with suppress(ValueError, OSError):  # Each client takes a descriptor and each server three; a shell allows few.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240 if hard < 0 else min(hard, 65_536)), hard))

    def opened(broker: Broker) -> None:
        messages.mask = lambda text: broker.redactor.text(text)

    def ready(url: str) -> None:
        note(f"log: {shown(config.state_dir / 'audit.db')}")
        for name, agent in config.agents.items():
            if name == config.settings.anonymous:
                note(f'agent "{name}" needs no key on this machine')
            elif not agent.key:
                note(f'agent "{name}" has a generated key: sayso keys show {name} --config {shown(config.path)}')
        note(f"ready: {url}/mcp")
        when_ready(config)

    try:
        uvloop.run(wiring.serve(config, opened, ready))
    except ListenError as error:
        raise Stop(error) from None
    except StoreUnavailable as error:
        raise Stop(f"cannot start: {error}", FAILED) from None
    note("stopped")
