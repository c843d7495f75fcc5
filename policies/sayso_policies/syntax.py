"""A condition's syntax tree, reduced to what the checks need: which values it reads, and what it does with them."""

from collections.abc import Iterator, Mapping
from typing import Any

from cel.expr import checked_pb2
from google.protobuf import any_pb2
from msgspec import Struct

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
    return _node(checked_pb2.CheckedExpr.FromString(any_pb2.Any.FromString(serialized).value).expr, {})


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Op):
        for arg in node.args:
            yield from walk(arg)


def spell(path: Path) -> str:
    return "".join("[]" if step is None else f".{step}" for step in path)[1:]


def _node(expr: Any, scope: Mapping[str, Node]) -> Node:
    match expr.WhichOneof("expr_kind"):
        case "const_expr":
            field = expr.const_expr.WhichOneof("constant_kind")
            return Const(None if field == "null_value" else getattr(expr.const_expr, field))
        case "ident_expr":
            return scope.get(expr.ident_expr.name, Ref((expr.ident_expr.name,)))
        case "select_expr":
            owner = _node(expr.select_expr.operand, scope)
            if not isinstance(owner, Ref):
                return Op("other", (owner,))
            path = (*owner.path, expr.select_expr.field)
            return Has(path) if expr.select_expr.test_only else Ref(path, owner.optional)
        case "call_expr":
            call = expr.call_expr
            operands = [call.target, *call.args] if call.HasField("target") else call.args
            return _call(call.function, tuple(_node(operand, scope) for operand in operands))
        case "list_expr":
            return Op("list", tuple(_node(element, scope) for element in expr.list_expr.elements))
        case "comprehension_expr":
            return _loop(expr.comprehension_expr, scope)
    parts = [part for entry in expr.struct_expr.entries for part in (entry.map_key, entry.value)]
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
