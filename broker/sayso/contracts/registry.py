"""All versions of all contracts, and which one a call gets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from sayso.config.settings import Settings
from sayso.config.source import Problem, Source, Stamps
from sayso_policies.conditions import suggest_or_list

if TYPE_CHECKING:
    from semantic_version import NpmSpec

    from sayso.contracts.code import Code
    from sayso.contracts.contract import Contract
    from sayso.contracts.lock import Lock

ANY_VERSION = "*"


@lru_cache(maxsize=1024)
def range_of(text: str) -> "NpmSpec | None":
    """A range as npm writes it, or as pip does where that means the same."""
    from semantic_version import NpmSpec

    plain = re.sub(r"(?<=[<>=~^])\s+", "", text.replace("==", "=")).replace(",", " ")
    try:
        return NpmSpec(" ".join(plain.split())) if 0 < len(plain.strip()) <= 100 else None
    except (ValueError, AttributeError):
        return None


def within(versions: Iterable["Contract"], text: str | None) -> list["Contract"]:
    if text is None or text == ANY_VERSION:
        return list(versions)
    spec = range_of(text)
    return [contract for contract in versions if spec and spec.match(contract.version)]


def newest(versions: Sequence["Contract"]) -> "Contract | None":
    """One that is served before one that is only designed, and a release before a pre-release."""
    return max(versions, key=lambda one: (one.served, not one.version.prerelease, one.version), default=None)


class Contracts:
    """`pins` are each agent's ranges, by contract."""

    def __init__(
        self, contracts: Iterable["Contract"] = (), pins: Mapping[str, Mapping[str, str]] | None = None
    ) -> None:
        self.versions: dict[str, list[Contract]] = defaultdict(list)  # Oldest first.
        for contract in sorted(contracts, key=lambda one: (one.spec.name, one.version)):
            self.versions[contract.spec.name].append(contract)
        self.versions = dict(self.versions)
        self.pins = pins or {}
        # Servers' tools that are reached only through a contract.
        self.behind = {one.spec.handler.tool: one for one in self if one.spec.handler and one.spec.handler.tool}
        self.secret_names = frozenset(name for one in self for name in one.secret_names)
        self.pick = lru_cache(maxsize=8192)(self._pick)

    def __iter__(self) -> Iterator["Contract"]:
        return (contract for versions in self.versions.values() for contract in versions)

    def __contains__(self, name: str) -> bool:
        return name in self.versions

    def __bool__(self) -> bool:
        return bool(self.versions)

    def allowed(self, name: str, agent: str | None) -> list["Contract"]:
        return within(self.versions.get(name, ()), self.pins.get(agent or "", {}).get(name))

    def _pick(
        self, name: str, agent: str | None, asked: str | None = None, major: str | None = None
    ) -> "Contract | None":
        """The newest version within the agent's range, the one `asked` for, and a session's `major`."""
        allowed = within(self.allowed(name, agent), asked)
        return newest([contract for contract in allowed if major in (None, contract.major)])


@dataclass(frozen=True)
class Shelf:
    """A config's contracts with the files that they came from. `sources` has the lock file, and no Python module."""

    contracts: Contracts = field(default_factory=Contracts)
    lock: "Lock | None" = None
    code: "Code | None" = None
    sources: Sequence[Source] = ()
    stamps: Stamps = field(default_factory=dict)
    problems: Sequence[Problem] = ()


def mismatches(contracts: Contracts, settings: Settings, main: Source) -> Iterator[Problem]:
    """What the agents' settings and the contracts get wrong about each other."""
    for agent, own in settings.agents.items():
        for name, text in own.versions.items():
            versions, keys = contracts.versions.get(name), ("agents", agent, "versions", name)
            if versions is None:
                yield main.problem(keys, f'there is no contract "{name}"{suggest_or_list(name, contracts.versions)}')
            elif range_of(text) is None:
                yield main.problem(keys, f'"{text}" is not a range of versions, such as "2", "~2.1" or ">=1.2 <3"')
            elif not within(versions, text):
                known = ", ".join(one.spec.version for one in versions)
                yield main.problem(keys, f'no version of "{name}" is within "{text}"; there are: {known}')
    delegated = {f"subject.{name}" for agent in settings.agents.values() for name in agent.delegate}
    known_values = {"agent.name", *delegated, *(f"agent.attrs.{n}" for a in settings.agents.values() for n in a.attrs)}
    for contract in contracts:
        for name, value in contract.spec.bind.items():
            if value not in known_values:
                where = '"delegate"' if value.startswith("subject") else '"attrs"'
                text = f"no agent has {value} in its {where}, so every call is refused"
                yield contract.problem(("bind", name), text, warning=True)
