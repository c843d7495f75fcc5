"""The CEL in a contract: formulas that build one object from others, and checks that an effect took place."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec

from sayso.config.source import Keys
from sayso.contracts.attempts import Unworkable
from sayso.contracts.settings import CheckSettings, Mistake
from sayso_policies.arguments import misread
from sayso_policies.conditions import BadCondition, Compiler, Condition, Failure, suggest_or_list
from sayso_policies.shapes import Shape
from sayso_policies.syntax import Path, Ref, spell

Shapes = Mapping[str, Shape]  # Of each variable.
Variables = Mapping[str, Any]

ANY = Shape.of(None)
_ABSENT = object()


class Mapper:
    """Builds an object from the variable `main`. A field with no formula keeps its name and value.

    It is dropped if the `target` lacks it, or, where nothing is known of that, if a formula has used it.
    """

    def __init__(
        self, formulas: Mapping[str, str], main: str | None, shapes: Shapes, target: Shape | None, keys: Keys
    ) -> None:
        self._formulas = {name: _compile(text, shapes, (*keys, name), formula=True) for name, text in formulas.items()}
        self._main, self._target = main, target
        self.used = {name for field in formulas for name in self.sources(field)}
        for name in filter(target.lacks, formulas) if target else ():
            raise Mistake((*keys, name), f"is not a field{suggest_or_list(name, target.names if target else ())}")
        source = shapes[main].names if main else frozenset()
        self.names = {*formulas, *filter(self._keeps, source)}
        self.dropped = sorted(source - self.names - self.used)

    def sources(self, field: str) -> set[str]:
        """The fields of `main` that this one is made from."""
        if field not in self._formulas:
            return {field}
        return {str(path[1]) for path in self._formulas[field].reads if path[0] == self._main and path[1:]}

    def build(self, variables: Variables) -> dict[str, Any]:
        source = variables[self._main] if self._main else {}
        built = {name: value for name, value in source.items() if name not in self._formulas and self._keeps(name)}
        for name, formula in self._formulas.items():
            if (value := _value(formula, variables)) is not _ABSENT:
                built[name] = value
        return built

    def _keeps(self, name: str) -> bool:
        return not self._target.lacks(name) if self._target else name not in self.used


@dataclass(frozen=True)
class Check:
    """A read, and a condition on its `result`. `version` is set where the tool is a contract."""

    tool: str
    version: str | None
    args: Mapper
    when: Condition
    within: float
    binds: tuple[str, ...] = ()  # What the read needs of the caller.

    @classmethod
    def of(
        cls, spec: CheckSettings, version: str | None, shapes: Shapes, tool: tuple[Shape | None, Shape], keys: Keys
    ) -> "Check":
        """`tool` has the shapes of the read's input and output."""
        args = Mapper(spec.args, None, shapes, tool[0], (*keys, "args"))
        when = _compile(spec.when, {**shapes, "result": tool[1]}, (*keys, "when"), formula=False)
        if not any(path[0] == "result" for path in when.reads):
            raise Mistake((*keys, "when"), 'shows nothing, since it does not read "result"')
        return cls(spec.tool.partition("@")[0], version, args, when, spec.within or 0)

    def holds(self, variables: Variables) -> bool:
        if isinstance(answer := self.when.evaluate(_readable(self.when, variables)), Failure):
            raise Unworkable(f"its condition failed: {answer.text}")
        return answer

    def observed(self, variables: Variables) -> dict[str, Any]:
        """The parts of the result that the condition reads."""
        paths = {path[: path.index(None)] if None in path else path for path in self.when.reads if path[0] == "result"}
        found = {spell(path): _at(path, variables) for path in sorted(paths)}
        return {name: value for name, value in found.items() if value is not _ABSENT}


@cache
def _compiler(variables: tuple[str, ...]) -> Compiler:
    return Compiler(variables)


def _compile(source: str, shapes: Shapes, keys: Keys, *, formula: bool) -> Condition:
    try:
        compiled = _compiler(tuple(shapes)).compile(source, formula=formula)
    except BadCondition as error:
        hint = "; put a constant text in quotes of its own" * (formula and not any(name in source for name in shapes))
        raise Mistake(keys, f"is not valid CEL: {error}{hint}") from None
    for path in sorted(compiled.reads, key=spell):
        shape = shapes[str(path[0])]
        for depth, step in enumerate(path[1:], 2):
            if step is not None and shape.lacks(step):
                raise Mistake(
                    keys, f"reads {spell(path[:depth])}, which is not a field{suggest_or_list(step, shape.names)}"
                )
            shape = shape.child(step)
    return compiled


def _value(formula: Condition, variables: Variables) -> Any:
    if isinstance(tree := formula.tree, Ref) and None not in tree.path:
        return _at(tree.path, variables)  # Passed on exactly, and left out if it was.
    if isinstance(value := formula.value(_readable(formula, variables)), Failure):
        raise Unworkable(f"{formula.source} failed: {value.text}")
    try:
        plain = msgspec.to_builtins(value, str_keys=True)
    except TypeError:
        raise Unworkable(f"the value of {formula.source} is not JSON") from None
    if not all(math.isfinite(number) for number in _leaves(plain) if type(number) is float):
        raise Unworkable(f"the value of {formula.source} is not a finite number")
    return plain


def _at(path: Path, variables: Variables) -> Any:
    value: Any = variables
    for step in path:
        value = value.get(step, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _readable(condition: Condition, variables: Variables) -> Variables:
    """What CEL is given: only the fields that it reads, and none that it would misread."""
    given: dict[str, dict[str, Any]] = {}
    for path in condition.reads:
        name, whole = str(path[0]), variables[str(path[0])]
        wanted = whole if len(path) == 1 or path[1] is None else whole.keys() & {path[1]}
        given.setdefault(name, {}).update({key: _doubles(whole[key]) for key in wanted})
        if problem := misread(given[name], ANY, path):
            raise Unworkable(problem)
    return given


def _doubles(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_doubles, value))
    return float(value) if isinstance(value, Decimal) else value


def _leaves(value: Any) -> Iterator[Any]:
    if not isinstance(value, dict | list):
        yield value
        return
    for item in value.values() if isinstance(value, dict) else value:
        yield from _leaves(item)
