"""Reading one condition against one tool's schema, to find what it can never see or never match."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import re2
from msgspec import Struct

from sayso_policies.conditions import suggest_or_list
from sayso_policies.shapes import Shape, type_of
from sayso_policies.syntax import Const, Has, Node, Op, Path, Ref, spell, walk
from sayso_policies.values import Tool

_ORDER = {"_<_": "_>_", "_<=_": "_>=_", "_>_": "_<_", "_>=_": "_<=_"}  # operator: its mirror image
_ON_TEXT = {"contains", "startsWith", "endsWith", "matches", "lowerAscii", "upperAscii", "trim", "split"}
_FOLDS: Mapping[str, Callable[[Any, Any], bool]] = {
    "_==_": operator.eq,
    "_!=_": operator.ne,
    "@in": lambda item, items: item in items,
    "contains": operator.contains,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
}
_KEYS_OF = {"subject": "no agent may delegate", "agent.attrs": "no agent has the attribute"}
_QUIET = re2.Options()
_QUIET.log_errors = False


class Note(Struct, frozen=True):
    """What one check found for one tool. With no text, the check passed.

    `absent`: a read of something that the tool lacks. `never`: a test that cannot hold for it. `unguarded` and
    `mixed`: a read or a sum that fails for some calls.
    """

    kind: Literal["absent", "never", "unguarded", "mixed"]
    about: object
    text: str | None = None


def title(tool: Tool) -> str:
    return f'"{tool.name}" {tool.version}' if tool.version else f'"{tool.name}"'


class Reading:
    """`world` gives the shape of each variable other than `args`."""

    def __init__(self, tool: Tool, args: Shape, world: Mapping[str, Shape]) -> None:
        self._tool = tool
        self._shapes = {**world, "args": args}
        self._constants = {("tool",): tool.name, ("effect",): tool.effect, ("kind",): tool.kind}
        self._constants["version",] = tool.version or ""

    def of(self, condition: Node) -> Iterator[Note]:
        yield from self._truths((condition,))
        yield from self._notes(condition, frozenset())

    def _truths(self, nodes: tuple[Node, ...]) -> Iterator[Note]:
        return (Note("never", node, self._never_typed(node.path, "boolean")) for node in nodes if isinstance(node, Ref))

    def _notes(self, node: Node, safe: frozenset[object]) -> Iterator[Note]:
        """`safe` holds the paths known to be present here, and `("set", path)` for those known not to be null."""
        if isinstance(node, Ref | Has):
            yield from self._reach(node, safe)
        elif isinstance(node, Op):
            yield from self._comparison(node, safe)
            if node.name in ("_&&_", "_||_"):
                yield from self._junction(node, safe)
            elif node.name == "_?_:_":
                test, *branches = node.args
                yield from self._notes(test, safe)
                for branch, truth in zip(branches, (True, False), strict=True):
                    if self._fold(test) in (None, truth):
                        yield from self._notes(branch, safe | _known(test, truth))
            else:
                for arg in node.args:
                    yield from self._notes(arg, safe)

    def _junction(self, node: Op, safe: frozenset[object]) -> Iterator[Note]:
        # CEL lets any operand absorb another's error, so each guards the rest, whatever their order.
        goes_on = node.name == "_&&_"
        settled = [arg for arg in node.args if self._fold(arg) is (not goes_on)]
        for arg in settled or node.args:
            others = (_known(other, goes_on) for other in node.args if other is not arg)
            yield from self._notes(arg, safe.union(*others))
        if goes_on:
            yield Note("never", node, _contradiction(node))

    def _reach(self, node: Ref | Has, safe: frozenset[object]) -> Iterator[Note]:
        root, shape = str(node.path[0]), self._shape(node.path[:1])
        for depth, step in enumerate(node.path[1:], 2):
            path = node.path[:depth]
            if step is not None and root == "request.headers" and step != step.lower():
                yield Note("never", path, f'header names are lower case; did you mean "{step.lower()}"?')
            elif step is not None:
                tested = path == node.path if isinstance(node, Has) else node.optional
                guarded = tested or path in safe
                if shape.lacks(step):
                    owner = _KEYS_OF.get(root) if depth == 2 else None
                    owner = owner or f"{title(self._tool)} has no argument"
                    text = f'{owner} "{spell(path).removeprefix(root + ".")}"{suggest_or_list(step, shape.names)}'
                    yield Note("never" if guarded else "absent", path, text)
                    return
                yield Note("never", path)
                if not guarded and root == "args" and step in shape.names and not shape.requires(step):
                    yield Note("unguarded", path, f"{spell(path)} is optional; guard it with has({spell(path)})")
            shape = shape.child(step)

    def _comparison(self, node: Op, safe: frozenset[object]) -> Iterator[Note]:
        match _normal(_past_default(node)):
            case Op("_&&_" | "_||_" | "!_", operands):
                yield from self._truths(operands)
            case Op("_*_" | "_/_" | "_+_" | "_-_" | "_%_", operands):
                yield from self._arithmetic(operands)
            case Op("_==_" | "_!=_", (Ref(path), Const(value))) if value is not None:
                yield Note("never", node, self._never_equal(path, value))
            case Op("@in", (Ref(path), Op("list", items))):
                for item in items:
                    if isinstance(item, Const) and item.value is not None:
                        yield Note("never", (node, item), self._never_equal(path, item.value))
            case Op("@in", (Const(value), Ref(path))) if self._shape(path).types <= {"array", "null"}:
                yield Note("never", node, self._never_equal((*path, None), value))
            case Op("@in", (_, Ref(path))):
                problem = self._never_typed(path, "array", "object")
                yield Note("never", node, problem and problem + "; for text, use .contains()" * ("string" in problem))
            case Op(name, (Ref(path), Const(value))) if name in _ORDER:
                yield Note("never", node, self._never_ordered(path, name, value))
                yield from self._nullable(path, safe)
            case Op(name, (Ref(path), *_)) if name in _ON_TEXT:
                yield Note("never", node, self._never_typed(path, "string"))
                yield from self._nullable(path, safe)
        if node.name == "matches" and isinstance(pattern := node.args[-1], Const):
            try:
                re2.compile(pattern.value, _QUIET)
            except re2.error as error:
                yield Note("never", pattern, f"{pattern.value!r} is not an RE2 pattern: {error.args[0].decode()}")

    def _arithmetic(self, operands: tuple[Node, ...]) -> Iterator[Note]:
        """CEL does not mix integers and fractions, and JSON's `5` and `5.5` are one of each."""
        fractions = any(isinstance(item, Const) and isinstance(item.value, float) for item in operands)
        for path in (item.path for item in operands if isinstance(item, Ref) and item.path[0] == "args"):
            shape = self._shape(path)
            if shape.types - {"null"} == {"number"} and (fractions or not shape.whole):
                text = f"arithmetic cannot mix 5 and 5.5; write double({spell(path)}), and constants as 5.0"
                yield Note("mixed", ("mixed", path), text)

    def _nullable(self, path: Path, safe: frozenset[object]) -> Iterator[Note]:
        types = self._shape(path).types
        if "null" in types and len(types) == 2 and ("set", path) not in safe:
            yield Note("unguarded", ("set", path), f"{spell(path)} may be null; guard it with {spell(path)} != null")

    def _never_typed(self, path: Path, *wanted: str) -> str | None:
        types = self._shape(path).types
        if types.isdisjoint(wanted):
            return f"{self._name(path)} is of type {' or '.join(sorted(types))}, never {' or '.join(wanted)}"
        return None

    def _never_equal(self, path: Path, value: Any) -> str | None:
        shape = self._shape(path)
        if problem := self._never_typed(path, type_of(value)):
            return problem + _retyped(value, shape)
        if shape.values is not None and value not in shape.values:
            return f"{self._name(path)} is never {_literal(value)}" + suggest_or_list(
                str(value), {str(known) for known in shape.values if known is not None}
            )
        if type_of(value) == "number" and shape.whole and value % 1:
            return f"{self._name(path)} is an integer, never {value}"
        return self._never_ordered(path, "_==_", value)

    def _never_ordered(self, path: Path, name: str, value: Any) -> str | None:
        shape = self._shape(path)
        if problem := self._never_typed(path, type_of(value)):
            return problem + _retyped(value, shape)
        if type_of(value) != "number":
            return None
        (low, high), (least, most) = _interval(name, value), shape.bounds
        if low > most or high < least:
            limit = f"at most {most:g}" if low > most else f"at least {least:g}"
            return f"{self._name(path)} is {limit}, never {name.strip('_')} {value}"
        return None

    def _name(self, path: Path) -> str:
        return f'{spell(path)} of "{self._tool.name}"' if path[0] == "args" else spell(path)

    def _shape(self, path: Path) -> Shape:
        shape = self._shapes.get(str(path[0])) or Shape.of(None)
        for step in path[1:]:
            shape = shape.child(step)
        return shape

    def _fold(self, node: Node) -> Any:
        """The value that a part of the condition has in every call to this tool, or None."""
        match node:
            case Const(value):
                return value
            case Ref(path):
                return self._constants.get(path)  # type: ignore[arg-type]
            case Has(path):
                return False if self._shape(path[:-1]).lacks(str(path[-1])) else None
            case Op(name, args):
                values = [self._fold(arg) for arg in args]
                if name in ("_&&_", "_||_") and any(value is (name == "_||_") for value in values):
                    return name == "_||_"
                if None in values:
                    return None
                if name == "list":
                    return values
                if name in ("_&&_", "_||_", "!_"):
                    return not values[0] if name == "!_" else name == "_&&_"
                return _FOLDS[name](*values) if name in _FOLDS and isinstance(values[0], str) else None


