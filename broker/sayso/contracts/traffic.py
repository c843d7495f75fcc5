"""Which logged calls a version would refuse."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sayso.contracts.contract import Contract
from sayso_audit.reader import Reader
from sayso_policies.arguments import BadArguments, parse
from sayso_policies.redaction import MASK


@dataclass
class Traffic:
    """One agent's calls to a contract. `masked` ones fail only where the log hides the value, so nothing is known."""

    calls: int = 0
    refused: int = 0
    masked: int = 0
    within_major: int = 0  # Those of the refused that this version would really get.
    fields: Counter[str] = field(default_factory=Counter)


def traffic(reader: Reader, contracts: dict[str, Contract]) -> dict[tuple[str, str], Traffic]:
    """By contract and agent: the calls to other versions whose input was valid there."""
    found: dict[tuple[str, str], Traffic] = defaultdict(Traffic)
    for tool, version, agent, subject, text in reader.valid_inputs(list(contracts)):
        contract = contracts[tool]
        if version == contract.spec.version:
            continue
        counts = found[tool, agent]
        counts.calls += 1
        try:
            args = parse(text)
        except BadArguments:
            counts.masked += 1
            continue
        misfits = [] if contract.offered.fits(args) else contract.offered.misfits(args, text)
        hidden = set(_masked(args, ""))
        wrong = [one.field for one in misfits if one.field not in hidden or one.problem.startswith("not a field")]
        needed = (source for source in contract.spec.bind.values() if source.startswith("subject."))
        wrong += [source for source in needed if source.removeprefix("subject.") not in subject]
        counts.fields.update(set(wrong))
        counts.refused += bool(wrong)
        counts.within_major += bool(wrong) and version.startswith(f"{contract.major}.")
        counts.masked += bool(misfits) and not wrong
    return dict(sorted(found.items()))


def _masked(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _masked(item, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _masked(item, f"{path}[{index}]")
    elif isinstance(value, str) and MASK in value:
        yield path
