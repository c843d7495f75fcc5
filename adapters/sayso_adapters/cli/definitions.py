"""The tools' definitions, for commands that run beside a broker or without one."""

from collections.abc import Collection
from contextlib import ExitStack, suppress

from sayso.config.load import Config
from sayso.pins import Pins, read_pins
from sayso.state import Busy, StateDir
from sayso_adapters.cli.output import Messages
from sayso_audit.reader import Reader
from sayso_policies.redaction import Redactor


def stored_pins(config: Config) -> Pins:
    log = StateDir(config.state_dir).log
    if not log.exists():
        return {}
    with Reader(log) as reader:
        return read_pins(reader)


def with_unseen(config: Config, pins: Pins, names: Collection[str], *, keep: bool) -> Pins:
    """The pins, and the tools of those named servers that have none, each started just long enough to list them.

    With `keep` they are pinned, unless a broker is running: that one pins what it sees itself.
    """
    if not (unseen := [name for name in names if name not in pins]):
        return pins
    import uvloop

    from sayso_adapters import wiring

    Messages().mask = Redactor(config.secrets).text
    state, owned = StateDir(config.state_dir), None
    with ExitStack() as stack:
        if keep:
            with suppress(Busy):
                stack.enter_context(state.owned())
                owned = state
        return {**pins, **uvloop.run(wiring.look(config, unseen, owned))}


def all_pins(config: Config) -> Pins:
    return with_unseen(config, stored_pins(config), config.settings.servers, keep=True)
