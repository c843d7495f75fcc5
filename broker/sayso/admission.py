"""The steps before a decision: who is calling, which tool is meant, and what the arguments are."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sayso.catalog import Catalog
from sayso.contracts import terms
from sayso.contracts.attempts import Unworkable
from sayso.ports import Refusal
from sayso_policies.arguments import BadArguments, parse
from sayso_policies.conditions import suggest
from sayso_policies.rules import Policy
from sayso_policies.values import Agent, Call, Decision, Facts, Reason, Source, Tool

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract

_MAX_SHOWN = 200


class Admitted(Struct, frozen=True, gc=False):
    """The call as it would run. For a contract, that is with what its version adds to the arguments."""

    call: Call
    facts: Facts
    contract: "Contract | None" = None
    unmigrated: dict[str, Any] | None = None


class Unfit(Struct, frozen=True):
    """A call that is refused before policy sees it. No watch mode lets it go."""

    call: Call
    tool: Tool | None
    decision: Decision
    refusal: Refusal
    contract: "Contract | None" = None


def admit(
    policy: Policy, catalog: Catalog, tool: Tool | None, call: Call, major: str | None = None, *, checking: bool = False
) -> Admitted | Unfit:
    """`tool` is what the call's name resolved to, and `major` the version of it that the session was shown.

    A contract that is `checking` an effect names its own version of the tool, whatever the agent is pinned to.
    """
    agent = policy.agents.get(call.agent)
    if agent is None:
        why = f'The agent "{call.agent}" is no longer configured.'
        return unfit(call, tool, "identity", "unknown-agent", Refusal("DENIED", why))
    for field in call.subject:
        if field not in agent.delegate:
            why = (
                f'The agent "{agent.name}" may not set the subject\'s "{field}"{suggest(field, agent.delegate) or "."}'
            )
            return unfit(call, tool, "identity", "subject", Refusal("DENIED", why))
    if tool is None:
        why = f'There is no tool "{_shown(call.tool)}".'
        return unfit(call, tool, "input", "unknown-tool", Refusal("UNKNOWN_TOOL", why, "model"))
    contract = None
    if tool.version:
        chosen = terms.version_for(catalog.contracts, tool.name, call.version, None if checking else agent.name, major)
        if isinstance(chosen, Refusal):
            return unfit(call, tool, "contract", "version", chosen)
        contract, tool = chosen, catalog.tool_of(chosen)
    if narrower := catalog.contracts.behind.get(tool.name):
        why = f'This tool is offered only as "{narrower.spec.name}".'
        return unfit(
            call, tool, "contract", "narrowed", Refusal("DENIED", why, advice="Nothing ran. Call that instead.")
        )
    if checking and tool.effect != "read":
        return unfit(call, tool, "contract", "check", Refusal("DENIED", "A check may only read.", "contract"), contract)
    try:
        args = parse(call.input)
    except BadArguments as error:
        why = f"The arguments cannot be read: {error}."
        return unfit(call, tool, "input", "arguments", Refusal("INVALID_INPUT", why, "model"), contract)
    if contract and (check := contract.runs_as.postcondition) and not catalog.confirms(agent.name, check):
        why = f'This tool is confirmed by "{check.tool}", which this agent may not call.'
        return unfit(call, tool, "contract", "check", Refusal("DENIED", why), contract)
    if contract:
        return _under(contract, catalog, agent, call, args)
    checker = catalog.pins[tool.name].pinned.input if tool.name in catalog.pins else None
    mismatch = checker.mismatch(call.input, args) if checker else None
    if mismatch and tool.strict:
        why = f"The arguments do not fit the tool's schema: {mismatch}."
        return unfit(call, tool, "schema", "input", Refusal("INVALID_INPUT", why, "model"))
    return Admitted(replace(call, tool=tool.name, args=args), Facts(tool, mismatch))


def unfit(
    call: Call, tool: Tool | None, source: Source, name: str, refusal: Refusal, contract: "Contract | None" = None
) -> Unfit:
    named = replace(
        call, tool=tool.name if tool else _shown(call.tool), version=contract.spec.version if contract else None
    )
    return Unfit(named, tool, Decision.of([Reason(source, name, "deny", refusal.why)]), refusal, contract)


def _under(contract: "Contract", catalog: Catalog, agent: Agent, call: Call, sent: dict[str, Any]) -> Admitted | Unfit:
    tool, handler = catalog.tool_of(contract), contract.runs_as.handler
    found = terms.arguments_for(contract, agent, call, sent)
    if isinstance(found, Refusal):
        return unfit(call, tool, "contract", "input" if found.code == "INVALID_INPUT" else "bind", found, contract)
    own, args = found
    facts = Facts(tool)
    if handler and handler.spec.tool and (behind := catalog.behind(contract.runs_as)):
        try:
            facts = Facts(tool, behind=(behind, dict(handler.given(args))))
        except Unworkable as error:
            why = f"The arguments cannot be carried over to its tool: {error}."
            return unfit(call, tool, "contract", "input", Refusal("INVALID_INPUT", why, "contract"), contract)
    input = call.input if args is sent else msgspec.json.encode(args)
    return Admitted(replace(call, version=contract.spec.version, input=input, args=args), facts, contract, own)


def refusal_for(decision: Decision) -> Refusal:
    """What the model is told when policy does not allow its call."""
    why = " ".join(f'[{reason.source} "{reason.name}"] {_sentence(reason.text)}' for reason in decision.deciding)
    if decision.verdict == "ask":
        return Refusal("APPROVAL_PENDING", f"This call needs a person's approval. {why}")
    return Refusal("DENIED", why)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _shown(name: str) -> str:
    return name[:_MAX_SHOWN].encode(errors="backslashreplace").decode()
