"""A contract's handler, found and checked against the fields that it will be given."""

import inspect
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sayso.contracts.code import Code
from sayso.contracts.contract import Contract, Handler
from sayso.contracts.declaring import Declared
from sayso.contracts.formulas import ANY, Mapper
from sayso.contracts.functions import Function
from sayso.contracts.settings import PLACEHOLDER, HandlerSettings, Mistake
from sayso_policies.conditions import suggest_or_list


class Found(NamedTuple):
    """A function, and the file of the module that it was taken from."""

    function: Callable[..., Any]
    file: Path


def find_function(contract: Contract, code: Code | None) -> Found | None:
    if isinstance(contract.source, Declared):
        return Found(contract.source.function, contract.source.path) if contract.spec.handler else None
    if not (code and contract.spec.handler and (reference := contract.spec.handler.python)):
        return None
    name, _, path = reference.partition(":")
    try:
        module = code.module(name)
        function: Any = reduce(getattr, path.split("."), module)
    except ImportError as error:
        hint = '; leave out ".py"' if name.endswith(".py") else "; modules are looked for beside the config"
        raise Mistake(("handler", "python"), f"cannot be imported: {error}{hint}") from None
    except AttributeError:
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise Mistake(("handler", "python"), f'names no function in "{name}"{suggest_or_list(path, names)}') from None
    return Found(function, Path(getattr(module, "__file__", None) or ""))


def handler_of(
    contract: Contract, found: Found | None = None, code: Code | None = None, lacking: str | None = None
) -> Handler:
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
    if found and code:
        function = Function(found.function, {*contract.spec.bind, *spec.fixed}, fields)
        function.check(fields)
        inner = getattr(inspect.unwrap(found.function), "__code__", None)
        files = code.hashes([found.file, *([Path(inner.co_filename)] if inner else ())])
        written = {"python": f"{found.file.stem}:{getattr(found.function, '__name__', '')}", **written, "files": files}
    elif spec.http:
        _check_request(spec, contract, fields)
    text = msgspec.json.encode(written, enc_hook=repr, order="sorted")
    return Handler(spec, frozenset(fields), args, output, function, text, lacking)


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
