"""Turning a file's data into settings, or into one short line for each mistake."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sayso.config.settings import PolicyFile, Settings, Table
from sayso.config.source import ConfigError, Keys, Problem, Source
from sayso_policies.conditions import suggest

_T = TypeVar("_T", bound=Table)
_EXPECTED = {
    "string_type": "must be text in quotes",
    "list_type": "must be a list",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": 'must be a duration such as "30s"',
    "datetime_type": "must be a date and time without quotes, such as 2027-01-04T09:30:00Z",
    "too_short": "must not be empty",
}


def validate(model: type[_T], data: dict[str, Any], source: Source) -> _T:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        details = error.errors()
    # A misspelt key is also a missing one, and one message is enough.
    misspelt = {detail["loc"][:-1] for detail in details if detail["type"] == "extra_forbidden"}
    kept = (detail for detail in details if detail["type"] != "missing" or detail["loc"][:-1] not in misspelt)
    problems = {problem: None for detail in kept for problem in [_problem(model, detail, source)]}
    raise ConfigError(*sorted(problems, key=lambda problem: problem.line or 0))


def owner(source: Source, keys: Keys) -> str:
    """How a message names the rule, test, server, agent or table that these keys lie in."""
    match keys:
        case ("rules" | "tests" as section, int(index), *_):
            entry = source.data[section][index]
            name = entry.get("name") if isinstance(entry, dict) else None
            return f'{section[:-1]} "{name}"' if name else f"{section[:-1]} {index + 1}"
        case ("servers" | "agents" | "tools" as section, str(name), *_):
            return f'{section[:-1]} "{name}"'
    return ""


def _problem(model: type[Table], detail: ErrorDetails, source: Source) -> Problem:
    keys, kind = tuple(key for key in detail["loc"] if key != "[key]"), detail["type"]
    if keys[:1] == ("tests",) and keys[2:3] == ("subject",) and len(keys) > 4:
        keys, kind = keys[:4], "string_type"  # Each member of the union reports by itself.
    place = owner(source, keys)
    key = ".".join(key for key in keys[2 if place else 0 :] if isinstance(key, str))
    if kind == "extra_forbidden":
        text = f'unknown key "{key}"{_meant(model, keys, detail["input"])}'
    elif kind == "missing":
        text = f'"{key}" is missing'
    else:
        text = _EXPECTED.get(kind) or detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        text = text.replace("'", '"')
        if kind == "literal_error":
            text += suggest(str(detail["input"]).lower(), text.split('"')[1::2])
        elif kind == "list_type" and keys in (("rules",), ("tests",)):
            text += f"; begin each with [[{key}]]"
        text = f'"{key}" {text}' if key else text
    return source.problem(keys, f"{place}{': ' if key else ' '}{text}" if place else text)


def _meant(model: type[Table], keys: Keys, value: object) -> str:
    key = str(keys[-1])
    if keys[0] == "tools" and isinstance(value, dict):
        return f'; put the name in quotes: [tools."{keys[1]}.{key}"]'
    if key in model.model_fields and len(keys) > 1 and not issubclass(model, PolicyFile):
        return "; a top-level key goes above the first [table]"
    if issubclass(model, PolicyFile) and key in Settings.model_fields and key not in PolicyFile.model_fields:
        if model is PolicyFile and len(keys) == 1:
            return "; it belongs in the main config"
        if not isinstance(value, dict):
            return "; a top-level key goes above the first [table]"
    for step in keys[:-1]:
        if isinstance(step, str) and step in model.model_fields:
            model = next(_tables(model.model_fields[step].annotation), model)
    return suggest(key, model.model_fields)


def _tables(annotation: Any) -> Iterator[type[Table]]:
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation
    for argument in get_args(annotation):
        yield from _tables(argument)
