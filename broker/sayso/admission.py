"""The steps before a decision: who is calling, which tool is meant, and what the arguments are."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from sayso.pins import Pin
from sayso.ports import Refusal
from sayso_policies.arguments import BadArguments, parse
from sayso_policies.conditions import suggest
from sayso_policies.rules import Policy
from sayso_policies.values import Call, Decision, Facts, Reason, Source, Tool

_MAX_SHOWN = 200


class Unfit(Struct, frozen=True):
    """A call that is refused before policy sees it. No watch mode lets it go."""

    call: Call
    tool: Tool | None
    decision: Decision
    refusal: Refusal


def admit(policy: Policy, tool: Tool | None, pins: Mapping[str, Pin], call: Call) -> tuple[Call, Facts] | Unfit:
    """`tool` is what the call's name resolved to."""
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
    try:
        args = parse(call.input)
    except BadArguments as error:
        why = f"The arguments cannot be read: {error}."
        return unfit(call, tool, "input", "arguments", Refusal("INVALID_INPUT", why, "model"))
    checker = pins[tool.name].pinned.input if tool.name in pins else None
    mismatch = checker.mismatch(call.input, args) if checker else None
    if mismatch and tool.strict:
        why = f"The arguments do not fit the tool's schema: {mismatch}."
        return unfit(call, tool, "schema", "input", Refusal("INVALID_INPUT", why, "model"))
    return replace(call, tool=tool.name, version=tool.version, args=args), Facts(tool, mismatch)


def unfit(call: Call, tool: Tool | None, source: Source, name: str, refusal: Refusal) -> Unfit:
    named = replace(call, tool=tool.name if tool else _shown(call.tool))
    return Unfit(named, tool, Decision.of([Reason(source, name, "deny", refusal.why)]), refusal)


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
