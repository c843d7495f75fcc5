"""A Python function as a handler: the contract that its types declare, and how it is given a call's fields."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from types import NoneType, UnionType
from typing import Any

import msgspec
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError, create_model

from sayso.contracts.attempts import Unconvertible
from sayso.contracts.keywords import FORMATS, Schema, everything
from sayso.contracts.settings import Mistake
from sayso.ports import Misfit
from sayso_policies.conditions import suggest
from sayso_policies.shapes import follow

_AS_JSON_HAS_IT = (Any, object, str, int, bool, dict, list, NoneType)
_KEYS = ("handler", "python")
_EMPTY = inspect.Parameter.empty


class Function:
    """`aside` are the fields that are not the model's: those that are bound or fixed."""

    def __init__(self, function: Callable[..., Any], aside: Collection[str], fields: Collection[str] | None) -> None:
        self.call = function
        try:
            parameters = inspect.signature(function).parameters.values()
            self._hints = typing.get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
        except (TypeError, ValueError, NameError) as error:
            raise Mistake(_KEYS, f"is not a function whose signature can be read: {error}") from None
        if any(one.kind is one.POSITIONAL_ONLY for one in parameters):
            raise Mistake(_KEYS, "must take its fields as keyword arguments")
        self.is_async = inspect.iscoroutinefunction(function)
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._defaults = {
            one.name: one.default for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }
        own = [name for name in self._defaults if name not in aside]
        model = self._hints.get(own[0]) if len(own) == 1 and own[0] not in (fields or ()) else None
        # One parameter of a model's type takes all the fields.
        self._whole = own[0] if isinstance(model, type) and issubclass(model, BaseModel) else None
        self._absent = {name: None for name, default in self._defaults.items() if default is _EMPTY}
        try:
            types = {name: hint for name, hint in self._hints.items() if name in self._defaults and not _is_json(hint)}
            self._adapters = {name: TypeAdapter(hint) for name, hint in types.items()}
        except PydanticUserError as error:
            raise Mistake(_KEYS, f"has a type that pydantic cannot read: {error.message.partition('. ')[0]}") from None

    def check(self, fields: Collection[str]) -> None:
        """That it takes these fields, and needs no others."""
        for name in sorted(fields) if not (self._whole or self._takes_any) else ():
            if name not in self._defaults:
                raise Mistake(_KEYS, f'takes no argument "{name}"{suggest(name, self._defaults.keys() - set(fields))}')
        for name in self._absent:
            if name not in fields and name != self._whole:
                raise Mistake(_KEYS, f'needs "{name}", which is not a field of the input')

    def arguments(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields as the function's types have them. This runs the user's validators, so not on the event loop."""
        given = {**self._absent, **fields}
        for name, value in fields.items():
            if type(value) in (dict, list):  # The function may change it, and the postcondition has yet to read it.
                given[name] = msgspec.to_builtins(value)
        if self._whole:
            inside = self._hints[self._whole].model_fields
            own = {name: value for name, value in given.items() if name in self._defaults}
            given = own | {
                self._whole: {k: v for k, v in fields.items() if k in inside or k not in own or k == self._whole}
            }
        return self._converted(given, fields) if self._adapters else given

    def _converted(self, given: dict[str, Any], fields: Mapping[str, Any]) -> Mapping[str, Any]:
        misfits = []
        for name, adapter in self._adapters.items():
            try:
                if name in fields or name == self._whole:
                    given[name] = adapter.validate_json(msgspec.json.encode(given[name]))
            except ValidationError as error:
                start = () if name == self._whole else (name,)
                misfits += [
                    Misfit(".".join(map(str, (*start, *one["loc"]))), one["msg"].removeprefix("Value error, "))
                    for one in error.errors()[:100]
                ]
        if misfits:
            raise Unconvertible(misfits)
        return given

    def input_schema(self, fixed: Collection[str]) -> Schema:
        fields: dict[str, Any] = {}
        for name, default in self._defaults.items():
            if name not in self._hints and name not in fixed:
                raise Mistake(("input",), f'cannot be told, since the parameter "{name}" has no type')
            if name != self._whole and name not in fixed:
                fields[name] = (self._hints[name], ... if default is _EMPTY else default)
        base = self._hints[self._whole] if self._whole else None
        return _schema("input", lambda: create_model("Input", __base__=base, **fields).model_json_schema())

    def output_schema(self) -> Schema:
        if "return" not in self._hints:
            raise Mistake(("output",), "cannot be told, since the function has no return type")
        if self._hints["return"] is NoneType:
            return {"type": "object", "properties": {}}
        return _schema("output", lambda: TypeAdapter(self._hints["return"]).json_schema(mode="serialization"))


def _is_json(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, UnionType, list, dict):
        return all(map(_is_json, typing.get_args(hint)))
    return hint in _AS_JSON_HAS_IT


def _schema(side: str, generate: Callable[[], Schema]) -> Schema:
    try:
        root = generate()
    except (PydanticUserError, NameError) as error:
        raise Mistake((side,), f"has a type with no JSON Schema: {str(error).partition(chr(10))[0]}") from None
    if "$ref" in root:  # A model that holds itself.
        root = {"$defs": root["$defs"], **follow(root, root["$ref"])}
    if root.get("type") != "object":
        raise Mistake((side,), "must be an object: a model, a dataclass or a TypedDict")
    root.pop("description", None)
    for _, schema in everything(root):
        schema.pop("title", None)  # It only repeats a name.
        if str(schema.get("format")).startswith("uuid"):
            schema["format"] = "uuid"
        elif schema.get("format") not in (*FORMATS, "password"):
            schema.pop("format", None)  # pydantic enforces its own.
    return root
