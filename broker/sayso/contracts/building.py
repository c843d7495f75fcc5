"""From what a file or a decorator says to a contract, or to the first mistake in it."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from sayso.api import Declaration
from sayso.config.source import ConfigError, Keys, Problem, Source
from sayso.config.validate import validate
from sayso.config.variables import Variables
from sayso.contracts.code import Code
from sayso.contracts.contract import Contract, Handler
from sayso.contracts.fitting import Side, compiled
from sayso.contracts.formulas import ANY, Mapper
from sayso.contracts.functions import Function
from sayso.contracts.keywords import Schema, mark, secrets_of, vetted
from sayso.contracts.notation import schema_of
from sayso.contracts.settings import PLACEHOLDER, ContractSettings, HandlerSettings, Mistake
from sayso.ports import listed
from sayso_policies.conditions import suggest_or_list
from sayso_policies.shapes import Shape

_BOUND = {"type": ["string", "integer", "boolean"]}
_DECORATED = "decorated:function"


class Declared(Source):
    """A decorator, as the source of a contract."""

    def __init__(self, path: Path, declaration: Declaration) -> None:
        self.path, self.text, self.data = path, "", dict(declaration.keys)
        self.function, self._line = declaration.function, declaration.line

    def line_of(self, keys: Keys) -> int:
        return self._line


@contextmanager
def located(source: Source) -> Iterator[None]:
    """Report a mistake with its file and line."""
    try:
        yield
    except Mistake as mistake:
        keys = mistake.keys
        plain = tuple(key for at, key in enumerate(keys) if key != "properties" or keys[at - 1] == "properties")
        line = max(source.line_of(keys) or 1, source.line_of(plain) or 1)
        raise ConfigError(Problem(source.path, line, f'"{".".join(map(str, plain))}" {mistake.text}')) from None
    except RecursionError:
        raise ConfigError(Problem(source.path, None, "a value is nested too deeply")) from None


def build(source: Source, variables: Variables) -> Contract:
    """The contract without its handler. Only a handler takes variables: what callers rely on is the same everywhere."""
    with located(source):
        data = _implied(source) if isinstance(source, Declared) else dict(source.data)
        data = {key: _plain(value, (key,)) for key, value in data.items() if value is not None}
        if "handler" in data:
            data["handler"] = variables.expand(data["handler"], source, ("handler",))
        spec = validate(ContractSettings, data, source)
        whole, output = (vetted(schema_of(getattr(spec, side), (side,)), (side,)) for side in ("input", "output"))
        if whole.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")) or spec.bind:
            whole.setdefault("properties", {})
        compiled(whole, ("input",))  # What follows takes the schemas to be valid.
        compiled(output, ("output",))
        _bind(whole, spec)
        for path in spec.sensitive:
            if not mark(whole, path) | mark(output, path):
                names = {*whole.get("properties", ()), *output.get("properties", ())}
                raise Mistake(("sensitive",), f'names "{path}", which is not a field{suggest_or_list(path, names)}')
        (input := Side(whole, ("input",))).check_defaults()
        offered = Side(without(whole, spec.bind)) if spec.bind else input
        fallback = None if spec.fallback is None else msgspec.json.encode(spec.fallback)
        contract = Contract(spec, source, input, offered, Side(output), fallback, secrets_of(whole), secrets_of(output))
        _check(contract)
        return contract


def without(schema: Schema, names: Collection[str]) -> Schema:
    properties = {name: field for name, field in schema.get("properties", {}).items() if name not in names}
    required = [name for name in schema.get("required", ()) if name not in names]
    return {
        key: value for key, value in (schema | {"properties": properties, "required": required}).items() if value != []
    }


def find_function(contract: Contract, code: Code | None) -> Callable[..., Any] | None:
    if isinstance(contract.source, Declared):
        return contract.source.function if contract.spec.handler else None
    if not (code and contract.spec.handler and (reference := contract.spec.handler.python)):
        return None
    name, _, path = reference.partition(":")
    try:
        module = code.module(name)
        found: Callable[..., Any] = reduce(getattr, path.split("."), module)  # type: ignore[assignment]
    except ImportError as error:
        hint = '; leave out ".py"' if name.endswith(".py") else "; modules are looked for beside the config"
        raise Mistake(("handler", "python"), f"cannot be imported: {error}{hint}") from None
    except AttributeError:
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise Mistake(("handler", "python"), f'names no function in "{name}"{suggest_or_list(path, names)}') from None
    return found


def handler_of(contract: Contract, found: Callable[..., Any] | None, code: Code, lacking: str | None) -> Handler:
    spec, shapes = contract.spec.handler, {"args": contract.input.shape}
    assert spec
    args = Mapper(spec.args, "args", shapes, None, ("handler", "args")) if spec.args else None
    output = None
    if spec.output:
        output = Mapper(spec.output, "result", shapes | {"result": ANY}, contract.output.shape, ("handler", "output"))
    for name in sorted(spec.fixed.keys() & contract.input.shape.names):
        raise Mistake(("handler", "fixed", name), "is also a field of the input, which would have no effect")
    fields = {*(args.names if args else contract.input.shape.names), *spec.fixed}
    written, function = contract.source.data.get("handler") or {}, None  # Its variables, not their values.
    if found:
        function = Function(found, {*contract.spec.bind, *spec.fixed}, fields)
        function.check(fields)
        inner = getattr(inspect.unwrap(found), "__code__", None)
        files = code.hashes(*[Path(inner.co_filename)] if inner else ())
        named = {"python": f"{contract.source.path.stem}:{found.__name__}"} if spec.python == _DECORATED else {}
        written = written | named | {"files": files}
    elif spec.http:
        _check_request(spec, contract, fields)
    return Handler(
        spec, frozenset(fields), args, output, function, msgspec.json.encode(written, order="sorted"), lacking
    )


def _implied(source: Declared) -> dict[str, Any]:
    data, call = dict(source.data), source.function
    handler = data.get("handler", {})
    if not isinstance(handler, dict) or not handler.keys() <= {"fixed"} or not isinstance(data.get("bind", {}), dict):
        raise Mistake(("handler",), 'is the function itself, and takes only "fixed"; "bind" must be a dict')
    fixed = handler.get("fixed", {})
    function = Function(call, {*data.get("bind", ()), *fixed}, None)
    data.setdefault("name", getattr(call, "__name__", None))
    data.setdefault("description", inspect.getdoc(call))
    if "migrate" not in data:
        data["handler"] = handler | {"python": _DECORATED}
    if "input" not in data:
        data["input"] = {"$schema": "", **function.input_schema(fixed)}
    if "output" not in data:
        data["output"] = {"$schema": "", **function.output_schema()}
    return data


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


def _check_request(spec: HandlerSettings, contract: Contract, fields: set[str]) -> None:
    shape = contract.input.shape
    for name in PLACEHOLDER.findall(spec.http or ""):
        if name not in fields:
            raise Mistake(("handler", "http"), f"has {{{name}}}, which is not a field{suggest_or_list(name, fields)}")
        if name in shape.names - spec.args.keys() and not (shape.requires(name) or name in shape.defaults):
            raise Mistake(("handler", "http"), f"has {{{name}}}, which is optional")
    for name in sorted(spec.send.keys() - fields):
        raise Mistake(("handler", "send", name), f"is not a field{suggest_or_list(name, fields)}")
    unplaced = fields - spec.send.keys() - set(PLACEHOLDER.findall(spec.http or ""))
    bodies = [name for name, place in spec.send.items() if place == "body"]
    if bodies and (others := sorted(unplaced) + bodies[1:]):
        raise Mistake(
            ("handler", "send"), f'makes "{bodies[0]}" the whole body, so "{others[0]}" needs a place of its own'
        )
    ours = {"host", "content-length", "content-type", "transfer-encoding", "connection", *map(str.lower, spec.headers)}
    for name, place in spec.send.items():
        if place.lower().removeprefix("header:") in ours:
            raise Mistake(("handler", "send", name), "would replace a header that is not a field's to set")
