"""The files of the last config that loaded, for a broker that starts unattended while they are broken."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sayso.config.load import Config, Texts, load
from sayso.config.locate import read_setting, state_dir
from sayso.config.source import ConfigError
from sayso.state import StateDir, StateError

_NAME = "last-good.json"
_CONTRACTS = ""  # No path is empty.


def keep(config: Config, state: StateDir) -> None:
    with suppress(StateError):  # Without it, a broken config only stops the broker from starting.
        policy, contracts = (
            {str(one.path): one.text for one in some} for some in (config.sources, config.shelf.sources)
        )
        modules = config.shelf.code.texts if config.shelf.code else {}
        contracts |= {str(path): text.decode("latin-1") for path, text in dict(modules).items()}  # Byte for byte.
        state.write_private(_NAME, json.dumps({**policy, _CONTRACTS: contracts}))


def recall(path: Path, error: ConfigError) -> Config:
    """The last good config in place of the one that `error` is about. If there is none, raise that error."""
    with suppress(ConfigError, OSError, ValueError):
        kept = json.loads((state_dir(path, read_setting(path, "state_dir", background=True)) / _NAME).read_text())
        contracts = kept.pop(_CONTRACTS, {})
        texts = Texts(*({Path(name): text for name, text in some.items()} for some in (kept, contracts)))
        if (main := next(iter(texts.policy))).resolve() == path.resolve():
            return replace(load(main, background=True, texts=texts), stands_in_for=error.problems)
    raise error
