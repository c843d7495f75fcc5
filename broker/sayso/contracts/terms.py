"""Holding a call to its contract before the policy sees it: which version, and exactly which arguments."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from sayso.contracts.attempts import Unworkable
from sayso.contracts.registry import ANY_VERSION, Contracts, range_of, within
from sayso.ports import Misfit, Refusal
from sayso_policies.values import Agent, Call

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract

Args = dict[str, Any]


def version_for(
    contracts: Contracts, name: str, asked: str | None, agent: str | None, major: str | None
) -> "Contract | Refusal":
    """A version that is asked for outranks the `major` that a session was shown, but not the `agent`'s range."""
    if contract := contracts.pick(name, agent, asked, major if asked in (None, ANY_VERSION) else None):
        return contract
    known = ", ".join(one.spec.version for one in contracts.allowed(name, agent))
    if asked in (None, ANY_VERSION):
        why = f'This session was shown version {major} of "{name}", which is no longer served; there are: {known}.'
        return Refusal("UNAVAILABLE", why, advice="Nothing ran. List the tools again: its fields may have changed.")
    assert asked
    if range_of(asked) and within(contracts.versions[name], asked):
        return Refusal("DENIED", f'This agent is pinned to other versions of "{name}": {known}.')
    return Refusal("UNKNOWN_TOOL", f'"{name}" has no version {asked[:100]!a}; there are: {known}.', "model")


def arguments_for(contract: "Contract", agent: Agent, call: Call, args: Args) -> tuple[Args, Args] | Refusal:
    """The arguments of this version and of the one that runs. Each is `args` itself if nothing was added or changed."""
    if not contract.offered.fits(args):
        return Refusal.of_input(f"The arguments do not fit {contract}", contract.offered.misfits(args, call.input))
    args = contract.offered.completed(args)
    given = _bound(contract, agent, call, args) if contract.spec.bind else args
    if isinstance(given, Refusal):
        return given
    check = contract.runs_as.postcondition
    if check and (lacking := _lacking(check.binds, agent, call)):  # It would act, and could not be confirmed.
        return lacking
    if contract.migration is None:
        return given, given
    new, mapper = contract.migration.to, contract.migration.input
    try:
        moved = {name: value for name, value in mapper.build({"args": given}).items() if name not in new.spec.bind}
    except Unworkable as error:
        return Refusal("INVALID_INPUT", f"The arguments cannot be carried over to {new}: {error}.", "contract")
    text = msgspec.json.encode(moved)
    if not new.offered.fits(moved):
        misfits = new.offered.misfits(moved, text)  # The model knows these fields by their old names.
        named = [Misfit(", ".join(sorted(mapper.sources(one.field))) or one.field, one.problem) for one in misfits]
        return Refusal.of_input(f"Carried over to {new}, the arguments do not fit", named, "contract")
    carried = _bound(new, agent, call, new.offered.completed(moved))
    return carried if isinstance(carried, Refusal) else (given, carried)


def _value(source: str, agent: Agent, call: Call) -> Any:
    owner, _, name = source.rpartition(".")
    return agent.name if owner == "agent" else (call.subject if owner == "subject" else agent.attrs).get(name)


def _lacking(sources: Iterable[str], agent: Agent, call: Call) -> Refusal | None:
    for source in sources:
        if _value(source, agent, call) in (None, ""):
            return Refusal("DENIED", f"This tool needs {source}, which the application has not given.")
    return None


def _bound(contract: "Contract", agent: Agent, call: Call, args: Args) -> Args | Refusal:
    bind = contract.spec.bind
    if lacking := _lacking(bind.values(), agent, call):
        return lacking
    given = args | {field: _value(source, agent, call) for field, source in bind.items()}
    if contract.input.fits(given):
        return given
    misfit = contract.input.misfits(given, b"")[0]
    source = bind.get(misfit.field, "a value from the application")
    return Refusal("DENIED", f"This tool needs {source}, and it does not fit: {misfit.problem}.")
