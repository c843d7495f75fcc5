"""`${VAR}` and `${VAR:-default}` in a config's strings."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sayso.config.source import ConfigError, Keys, Problem, Source, read_text

_REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class Use:
    """One reference to a variable."""

    name: str
    value: str
    source: Source
    keys: Keys

    def problem(self, severity: Literal["error", "warning"] = "error") -> Problem:
        return self.source.problem(self.keys, f"the variable {self.name} is not set", severity)


class Variables:
    def __init__(self, values: Mapping[str, str], file: Path | None = None) -> None:
        self.values, self.file = values, file
        self.used: list[Use] = []
        self.missing: list[Use] = []

    @classmethod
    def of(cls, config: Source, *, file_first: bool = False) -> "Variables":
        """The environment and the config's `env_file`."""
        own = cls(os.environ)
        if not isinstance(name := config.data.get("env_file"), str):
            return own
        file = config.path.parent / os.path.expanduser(own.expand(name, config, ("env_file",)))
        values = _read_env_file(file)
        return cls({**os.environ, **values} if file_first else {**values, **os.environ}, file)

    def expand(self, value: Any, source: Source, keys: Keys = ()) -> Any:
        if isinstance(value, dict):
            return {key: self.expand(item, source, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, source, (*keys, index)) for index, item in enumerate(value)]
        if isinstance(value, str) and "${" in value:
            return _REFERENCE.sub(lambda found: self._value(found, source, keys), value)
        return value

    def _value(self, reference: re.Match[str], source: Source, keys: Keys) -> str:
        escaped, name, default = reference.groups()
        if escaped:
            return reference[0][1:]
        value = self.values.get(name)
        if not value and default is not None:
            value = default
        if value is None:
            self.missing.append(Use(name, "", source, keys))
            return reference[0]
        self.used.append(Use(name, value, source, keys))
        return value


def _read_env_file(path: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream

    values = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        if binding.error or (binding.key and binding.value is None):
            text = binding.original.string
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigError(Problem(path, line, "expected NAME=value"))
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value
    return values
