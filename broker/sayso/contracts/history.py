"""A contract's versions in order, those in files and those only in the lock, and the step from each to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from semantic_version import Version

from sayso.config.source import Problem
from sayso.contracts.changes import Change, changes, objection
from sayso.contracts.contract import Contract, Interface, major_of
from sayso.contracts.lock import Lock, key_of
from sayso.contracts.registry import Contracts


@dataclass(frozen=True)
class Step:
    """`contract` is the one to blame for it. A step is `locked` when both its ends are."""

    before: Interface
    after: Interface
    contract: Contract | None = None
    locked: bool = False

    @property
    def name(self) -> str:
        return str(self.after["name"])

    @property
    def old(self) -> Version:
        return Version(self.before["version"])

    @property
    def new(self) -> Version:
        return Version(self.after["version"])

    @property
    def within_major(self) -> bool:
        return major_of(self.old) == major_of(self.new)

    @cached_property
    def changes(self) -> Sequence[Change]:
        return changes(self.before, self.after)

    @property
    def rewritten(self) -> bool:
        """Whether it leads from a version as it was locked to that version as it is now."""
        return self.contract is not None and self.old == self.new

    @property
    def breaks(self) -> bool:
        return any(change.kind == "breaking" for change in self.changes)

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
    locked = lock.interfaces if lock else {}
    present = {key_of(one.interface): one for one in contracts}
    for before, contract in lock.changed(contracts) if lock else ():
        yield Step(before, contract.interface, contract)
    known = sorted(interfaces(contracts, lock).values(), key=lambda one: (one["name"], Version(one["version"])))
    for _, versions in groupby(known, lambda one: one["name"]):
        releases: list[Interface] = []  # A pre-release promises nothing, so nothing is compared with it.
        for new in versions:
            for old in releases:
                ends = [key_of(new), key_of(old)]
                blamed = [present[key] for key in sorted(ends, key=locked.__contains__) if key in present]
                step = Step(old, new, next(iter(blamed), None), all(key in locked for key in ends))
                # A session may have been shown any release of the major, and two harmless steps can add up to a break.
                if old is releases[-1] or (ends[1] in locked and not step.locked and step.within_major and step.breaks):
                    yield step
            releases += [new] * ("-" not in new["version"])


def understatements(contracts: Contracts, lock: Lock | None) -> Iterator[Problem]:
    """Callers move on to a newer minor unasked, so one that would break a locked version's callers does not load."""
    for step in steps(contracts, lock):
        if step.within_major and not step.locked and (problem := step.problem(reviewed=False)):
            promised = lock and key_of(step.before) in lock.interfaces
            text = f"{problem.text} ({step.changes[0].where}: {step.changes[0].text})"
            yield replace(problem, text=text, severity="error" if promised and step.breaks else "warning")
