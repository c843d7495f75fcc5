"""What changed between two versions of a contract, how grave each change is, and the version that it calls for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from semantic_version import Version

from sayso.contracts.closing import closed, opened
from sayso.contracts.contract import Interface, major_of
from sayso.contracts.differ import Differ, Way
from sayso_policies.values import EFFECTS

Kind = Literal["breaking", "review", "compatible"]

_ORDER: Sequence[Kind] = ("breaking", "review", "compatible")
_EITHER: Mapping[Way, Kind] = {"unclear": "review", "masked": "compatible", "reworded": "compatible"}
# Inputs may widen, and outputs may narrow. Clients are shown an open output, so a field may be added to one.
_KINDS: Mapping[str, Mapping[Way, Kind]] = {
    "input": {**_EITHER, "widened": "compatible", "narrowed": "breaking", "added": "review", "dropped": "breaking"},
    "output": {**_EITHER, "widened": "breaking", "narrowed": "compatible", "added": "compatible", "dropped": "review"},
}
# The other keys: how grave it is when one is added, removed or changed.
_KEYS: Mapping[str, tuple[Kind, Kind, Kind]] = {
    "name": ("breaking", "breaking", "breaking"),
    "description": ("compatible", "compatible", "compatible"),
    "bind": ("breaking", "breaking", "breaking"),
    "idempotency": ("breaking", "review", "breaking"),
    "idempotent": ("review", "review", "review"),
    "retryable": ("review", "review", "review"),
    "fallback": ("review", "compatible", "review"),
    "postcondition": ("compatible", "review", "review"),
}


class Change(NamedTuple):
    kind: Kind
    where: str
    rule: str
    text: str


def changes(old: Interface, new: Interface) -> list[Change]:
    """The gravest first."""
    found = sorted(_changes(old, new), key=lambda change: _ORDER.index(change.kind))
    gravest = {(change.where, change.text): change for change in reversed(found)}
    return [change for change in found if gravest[change.where, change.text] is change]


def least_version(old: Version, found: Sequence[Change]) -> Version:
    """The lowest version that these changes allow, if those that need review turn out to be compatible."""
    if any(change.kind == "breaking" for change in found):
        return old.next_major() if old.major else old.next_minor()
    return old.next_minor() if old.major and any(change.rule != "wording" for change in found) else old.next_patch()


def objection(old: Version, new: Version, found: Sequence[Change], *, reviewed: bool) -> str | None:
    """Why `new` does not say how much has changed since `old`."""
    if not found or major_of(old) != major_of(new):
        return None
    if new.truncate() < (least := least_version(old, found)):
        what = "a breaking change" if found[0].kind == "breaking" else "this change"
        return f"{what} needs version {least} or later"
    if found[0].kind == "review" and not reviewed:
        major = least_version(old, [found[0]._replace(kind="breaking")])
        return f"if no caller is harmed, run `sayso contracts lock --reviewed`; otherwise it needs version {major}"
    return None


def _changes(old: Interface, new: Interface) -> Iterator[Change]:
    inputs, outputs = (
        Differ(closed(old["input"]), closed(new["input"])),
        Differ(opened(old["output"]), opened(new["output"])),
    )
    for side, differ in (("input", inputs), ("output", outputs)):
        yield from (Change(_KINDS[side][one.way], one.where, one.rule, one.text) for one in differ.differences(side))
    before, after = old.get("errors", {}), new.get("errors", {})
    for code in {**before, **after}:
        if code not in before:
            yield Change("breaking", f"errors.{code}", "error-added", "added")
        elif code not in after:
            yield Change("compatible", f"errors.{code}", "error-removed", "removed")
        elif before[code] != after[code]:
            yield Change("compatible", f"errors.{code}", "wording", "its description changed")
    if (was := old.get("effect", "unknown")) != (now := new.get("effect", "unknown")):
        graver = EFFECTS.index(now) > EFFECTS.index(was)
        yield Change("breaking" if graver else "review", "effect", "effect", f"went from {was} to {now}")
    for key, kinds in _KEYS.items():
        if old.get(key) != new.get(key):
            how = 0 if key not in old else 1 if key not in new else 2
            yield Change(
                kinds[how], key, "wording" if key == "description" else key, ("added", "removed", "changed")[how]
            )