def _normal(node: Node) -> Node:
    """The same comparison with the constant on the right."""
    match node:
        case Op(name, (Const() as constant, Ref() as ref)) if name in _ORDER or name in ("_==_", "_!=_"):
            return Op(_ORDER.get(name, name), (ref, constant))
    return node


def _past_default(node: Op) -> Op:
    """A test of `args.?x.orValue(default)` as a test of `args.x`, unless the default itself passes it."""
    match node.args:
        case (Op("orValue", (Ref() as ref, Const(default))), *rest):
            others = [other.value for item in rest for other in walk(item) if isinstance(other, Const)]
            ordered = node.name in _ORDER and {type_of(value) for value in (default, *others)} == {"number"}
            low, high = _interval(node.name, others[0]) if ordered and others else (math.inf, -math.inf)
            if default not in others and not (ordered and low <= default <= high):
                return Op(node.name, (ref, *rest))
    return node


def _known(node: Node, truth: bool) -> frozenset[object]:
    """What is safe to read once `node` has had this value."""
    match _normal(node):
        case Has(path) if truth:
            return frozenset(path[:depth] for depth in range(2, len(path) + 1))
        case Op("@in", (Const(str(key)), Ref(path))) if truth:
            return frozenset([(*path, key)])
        case Op("_==_" | "_!=_" as name, (Ref(path), Const(None))) if truth == (name == "_!=_"):
            return frozenset([("set", path)])
        case Op("!_", (inner,)):
            return _known(inner, not truth)
        case Op("_&&_" | "_||_" as name, args) if truth == (name == "_&&_"):
            return frozenset().union(*(_known(arg, truth) for arg in args))
    return frozenset()


