"""From what a file or a decorator says to a contract, or to the mistakes in it."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sayso.config.source import ConfigError, Keys, Problem, Source
from sayso.config.validate import validate
from sayso.config.variables import Variables
from sayso.contracts.contract import Contract
from sayso.contracts.declaring import Declared
from sayso.contracts.fitting import Side, compiled
from sayso.contracts.keywords import Schema, mark, secrets_of, vetted
from sayso.contracts.notation import schema_of
from sayso.contracts.settings import ContractSettings, Mistake, each
from sayso.ports import listed
from sayso_policies.conditions import suggest_or_list
from sayso_policies.shapes import Shape

_BOUND = {"type": ["string", "integer", "boolean"]}


@contextmanager
def located(source: Source) -> Iterator[None]:
    """Report a mistake with its file and line."""
    try:
        yield
    except Mistake as mistake:
        raise ConfigError(*(_placed(one, source) for one in (mistake, *mistake.others))) from None
    except RecursionError:
        raise ConfigError(Problem(source.path, None, "a value is nested too deeply")) from None


def _placed(mistake: Mistake, source: Source) -> Problem:
    keys = mistake.keys
    plain = tuple(key for at, key in enumerate(keys) if key != "properties" or keys[at - 1] == "properties")
    line = max(source.line_of(keys) or 1, source.line_of(plain) or 1)
    return Problem(source.path, line, f'"{".".join(map(str, plain))}" {mistake.text}')


def build(source: Source, variables: Variables) -> Contract:
    """The contract without its handler. Only a handler takes variables: what callers rely on is the same everywhere."""
    with located(source):
        data = source.implied() if isinstance(source, Declared) else dict(source.data)
        data = {key: _plain(value, (key,)) for key, value in data.items() if value is not None}
        if "handler" in data:
            data["handler"] = variables.expand(data["handler"], source, ("handler",))
        spec = validate(ContractSettings, data, source)
        whole, output = each(("input", "output"), lambda side: vetted(schema_of(getattr(spec, side), (side,)), (side,)))
        if whole.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")) or spec.bind:
            whole.setdefault("properties", {})
        compiled(whole, ("input",))  # What follows takes the schemas to be valid.
        compiled(output, ("output",))
        _bind(whole, spec)
        for path in spec.sensitive:
            if not sum(mark(side, steps) for side in (whole, output) for steps in ([path], path.split("."))):
                names = {*whole.get("properties", ()), *output.get("properties", ())}
                raise Mistake(("sensitive",), f'names "{path}", which is not a field{suggest_or_list(path, names)}')
        input, result = Side(whole, ("input",)), Side(output, ("output",))
        input.check()
        result.check()
        offered = Side(without(whole, spec.bind)) if spec.bind else input
        fallback = None if spec.fallback is None else msgspec.json.encode(spec.fallback)
        contract = Contract(spec, source, input, offered, result, fallback, secrets_of(whole), secrets_of(output))
        _check(contract)
        return contract


def without(schema: Schema, names: Collection[str]) -> Schema:
    properties = {name: field for name, field in schema.get("properties", {}).items() if name not in names}
    required = [name for name in schema.get("required", ()) if name not in names]
    return {
        key: value for key, value in (schema | {"properties": properties, "required": required}).items() if value != []
    }


def _plain(value: Any, keys: Keys) -> Any:
    """As JSON has it: TOML and Python have dates, tuples and models too."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, dict):
        return {str(key): _plain(item, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, keys) for item in value]
    try:
        if not isinstance(value, float) or math.isfinite(value):
            return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, ValueError):
        pass
    raise Mistake(keys, "has no form in JSON")


def _bind(input: Schema, spec: ContractSettings) -> None:
    for name in spec.bind:
        if name not in input["properties"] and name in Shape.of(input).names:
            raise Mistake(("bind", name), 'must be among the "properties" at the top of the input')
        input["properties"].setdefault(name, dict(_BOUND))
        input["required"] = list(dict.fromkeys([*input.get("required", ()), name]))


def _check(contract: Contract) -> None:
    spec, shape = contract.spec, contract.input.shape
    given = spec.model_fields_set
    if spec.fallback is not None and spec.effect != "read":
        raise Mistake(("fallback",), 'is only for effect = "read": it must not look as if an action took place')
    if spec.fallback is not None and not contract.output.fits(spec.fallback):
        misfits = contract.output.misfits(spec.fallback, b"")
        raise Mistake(("fallback",), f"does not fit the output: {listed(misfits)}")
    if "retries" in given and spec.retries and not spec.repeatable:
        raise Mistake(("retries",), "is only for a read, or with idempotent = true")
    if spec.postcondition and spec.effect == "read":
        raise Mistake(("postcondition",), "is for a contract that acts, and this one reads")
    for name in spec.idempotency:
        if name not in shape.names:
            raise Mistake(("idempotency",), f'names "{name}", which is not a field{suggest_or_list(name, shape.names)}')
        if not (shape.requires(name) or name in shape.defaults):
            raise Mistake(("idempotency",), f'names "{name}", which is optional')
    mapped = {
        ("retryable",): spec.retryable,
        ("handler", "errors"): spec.handler.errors.values() if spec.handler else (),
        ("migrate", "errors"): spec.migrate.errors.values() if spec.migrate else (),
    }
    for keys, code in ((keys, code) for keys, codes in mapped.items() for code in codes if code not in spec.errors):
        raise Mistake(keys, f'names "{code}", which is not among the "errors"{suggest_or_list(code, spec.errors)}')
    if spec.migrate and spec.handler:
        raise Mistake(("migrate",), 'takes the place of "handler"; remove one of them')
