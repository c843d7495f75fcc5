"""A contract's versions in order, those in files and those only in the lock, and the step from each to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from semantic_version import Version

from sayso.config.source import Problem
from sayso.contracts.changes import Change, changes, objection
from sayso.contracts.contract import Contract, Interface, text_of
from sayso.contracts.lock import Lock, key_of
from sayso.contracts.registry import Contracts


@dataclass(frozen=True)
class Step:
    """`contract` is the one to blame for it. A step is `locked` when both its ends are."""

    name: str
    old: Version
    new: Version
    changes: Sequence[Change]
    contract: Contract | None = None
    locked: bool = False

    @classmethod
    def between(
        cls, old: Interface, new: Interface, contract: Contract | None = None, *, locked: bool = False
    ) -> "Step":
        return cls(new["name"], Version(old["version"]), Version(new["version"]), changes(old, new), contract, locked)

    @property
    def rewritten(self) -> bool:
        """Whether it leads from a version as it was locked to that version as it is now."""
        return self.contract is not None and self.old == self.new

    def problem(self, *, reviewed: bool) -> Problem | None:
        if (
            self.contract is None
            or self.rewritten
            or not (text := objection(self.old, self.new, self.changes, reviewed=reviewed))
        ):
            return None
        return self.contract.problem(("version",), f"{self.name} {self.old} -> {self.new}: {text}")


def interfaces(contracts: Contracts, lock: Lock | None) -> dict[str, Interface]:
    return (lock.interfaces if lock else {}) | {key_of(one.interface): one.interface for one in contracts}


def steps(contracts: Contracts, lock: Lock | None) -> Iterator[Step]:
    """A pre-release promises nothing, so each version is compared with the last release before it."""
    locked = lock.interfaces if lock else {}
    present = {key_of(one.interface): one for one in contracts}
    for key, contract in present.items():
        if key in locked and text_of(locked[key]) != contract.text:
            yield Step.between(locked[key], contract.interface, contract)
    known = sorted(interfaces(contracts, lock).values(), key=lambda one: (one["name"], Version(one["version"])))
    base: Interface | None = None
    for before, new in pairwise(known):
        base = base if "-" in before["version"] else before
        if base and base["name"] == new["name"]:
            ends = [key_of(new), key_of(base)]
            blamed = [present[key] for key in sorted(ends, key=locked.__contains__) if key in present]
            yield Step.between(base, new, next(iter(blamed), None), locked=all(key in locked for key in ends))
