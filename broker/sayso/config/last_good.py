"""The files of the last config that loaded, for a broker that starts unattended while they are broken."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sayso.config.load import Config, load
from sayso.config.locate import read_setting, state_dir
from sayso.config.source import ConfigError
from sayso.state import StateDir, StateError

_NAME = "last-good.json"


def keep(config: Config, state: StateDir) -> None:
    with suppress(StateError):  # Without it, a broken config only stops the broker from starting.
        state.write_private(_NAME, json.dumps({str(source.path): source.text for source in config.sources}))


def recall(path: Path, error: ConfigError) -> Config:
    """The last good config in place of the one that `error` is about. If there is none, raise that error."""
    with suppress(ConfigError, OSError, ValueError):
        kept = json.loads((state_dir(path, read_setting(path, "state_dir", background=True)) / _NAME).read_text())
        texts = {Path(name): text for name, text in kept.items()}
        if next(iter(texts)).resolve() == path.resolve():
            return replace(load(next(iter(texts)), background=True, texts=texts), stands_in_for=error.problems)
    raise error
