"""Contracts as the catalog has them: as tools, and checked against the servers' tools that they lean on."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sayso.config.load import Config
from sayso.config.source import Problem
from sayso_policies.conditions import suggest, suggest_or_list
from sayso_policies.shapes import Shape
from sayso_policies.values import EFFECTS, Reason, Tool

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract


def as_tool(contract: "Contract", configured: Tool, behind: Tool | None) -> Tool:
    """`configured` is what `[tools]` makes of its name, which can only make its effect graver."""
    spec, schema = contract.spec, contract.input.enforced
    graver = configured.effect_source == "config" and (
        "effect" not in spec.model_fields_set or EFFECTS.index(configured.effect) > EFFECTS.index(spec.effect)
    )
    holds = [hold for hold in behind.holds if hold.source == "pin"] if behind else []
    if behind and _strays(contract, behind):
        holds.append(
            Reason("policy", "handler", "deny", "Its handler does not fit its tool; `sayso policy check` says why.")
        )
    return replace(
        configured,
        effect=configured.effect if graver else spec.effect,
        effect_source="config" if graver else "contract",
        kind=behind.kind if behind and configured.kind == "other" else configured.kind,
        labels=tuple(sorted({*configured.labels, *(behind.labels if behind else ())})),
        holds=tuple(holds),
        version=spec.version,
        # A field with a default is there by the time that a condition reads it.
        schema=schema | {"required": [*schema.get("required", ()), *contract.input.shape.defaults]},
        schema_hash=contract.hash,
    )


def doubts(
    config: Config, tools: Mapping[str, Tool], unseen: list[str], describe: Callable[[str], Tool]
) -> Iterator[Problem]:
    """What a server can cause by going away or changing is a warning."""
    for contract in config.contracts:
        spec, policy = contract.spec, config.policy
        if spec.effect == "read" and (said := describe(spec.name)).effect_source == "config" and said.effect != "read":
            yield contract.problem(("effect",), "it would be retried as a read, but a [tools] entry says that it acts")
        if spec.handler and (behind := tools.get(spec.handler.tool or "")):
            # A misspelt argument would leave the real one at its default, and the tool less narrow than was meant.
            yield from (contract.problem(("handler", "tool"), text) for text in _strays(contract, behind))
        if spec.handler and (name := spec.handler.tool) and name.partition(".")[0] not in unseen:
            texts = (
                _misuses(contract, tools[name])
                if name in tools
                else [f'there is no tool "{name}"{suggest(name, tools)}']
            )
            yield from (contract.problem(("handler", "tool"), text, warning=True) for text in texts)
        if not ((check := contract.postcondition) and check.tool.partition(".")[0] not in unseen):
            continue
        keys, read = ("postcondition", "tool"), tools.get(check.tool)
        if read is None or read.effect != "read":
            yield contract.problem(
                keys, f'"{check.tool}" is not a tool that reads, so every call is refused', warning=True
            )
            continue
        for agent in policy.agents.values():
            if (
                not agent.watch
                and policy.laxest(agent, tools[spec.name]) != "deny"
                and policy.laxest(agent, read) != "allow"
            ):
                text = f'the agent "{agent.name}" may not call "{check.tool}", so its calls are refused'
                yield contract.problem(keys, text, warning=True)
    for name, contract in config.contracts.behind.items():
        for rule in config.policy.rules:
            if (
                rule.then == "deny"
                and not rule.when
                and rule.agents == ("*",)
                and rule.reaches(name, contract.spec.name)
            ):
                text = f'it also denies the contract "{contract.spec.name}", behind which "{name}" is hidden already'
                yield config.rule_places[rule.name].problem("tools", text, warning=True)
        if (said := describe(name)).effect_source == "config" and said.effect != "read" == contract.spec.effect:
            text = f'it is allowed and retried as a read, though [tools] says that "{name}" is {said.effect}'
            yield contract.problem(("effect",), text, warning=True)


def _strays(contract: "Contract", tool: Tool) -> list[str]:
    shape, fields = Shape.of(tool.schema), contract.handler.fields if contract.handler else frozenset()
    return [
        f'"{tool.name}" has no argument "{name}"{suggest_or_list(name, shape.names)}'
        for name in sorted(filter(shape.lacks, fields))
    ]


def _misuses(contract: "Contract", tool: Tool) -> Iterator[str]:
    shape, fields = Shape.of(tool.schema), contract.handler.fields if contract.handler else frozenset()
    for name in sorted(filter(shape.requires, shape.names - fields)):
        yield f'"{tool.name}" needs "{name}"; add it to the input, or to the handler\'s "fixed"'