def _interval(name: str, value: float) -> tuple[float, float]:
    above, below = (math.nextafter(value, math.inf), math.nextafter(value, -math.inf))
    if abs(value) >= 2**53:  # No double lies just beside such a number.
        above = below = value
    low = {"_>_": above, "_>=_": value, "_==_": value}.get(name, -math.inf)
    return low, {"_<_": below, "_<=_": value, "_==_": value}.get(name, math.inf)


def _contradiction(conjunction: Op) -> str | None:
    ranges: dict[Path, tuple[float, float]] = {}
    texts: dict[Path, str] = {}
    for arg in conjunction.args:
        match _normal(arg):
            case Op(name, (Ref(path), Const(value))) if None not in path:
                clash = name == "_==_" and isinstance(value, str) and texts.setdefault(path, value) != value
                if type_of(value) == "number" and (name in _ORDER or name == "_==_"):
                    (low, high), (least, most) = _interval(name, value), ranges.get(path, (-math.inf, math.inf))
                    ranges[path] = max(low, least), min(high, most)
                    clash = ranges[path][0] > ranges[path][1]
                if clash:
                    return f'no value of {spell(path)} passes all of its comparisons; did you mean "||"?'
    return None


def _literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def _retyped(value: Any, shape: Shape) -> str:
    if isinstance(value, str) and not shape.types.isdisjoint(("number", "boolean")):
        return f"; did you mean {value} without quotes?"
    return f'; did you mean "{_literal(value)}" in quotes?' if "string" in shape.types else ""
