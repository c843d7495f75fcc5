"""A Python function as a handler: that it fits its contract, and how it is given a call's fields."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from types import NoneType, UnionType
from typing import Any

import msgspec
from pydantic import AliasChoices, BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from sayso.contracts.attempts import Unconvertible
from sayso.contracts.settings import Mistake
from sayso.ports import Misfit
from sayso_policies.conditions import suggest

EMPTY = inspect.Parameter.empty
_AS_JSON_HAS_IT = (Any, object, str, int, bool, dict, list, NoneType)
_KEYS = ("handler", "python")


class Function:
    """`aside` are the fields that are not the model's: those that are bound or fixed.

    `whole` names the parameter that takes all the fields, where there is just one and it is of a model's type.
    """

    def __init__(self, function: Callable[..., Any], aside: Collection[str], fields: Collection[str] | None) -> None:
        self.call, self.is_async = function, inspect.iscoroutinefunction(function)
        try:
            parameters = inspect.signature(function).parameters.values()
            self.hints = typing.get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
            self.defaults = {
                one.name: one.default for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            }
            types = {name: hint for name, hint in self.hints.items() if name in self.defaults and not _is_json(hint)}
            self._adapters = {name: TypeAdapter(hint) for name, hint in types.items()}
        except Exception as error:  # noqa: BLE001  The boundary with the user's types, which are evaluated here.
            raise Mistake(_KEYS, f"is not a function whose signature can be read: {first_line(error)}") from None
        if any(one.kind is one.POSITIONAL_ONLY for one in parameters):
            raise Mistake(_KEYS, "must take its fields as keyword arguments")
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        own = [name for name in self.defaults if name not in aside]
        model = self.hints.get(own[0]) if len(own) == 1 and own[0] not in (fields or ()) else None
        self.whole = own[0] if isinstance(model, type) and issubclass(model, BaseModel) else None
        self._inside = _keys_of(self.hints[self.whole]) if self.whole else {}
        self._aside = aside
        self._described = {name: one for name, one in self.defaults.items() if isinstance(one, FieldInfo)}
        needed = [name for name, info in self._described.items() if info.is_required()]
        self._absent = dict.fromkeys([*needed, *(name for name, default in self.defaults.items() if default is EMPTY)])

    def check(self, fields: Collection[str]) -> None:
        """That it takes these fields, and needs no others."""
        for key, name in self._inside.items():
            if name in self._aside and key != name:  # The model could set it under that key.
                raise Mistake(_KEYS, f'has "{name}" under the alias "{key}"; bind or fix it by that name')
        takes_any = self.hints[self.whole].model_config.get("extra") == "allow" if self.whole else self._takes_any
        known = {*self.defaults, *self._inside} - {self.whole}
        for name in sorted(set(fields) - known) if not takes_any else ():
            raise Mistake(_KEYS, f'takes no argument "{name}"{suggest(name, map(str, known - set(fields)))}')
        for name in self._absent:
            if name not in fields and name != self.whole:
                raise Mistake(_KEYS, f'needs "{name}", which is not a field of the input')

    def arguments(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields as the function's types have them. This runs the user's validators, so not on the event loop."""
        given = {**self._absent, **fields}
        for name, value in fields.items():
            if type(value) in (dict, list):  # The function may change it, and the postcondition has yet to read it.
                given[name] = msgspec.to_builtins(value)
        for name, info in self._described.items():
            if name not in given:
                given[name] = info.get_default(call_default_factory=True, validated_data={})
        if self.whole:
            own = {name: value for name, value in given.items() if name in self.defaults and name != self.whole}
            given = own | {
                self.whole: {key: value for key, value in fields.items() if key in self._inside or key not in own}
            }
        return self._converted(given, fields) if self._adapters else given

    def _converted(self, given: dict[str, Any], fields: Mapping[str, Any]) -> Mapping[str, Any]:
        misfits = []
        for name, adapter in self._adapters.items():
            try:
                if name in fields or name == self.whole:
                    given[name] = adapter.validate_json(msgspec.json.encode(given[name]))
            except ValidationError as error:
                start = () if name == self.whole else (name,)
                misfits += [
                    Misfit(".".join(map(str, (*start, *one["loc"]))), one["msg"].removeprefix("Value error, "))
                    for one in error.errors()[:100]
                ]
        if misfits:
            raise Unconvertible(misfits)
        return given


def first_line(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:300]


def _keys_of(model: type[BaseModel]) -> dict[str, str]:
    """Each key that the model reads, and the field that it fills."""
    keys: dict[str, str] = {}
    for name, info in model.model_fields.items():
        alias = info.validation_alias
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        by_name = model.model_config.get("populate_by_name") or model.model_config.get("validate_by_name")
        keys |= {key if isinstance(key, str) else str(key.path[0]): name for key in [*choices, *[name] * bool(by_name)]}
    return keys


def _is_json(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, UnionType, list, dict):
        return all(map(_is_json, typing.get_args(hint)))
    return hint in _AS_JSON_HAS_IT
