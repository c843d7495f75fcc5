"""Where the config and its state are. This imports little, so that log queries start fast."""

import os
import re
from hashlib import sha256
from pathlib import Path

import platformdirs

from sayso.config.source import ConfigError, Source, read_text
from sayso.config.variables import Variables

FILE_NAME = "sayso.toml"


def user_config() -> Path:
    return platformdirs.user_config_path("sayso") / FILE_NAME


def find_config(given: str | None, *, working_folder: bool) -> Path | None:
    """Only commands that a person runs on a project look in the working folder: a cloned repository is not trusted."""
    if named := given or os.environ.get("SAYSO_CONFIG"):
        return Path(os.path.abspath(os.path.expanduser(named)))
    candidates = [Path.cwd() / FILE_NAME] * working_folder + [user_config()]
    return next((path for path in candidates if path.exists()), None)


def beside(config: Path, path: str) -> Path:
    return Path(os.path.normpath(config.parent / os.path.expanduser(path)))


def lock_file(config: Path) -> Path:
    return config.with_suffix(".lock")


def state_dir(config: Path, setting: str | None) -> Path:
    if setting:
        return beside(config, setting)
    key = sha256(os.fsencode(config.resolve())).hexdigest()[:12]
    return platformdirs.user_state_path("sayso") / key


def read_setting(config: Path, key: str, *, background: bool = False) -> str | None:
    """One top-level string, even from a config that would not load."""
    text = read_text(config)
    try:
        source = Source(config, text)
    except ConfigError:
        top = re.split(r"(?m)^\s*\[", text)[0]  # The few lines that matter here may be sound.
        source = Source(config, "\n".join(re.findall(rf"(?m)^[ \t]*(?:{key}|env_file)\b.*", top)))
    if not isinstance(value := source.data.get(key), str):
        return None
    variables = Variables.of(source, file_first=background)
    expanded: str = variables.expand(value, source, (key,))
    if variables.missing:
        raise ConfigError(variables.missing[0].problem())
    return expanded
