"""How one schema differs from another, keyword by keyword. What cannot be shown to widen or narrow is `unclear`."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from sayso.contracts.keywords import LIST, ONE, TABLE, UNENFORCED_FORMAT, WORDING
from sayso_policies.shapes import SENSITIVE, follow

# `added` and `dropped` are fields of an object that says nothing of other fields.
Way = Literal["widened", "narrowed", "unclear", "added", "dropped", "masked", "reworded"]
Schema = Mapping[str, Any]

# Each bound: its name, the sign that makes a larger value the stricter one, and its keywords, the inclusive first.
_BOUNDS = (
    ("minimum", 1, ("minimum", "exclusiveMinimum")),
    ("maximum", -1, ("maximum", "exclusiveMaximum")),
    *(
        (f"{end}{what}", sign, (f"{end}{what}",))
        for what in ("Length", "Items", "Properties")
        for end, sign in (("min", 1), ("max", -1))
    ),
)
_DEMANDS = ("pattern", "format", "multipleOf", "uniqueItems", "dependentRequired")
# A wider schema inside one of these can narrow the whole; beside one of the others, so can a wider field.
_TWISTING = ("oneOf", "not", "if", "then", "else", "contains", "dependentSchemas", "propertyNames")
_ENTANGLING = ("unevaluatedProperties", "unevaluatedItems", "patternProperties", "prefixItems")
_NO_LESS_THAN_ZERO = ("minLength", "minItems", "minProperties")
# What null passes, or can be added to.
_TYPED = {
    "type",
    "enum",
    "items",
    "properties",
    "required",
    "additionalProperties",
    *_DEMANDS,
    *(key for *_, keys in _BOUNDS for key in keys),
}
_REMARKS = {*WORDING, "default", "$defs", "definitions"}


class Difference(NamedTuple):
    where: str
    way: Way
    rule: str
    text: str


class Differ:
    def __init__(self, old: Schema, new: Schema) -> None:
        self._roots = old, new
        self._seen: set[tuple[object, object, bool]] = set()

    def differences(self, where: str) -> list[Difference]:
        return list(dict.fromkeys(self._compare(*self._roots, where, False)))

    def _compare(self, old: Any, new: Any, where: str, twisted: bool) -> Iterator[Difference]:
        if old is False or new is False:
            if old is not new:
                way: Way = "widened" if old is False else "narrowed"
                yield from _doubted(
                    [Difference(where, way, "allowed", "now allowed" if old is False else "no longer allowed")], twisted
                )
            return
        pair = [_resolved({} if one is True else one, root) for one, root in zip((old, new), self._roots, strict=True)]
        (old, old_target), (new, new_target) = pair
        yield from _remarks(old, new, where)
        twisted = twisted or any(key in one for one in (old, new) for key in _ENTANGLING)
        if old_target or new_target:
            if (key := (old_target or _shown(old), new_target or _shown(new), twisted)) in self._seen:
                return
            self._seen.add(key)
        yield from _doubted(self._constraints(_plain(old), _plain(new), where, twisted), twisted)

    def _constraints(self, old: Schema, new: Schema, where: str, twisted: bool) -> Iterator[Difference]:
        if ("anyOf" in old) != ("anyOf" in new) and {"anyOf"} in (_constraining(old), _constraining(new)):
            old, new = (
                one if "anyOf" in one else {"anyOf": [{k: one[k] for k in _constraining(one)}]} for one in (old, new)
            )
        yield from _members("type", _types(old), _types(new), where)
        for keyword in ("enum", "const"):
            yield from _members("value", _values(old, keyword), _values(new, keyword), where)
        yield from _limits(old, new, where)
        yield from self._fields(old, new, where, twisted)
        for keyword in ("items", "additionalProperties") if twisted else ():
            if (keyword in old) != (keyword in new):  # Even `true` changes what is left for `unevaluated…`.
                yield from self._inside(keyword, old, new, where, twisted)
        if "items" in old or "items" in new:
            yield from self._compare(old.get("items", True), new.get("items", True), f"{where}[]", twisted)
        for keyword in ("$ref", "allOf", "anyOf", *_TWISTING, *_ENTANGLING, "minContains", "maxContains"):
            if keyword in old or keyword in new:
                found = self._inside(keyword, old, new, where, twisted or keyword in _TWISTING)
                yield from (one._replace(way="unclear") if keyword in ("not", "if") else one for one in found)

    def _fields(self, old: Schema, new: Schema, where: str, twisted: bool) -> Iterator[Difference]:
        before, after = old.get("properties", {}), new.get("properties", {})
        old_others, new_others = old.get("additionalProperties"), new.get("additionalProperties")
        for name in dict.fromkeys([*before, *after, *old.get("required", ()), *new.get("required", ())]):
            at, was, now = f"{where}.{name}", name in old.get("required", ()), name in new.get("required", ())
            rule, text = "required", "now required" if now else "no longer required"
            if name in before and name not in after and not new_others and new_others != {}:
                rule, text = "field-removed", "removed"
                yield Difference(at, "dropped" if new_others is None else "narrowed", rule, text)
            elif name in after and name not in before and not old_others and old_others != {}:
                rule, text = "field-added", "added, as required" if now else "added"
                yield Difference(at, "added" if old_others is None else "widened", rule, text)
            elif name in before or name in after:
                yield from self._compare(before.get(name, old_others), after.get(name, new_others), at, twisted)
            if was != now:
                yield Difference(at, "narrowed" if now else "widened", rule, text)
        if old_others is not None or new_others is not None:
            others = (True if one is None else one for one in (old_others, new_others))
            yield from self._compare(next(others), next(others), f"{where}.*", twisted)

    def _inside(self, keyword: str, old: Schema, new: Schema, where: str, twisted: bool) -> Iterator[Difference]:
        before, after = old.get(keyword), new.get(keyword)
        if before is None or after is None:
            yield Difference(where, "unclear", keyword, f'"{keyword}" was {"added" if before is None else "removed"}')
        elif keyword == "$ref":
            yield from self._compare({"$ref": before}, {"$ref": after}, where, twisted)
        elif keyword in ONE:
            yield from self._compare(before, after, where, twisted)
        elif keyword == "anyOf":
            yield from self._alternatives(before, after, where, twisted)
        elif keyword in LIST and len(before) == len(after):
            for one, other in zip(before, after, strict=True):
                yield from self._compare(one, other, where, twisted)
        elif keyword in TABLE and before.keys() == after.keys():
            for name in before:
                yield from self._compare(before[name], after[name], where, twisted)
        elif before != after:
            yield Difference(where, "unclear", keyword, f'"{keyword}" changed')

    def _alternatives(self, before: list[Any], after: list[Any], where: str, twisted: bool) -> Iterator[Difference]:
        """Any pairing is sound. Equals first, then like types, then the rest names the fewest changes."""
        rest, unpaired = list(after), []
        for one in before:
            if one in rest:
                yield from self._compare(one, rest.pop(rest.index(one)), where, twisted)
            else:
                unpaired.append(one)
        for one in list(unpaired):
            if alike := [other for other in rest if _kind(other) == _kind(one)]:
                unpaired.remove(one)
                yield from self._compare(one, rest.pop(rest.index(alike[0])), where, twisted)
        for one, other in zip(unpaired, rest, strict=False):
            yield from self._compare(one, other, where, twisted)
        if len(unpaired) != len(rest):
            more = len(rest) > len(unpaired)
            yield Difference(
                where,
                "widened" if more else "narrowed",
                "alternative",
                f"an alternative was {'added' if more else 'removed'}",
            )


def _doubted(found: Iterable[Difference], twisted: bool) -> Iterator[Difference]:
    """Where the parts do not simply add up, a change is at least as grave as it looks, and may be graver."""
    for one in found:
        yield one
        if twisted and one.way not in ("masked", "reworded"):
            yield one._replace(way="unclear")


def _kind(schema: Any) -> object:
    return (schema.get("type"), schema.get("$ref")) if isinstance(schema, dict) else schema


def _plain(schema: Schema) -> Schema:
    """One spelling of what can be said in two ways."""
    plain = {key: value for key, value in schema.items() if not (key in _NO_LESS_THAN_ZERO and value == 0)}
    if "const" in plain and "enum" not in plain:
        plain["enum"] = [plain.pop("const")]
    for _, sign, (inclusive, exclusive) in _BOUNDS[:2] if plain.get("type") == "integer" else ():
        if type(plain.get(exclusive)) is int and inclusive not in plain:
            plain[inclusive] = plain.pop(exclusive) + sign
    others = [one for one in plain.get("anyOf", ()) if one != {"type": "null"}]
    if _constraining(plain) == {"anyOf"} and len(others) == 1 < len(plain["anyOf"]) and isinstance(others[0], dict):
        inner = _plain(others[0])
        if isinstance(inner.get("type"), str) and inner.keys() <= _TYPED:
            return {
                **inner,
                "type": [inner["type"], "null"],
                **({"enum": [*inner["enum"], None]} if "enum" in inner else {}),
            }
    return plain


def _constraining(schema: Schema) -> set[str]:
    return {key for key in schema if key not in _REMARKS and not key.startswith("x-")}


def _resolved(schema: Schema, root: Schema) -> tuple[Schema, int]:
    """What a plain `$ref` stands for, with the identity of that target."""
    target = 0
    for _ in range(20):
        if _constraining(schema) != {"$ref"}:
            break
        found = follow(root, schema["$ref"])
        schema, target = {**found, **{key: value for key, value in schema.items() if key != "$ref"}}, id(found)
    return schema, target


def _remarks(old: Schema, new: Schema, where: str) -> Iterator[Difference]:
    if _shown(old.get("default")) != _shown(new.get("default")):
        yield Difference(where, "unclear", "default", _from_to("the default", old.get("default"), new.get("default")))
    if bool(old.get(SENSITIVE)) != (now := bool(new.get(SENSITIVE))):
        yield Difference(
            where, "masked" if now else "unclear", "sensitive", "now sensitive" if now else "no longer sensitive"
        )
    for key in sorted({*WORDING, *(key for key in (*old, *new) if key.startswith("x-"))} - {SENSITIVE}):
        if old.get(key) != new.get(key):
            binding = key == UNENFORCED_FORMAT
            yield Difference(
                where, "unclear" if binding else "reworded", "format" if binding else "wording", f'its "{key}" changed'
            )


def _members(noun: str, old: set[str] | None, new: set[str] | None, where: str) -> Iterator[Difference]:
    """None stands for no limit."""
    if old is None or new is None:
        if old != new:
            text = f"now only {_listed(new)}" if new is not None else f"now any {noun}"
            yield Difference(where, "widened" if new is None else "narrowed", noun, text)
        return
    if old - new:
        yield Difference(where, "narrowed", noun, f"no longer {_listed(old - new)}")
    if new - old:
        yield Difference(where, "widened", noun, f"may now be {_listed(new - old)}")


def _limits(old: Schema, new: Schema, where: str) -> Iterator[Difference]:
    for name, sign, keywords in _BOUNDS:
        before, after = (
            max(
                ((sign * one[key], strict) for strict, key in enumerate(keywords) if key in one), default=(-math.inf, 0)
            )
            for one in (old, new)
        )
        if before != after:
            said = [
                None if end == -math.inf else f"{sign * end}{' (exclusive)' * strict}"
                for end, strict in (before, after)
            ]
            yield Difference(
                where, "narrowed" if after > before else "widened", "bound", _from_to(name, *said).replace('"', "")
            )
    for keyword in _DEMANDS:
        if (was := old.get(keyword) or None) != (now := new.get(keyword) or None):
            ways: tuple[Way, ...] = ("narrowed",) if was is None else ("widened",) if now is None else ("unclear",)
            for way in ("narrowed", "widened") if keyword == "format" and was and now else ways:
                yield Difference(where, way, keyword, _from_to(keyword, was, now))


def _types(schema: Schema) -> set[str] | None:
    if (declared := schema.get("type")) is None:
        return None
    types = {declared} if isinstance(declared, str) else set(declared)
    return types | {"integer"} if "number" in types else types


def _values(schema: Schema, keyword: str) -> set[str] | None:
    return {*map(_shown, schema[keyword] if keyword == "enum" else [schema[keyword]])} if keyword in schema else None


def _listed(members: set[str]) -> str:
    names = sorted(members - {"integer"} if "number" in members else members)
    return ", ".join(names[:10]) + ", …" * (len(names) > 10)


def _shown(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _from_to(name: str, old: Any, new: Any) -> str:
    return f"{name} went from {'none' if old is None else _shown(old)} to {'none' if new is None else _shown(new)}"
