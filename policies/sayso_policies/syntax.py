"""A condition's syntax tree, reduced to what the checks need: which values it reads, and what it does with them."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from sayso_policies.cel_proto import root_of

# A variable, then the keys below it. None stands for any element of a list.
Path = tuple[str | None, ...]


class Const(Struct, frozen=True):
    value: Any


class Ref(Struct, frozen=True):
    """A read of `path`. It is optional when written as `args.?name`."""

    path: Path
    optional: bool = False


class Has(Struct, frozen=True):
    path: Path


class Op(Struct, frozen=True):
    """A CEL function or operator by its own name, or one of `list`, `loop` and `other`."""

    name: str
    args: tuple["Node", ...]


Node = Const | Ref | Has | Op

_STEPS = {"_[_]": False, "_[?_]": True, "_?._": True}  # operator: whether the value may be absent
_MAPS = {("args",), ("subject",), ("agent.attrs",), ("request.headers",)}


def tree_of(serialized: bytes) -> Node:
    """The tree of a compiled CEL expression."""
    return _node(root_of(serialized), {})


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Op):
        for arg in node.args:
            yield from walk(arg)


def spell(path: Path) -> str:
    return "".join("[]" if step is None else f".{step}" for step in path)[1:]


def _node(expr: Any, scope: Mapping[str, Node]) -> Node:
    match expr.WhichOneof("kind"):
        case "constant":
            field = expr.constant.WhichOneof("kind")
            return Const(None if field == "null" else getattr(expr.constant, field))
        case "ident":
            return scope.get(expr.ident.name, Ref((expr.ident.name,)))
        case "select":
            owner = _node(expr.select.operand, scope)
            if not isinstance(owner, Ref):
                return Op("other", (owner,))
            path = (*owner.path, expr.select.field)
            return Has(path) if expr.select.test_only else Ref(path, owner.optional)
        case "call":
            call = expr.call
            operands = [call.target, *call.args] if call.HasField("target") else call.args
            return _call(call.function, tuple(_node(operand, scope) for operand in operands))
        case "list":
            return Op("list", tuple(_node(element, scope) for element in expr.list.elements))
        case "loop":
            return _loop(expr.loop, scope)
    parts = [part for entry in expr.struct.entries for part in (entry.map_key, entry.value)]
    return Op("other", tuple(_node(part, scope) for part in parts))


def _call(name: str, args: tuple[Node, ...]) -> Node:
    match name, args:
        case _, (Ref(path, optional), Const(key)) if name in _STEPS:
            return Ref((*path, key if isinstance(key, str) else None), optional or _STEPS[name])
        case "@in", (Const(str(key)), Ref(path)) if path in _MAPS:
            return Has((*path, key))
        case "_&&_" | "_||_", _:
            groups = (arg.args if isinstance(arg, Op) and arg.name == name else (arg,) for arg in args)
            return Op(name, tuple(arg for group in groups for arg in group))
    return Op(name, args)


def _loop(loop: Any, scope: Mapping[str, Node]) -> Node:
    over, opaque = _node(loop.iter_range, scope), Op("other", ())
    element = Ref((*over.path, None)) if isinstance(over, Ref) else opaque
    inner = {**scope, loop.iter_var: element, loop.accu_var: opaque}
    return Op("loop", (over, _node(loop.accu_init, scope), _node(loop.loop_step, inner), _node(loop.result, inner)))
