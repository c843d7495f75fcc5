"""Which logged calls a version would refuse."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from semantic_version import Version

from sayso.contracts.changes import changes
from sayso.contracts.contract import Contract, major_of
from sayso.contracts.registry import Contracts
from sayso_audit.reader import Reader
from sayso_policies.arguments import BadArguments, parse
from sayso_policies.redaction import MASK


@dataclass
class Traffic:
    """One agent's calls, tried against one version. Of `masked` ones nothing is known: the log hides what changed."""

    calls: int = 0
    refused: int = 0
    masked: int = 0
    fields: Counter[str] = field(default_factory=Counter)


def traffic(reader: Reader, contracts: Contracts) -> dict[tuple[Contract, str, str], Traffic]:
    """By version, agent and the major that was called.

    Each call that fitted its own version is tried against the last of its major, and against the last of all.
    """

    @cache
    def successors(tool: str, version: str, hash: str) -> list[tuple[Contract, str, set[str]]]:
        """Each with the fields of the input that have changed for the worse."""
        later = [one for one in contracts.versions[tool] if one.version >= Version(version) and one.hash != hash]
        major, old = major_of(Version(version)), json.loads(reader.document(hash))
        tried = dict.fromkeys([*[one for one in later if one.major == major][-1:], *later[-1:]])
        graver = (
            [change.where for change in changes(old, one.interface) if change.kind != "compatible"] for one in tried
        )
        return [
            (one, major, {_top(where.removeprefix("input.")) for where in places})
            for one, places in zip(tried, graver, strict=True)
        ]

    found: dict[tuple[Contract, str, str], Traffic] = defaultdict(Traffic)
    for intent, text in reader.valid_inputs(list(contracts.versions)):
        for contract, major, changed in successors(intent["tool"], intent["version"], intent["schema_hash"]):
            _count(found[contract, intent["agent"], major], contract, changed, intent.get("subject", {}), text)
    return dict(sorted(found.items(), key=lambda item: (item[0][0].spec.name, item[0][0].version, *item[0][1:])))


def _count(counts: Traffic, contract: Contract, changed: set[str], subject: dict[str, Any], text: bytes) -> None:
    counts.calls += 1
    try:
        args = parse(text)
    except BadArguments:
        counts.masked += 1
        return
    hidden = set(_masked(args, ""))
    misfits = [] if contract.offered.fits(args) else contract.offered.misfits(args, text)
    wrong = [one.field for one in misfits if one.field not in hidden or one.problem.startswith("not a field")]
    needed = (source for source in contract.spec.bind.values() if source.startswith("subject."))
    wrong += [source for source in needed if source.removeprefix("subject.") not in subject]
    counts.fields.update(set(wrong))
    counts.refused += bool(wrong)
    counts.masked += not wrong and any(_top(path) in changed for path in hidden)


def _top(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _masked(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _masked(item, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _masked(item, f"{path}[{index}]")
    elif isinstance(value, str) and MASK in value:
        yield path
