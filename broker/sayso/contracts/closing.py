"""Closing a schema's objects to the fields that they list, and opening them again for clients."""

from collections.abc import Sequence

from sayso.contracts.keywords import DESCRIBING, VALUES, Schema, beside, choices, copied, everything, mixes, parts

_OTHERS = ("additionalProperties", "unevaluatedProperties")
_FENCE_DEPTH = 4
# With one of these, a stricter part can make a laxer whole.
TWISTING = ("oneOf", "not", "if", "contains")


def closed(declared: Schema) -> Schema:
    """A copy in which an object that lists its fields has no others, unless it says that it may."""
    root = copied(declared)
    shared = {id(part) for _, schema in everything(root) if mixes(schema) for part in beside(schema, root)}
    todo, seen = [root], set()
    fences: list[tuple[Schema, Schema]] = []
    while todo:
        if id(schema := todo.pop()) in seen:
            continue
        seen.add(id(schema))
        others = list(beside(schema, root))
        if others and not mixes(schema) and shared.isdisjoint(map(id, others)):
            todo += choices(schema, root)  # Each is the whole value, and is closed by itself.
            continue
        group = [schema, *beside(schema, root, DESCRIBING)]
        if _lists_all(group):
            schema["unevaluatedProperties" if others else "additionalProperties"] = False
        for step, held in _below(group).items():
            if len(held) == 1:
                todo += held
            elif fence := _fence(held, root, _FENCE_DEPTH):  # To close either would shut out what the other allows.
                fences.append((schema, _wrapped(step, fence)))
    for schema, fence in fences:
        schema["allOf"] = [*schema.get("allOf", ()), fence]
    return root


def opened(declared: Schema) -> Schema:
    """An output as clients are shown it, so that one which knows a minor version accepts what the next returns."""
    root = copied(declared)
    nodes = [schema for _, schema in everything(root)]
    for schema in nodes if all(one.keys().isdisjoint(TWISTING) for one in nodes) else ():
        for key in _OTHERS:
            if schema.get(key) is False and "properties" in schema:
                del schema[key]
    return root


def _lists_all(group: Sequence[Schema]) -> bool:
    return any("properties" in one for one in group) and all(one.keys().isdisjoint(_OTHERS) for one in group)


def _below(group: Sequence[Schema]) -> dict[tuple[str | int, ...], list[Schema]]:
    found: dict[tuple[str | int, ...], list[Schema]] = {}
    for one in group:
        for step, part in parts(one, VALUES):
            found.setdefault(step, []).append(part)
    return found


def _fence(schemas: Sequence[Schema], root: Schema, depth: int) -> Schema:
    """A schema that only closes a value which several describe, to the fields that any of them lists."""
    group = [one for schema in schemas for one in (schema, *beside(schema, root, DESCRIBING))]
    fence: Schema = {}
    free = any(
        one.get("type") == "object" and one.keys().isdisjoint(("properties", "required")) and not mixes(one)
        for one in group
    )
    if _lists_all(group) and not free and not any("patternProperties" in one for one in group):
        names: Schema = {name: {} for one in group for name in one.get("properties", ())}
        fence = {"properties": names, "additionalProperties": False}
    for step, held in _below(group).items() if depth else ():
        if step[0] in ("properties", "items") and (inner := _fence(held, root, depth - 1)):
            fence[str(step[0])] = {**fence.get("properties", {}), step[1]: inner} if step[1:] else inner
    return fence


def _wrapped(step: tuple[str | int, ...], fence: Schema) -> Schema:
    return (
        {"properties": {step[1]: fence}} if step[0] == "properties" else {"items": fence} if step[0] == "items" else {}
    )
