"""The decision on one call: pure, and the same at every door."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from sayso_policies.arguments import misread
from sayso_policies.conditions import Condition, Failure
from sayso_policies.rules import AUTONOMY, Plan, Policy, Rule
from sayso_policies.values import Agent, Autonomy, Call, Decision, Effect, Facts, Need, Reason, Tool, Verdict

_GIVEN: Mapping[str, Callable[[Call, Tool, Agent], Any]] = {
    "tool": lambda call, tool, agent: tool.name,
    "version": lambda call, tool, agent: tool.version or "",
    "effect": lambda call, tool, agent: tool.effect,
    "kind": lambda call, tool, agent: tool.kind,
    "agent.name": lambda call, tool, agent: agent.name,
    "agent.attrs": lambda call, tool, agent: agent.attrs,
    "subject": lambda call, tool, agent: call.subject,
    "request.door": lambda call, tool, agent: call.door,
    "request.size": lambda call, tool, agent: len(call.input),
}
_VERBS: Mapping[Verdict, str] = {"allow": "allows", "ask": "asks about", "deny": "denies"}
_CALLS: Mapping[Effect, str] = {
    "read": "reads",
    "write": "writes",
    "destructive": "destructive calls",
    "unknown": "calls whose effect is unknown",
}
_REPEAT = Reason("repeat", "outcome-unknown", "ask", "The identical call may have acted within the last 15 minutes.")


def decide(policy: Policy, call: Call, facts: Facts) -> Decision | Need:
    tool, agent = facts.tool, policy.agents[call.agent]
    plan, inner = policy.plan(agent, tool), policy.plan(agent, facts.behind[0]) if facts.behind else None
    needs = plan.needs | inner.needs if inner else plan.needs
    if needs and (missing := needs.difference(facts.gathered)):
        return Need(missing)

    found = _matching(plan, call, tool, agent, facts)
    if inner and facts.behind:
        behind, args = facts.behind
        also = _matching(inner, replace(call, args=args), behind, agent, facts)
        found += [(rule, outcome) for rule, outcome in also if rule.reaches(behind.name, tool.name)]
    reasons = tuple([_reason(rule, outcome) for rule, outcome in found]) if found else ()
    others = (*tool.holds, _REPEAT) if facts.may_have_acted else tool.holds
    if facts.mismatch:
        text = f"The arguments do not fit the tool's schema, which is not enforced: {facts.mismatch}."
        others = (*others, Reason("schema", "input", "allow", text))
    return _conclude(agent.autonomy, tool.effect, reasons, others, agent.watch)


def _matching(plan: Plan, call: Call, tool: Tool, agent: Agent, facts: Facts) -> list[tuple[Rule, bool | Failure]]:
    variables = dict(facts.gathered)
    for name in plan.given:
        variables[name] = _GIVEN[name](call, tool, agent)
    found: list[tuple[Rule, bool | Failure]] = []
    for group in plan.groups:
        if group.screen is None or _evaluate(group.screen, plan, call, variables) is not False:
            for rule in group.rules:
                outcome = _evaluate(rule.when, plan, call, variables) if rule.when else True
                if outcome is True or (outcome is not False and rule.then != "allow"):
                    found.append((rule, outcome))
    return found


@lru_cache(maxsize=1024)  # Most calls end in one of a few ways.
def _conclude(
    autonomy: Autonomy, effect: Effect, rules: tuple[Reason, ...], others: tuple[Reason, ...], watch: bool
) -> Decision:
    reasons = [*sorted(rules, key=lambda reason: reason.name), *others]
    if not any(reason.verdict == "allow" and not reason.watch for reason in rules):
        verdict = AUTONOMY[autonomy][effect]
        reasons.insert(0, Reason("autonomy", autonomy, verdict, f"This autonomy {_VERBS[verdict]} {_CALLS[effect]}."))
    if watch:
        reasons = [reason if reason.verdict == "allow" else replace(reason, watch=True) for reason in reasons]
    return Decision.of(reasons)


def _evaluate(condition: Condition, plan: Plan, call: Call, variables: dict[str, Any]) -> bool | Failure:
    args = call.args
    for path in condition.arguments if not plan.vetted or b"\\u0000" in call.input else ():
        if problem := misread(args, plan.shape, path):
            return Failure(problem)
    # CEL copies what it is given, so it gets only the arguments that this condition reads.
    names = condition.argument_names
    variables["args"] = args if names is None else {name: args[name] for name in names if name in args}
    return condition.evaluate(variables)


def _reason(rule: Rule, outcome: bool | Failure) -> Reason:
    text = rule.reason or f"This rule {_VERBS[rule.then]} " + (
        f"calls where {rule.when.source}." if rule.when else "it."
    )
    if isinstance(outcome, Failure):
        text = f"Its condition could not be evaluated ({outcome.text}), which counts as a match. {rule.reason}".strip()
    return Reason("rule", rule.name, rule.then, text, rule.watch, outcome is not True)
