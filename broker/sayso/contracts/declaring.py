"""`@sayso.contract` as a source of a contract: what its keys say, and what its function's types imply."""

import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import BaseModel, Secret, TypeAdapter, create_model

from sayso.api import Declaration
from sayso.config.source import Keys, Source
from sayso.contracts.functions import EMPTY, Function, first_line
from sayso.contracts.keywords import FORMATS, UNENFORCED_FORMAT, Schema, everything
from sayso.contracts.settings import Mistake
from sayso_policies.shapes import SENSITIVE, follow

_ITSELF = "decorated:function"


class Declared(Source):
    def __init__(self, path: Path, declaration: Declaration) -> None:
        self.path, self.text, self.data = path, "", dict(declaration.keys)
        self.function, self._line = declaration.function, declaration.line

    def line_of(self, keys: Keys) -> int:
        return self._line

    def implied(self) -> dict[str, Any]:
        """All the keys, as a file would have them."""
        data = dict(self.data)
        handler, bind = data.get("handler", {}), data.get("bind", {})
        if (
            not isinstance(handler, dict)
            or handler.keys() - {"fixed"}
            or not isinstance(fixed := handler.get("fixed", {}), dict)
        ):
            raise Mistake(("handler",), 'is the function itself, and takes only a dict "fixed"')
        if not isinstance(bind, dict):
            raise Mistake(("bind",), "must be a dict")
        function = Function(self.function, {*bind, *fixed}, None)
        data.setdefault("name", getattr(self.function, "__name__", None))
        data.setdefault("description", inspect.getdoc(self.function))
        if "migrate" not in data:
            data["handler"] = handler | {"python": _ITSELF}
        if "input" not in data:
            data["input"] = _input(function, fixed)
        if "output" not in data:
            data["output"] = _output(function)
        return data


def _input(function: Function, fixed: Collection[str]) -> Schema:
    fields: dict[str, Any] = {}
    for name, default in function.defaults.items():
        if name not in function.hints and name not in fixed:
            raise Mistake(("input",), f'cannot be told, since the parameter "{name}" has no type')
        if name != function.whole and name not in fixed:
            fields[name] = (function.hints[name], ... if default is EMPTY else default)
    base = function.hints[function.whole] if function.whole else None
    return _schema("input", lambda: create_model("Input", __base__=base, **fields))


def _output(function: Function) -> Schema:
    if "return" not in function.hints:
        raise Mistake(("output",), "cannot be told, since the function has no return type")
    if function.hints["return"] is NoneType:
        return {"type": "object", "properties": {}}
    return _schema("output", lambda: function.hints["return"])


def _schema(side: str, make_type: Callable[[], Any]) -> Schema:
    try:
        root = TypeAdapter(kind := make_type()).json_schema(mode="validation" if side == "input" else "serialization")
        secrets = set(_secret_fields(kind, set()))
    except Exception as error:  # noqa: BLE001  The boundary with the user's types.
        raise Mistake((side,), f"has a type with no JSON Schema: {first_line(error)}") from None
    if "$ref" in root:  # A model that holds itself.
        root = {"$defs": root["$defs"], **follow(root, root["$ref"])}
    if root.get("type") != "object":
        raise Mistake((side,), "must be an object: a model, a dataclass or a TypedDict")
    root.pop("description", None)
    for at, schema in everything(root):
        schema.pop("title", None)  # It only repeats a name.
        if at[-2:-1] == ("properties",) and at[-1] in secrets:
            schema[SENSITIVE] = True
        if any(one.get(SENSITIVE) or one.get("format") == "password" for one in (schema, *schema.get("anyOf", ()))):
            schema.pop("default", None)  # pydantic has put stars in its place.
        if schema.get("format", "uuid") not in (*FORMATS, "password"):
            schema[UNENFORCED_FORMAT] = schema.pop("format")  # pydantic enforces it, and a change to it needs review.
            schema |= {"format": "uuid"} if schema[UNENFORCED_FORMAT].startswith("uuid") else {}
    return {"$schema": "", **root}


def _secret_fields(kind: Any, seen: set[type]) -> Iterator[str]:
    """The names of the fields of type `Secret[…]` in a type, of which pydantic's schema says nothing."""
    for argument in typing.get_args(kind):
        yield from _secret_fields(argument, seen)
    if not isinstance(kind, type) or kind in seen:
        return
    seen.add(kind)
    if issubclass(kind, BaseModel):
        infos = kind.model_fields.items()
        fields = [
            (one, info.annotation)
            for name, info in infos
            for one in (name, info.validation_alias, info.serialization_alias)
        ]
    else:
        fields = (
            list(typing.get_type_hints(kind).items())
            if hasattr(kind, "__dataclass_fields__") or issubclass(kind, dict)
            else []
        )
    for name, hint in fields:
        yield from [name] if isinstance(name, str) and _is_secret(hint) else _secret_fields(hint, seen)


def _is_secret(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    return (isinstance(origin, type) and issubclass(origin, Secret)) or any(map(_is_secret, typing.get_args(hint)))
