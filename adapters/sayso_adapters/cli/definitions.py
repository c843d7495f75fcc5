"""The tools' definitions, for commands that run beside a broker or without one."""

from collections.abc import Collection
from contextlib import ExitStack, suppress

from sayso.catalog import Catalog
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


def looked_at(config: Config, pins: Pins, names: Collection[str], *, keep: bool) -> Pins:
    """The pins, after the named servers have each been started just long enough to list their tools.

    With `keep` what they list is pinned, unless a broker is running: that one pins what it sees itself.
    """
    state, owned = StateDir(config.state_dir), None
    with ExitStack() as stack:
        if keep and names:
            with suppress(Busy):
                stack.enter_context(state.owned())
                owned = state
        if not (names := [name for name in names if owned or name not in pins]):
            return pins
        import uvloop

        from sayso_adapters import wiring

        Messages().mask = Redactor(config.secrets).text
        return {**pins, **uvloop.run(wiring.look(config, names, owned))}


def fresh_pins(config: Config) -> Pins:
    return looked_at(config, stored_pins(config), config.settings.servers, keep=True)


def pins_to_check(config: Config) -> Pins:
    """Servers are started only if they have no pins, or if the rules do not fit pins that may be old."""
    stored = stored_pins(config)
    catalog = Catalog(config, stored)
    return looked_at(config, stored, config.settings.servers if catalog.errors else catalog.unseen, keep=True)
