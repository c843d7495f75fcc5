"""Rules, and the index that keeps a call from paying for rules that do not name its tool."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec import Struct

from sayso_policies.conditions import GATHERED, BadCondition, Compiler, Condition
from sayso_policies.shapes import Shape
from sayso_policies.values import STRICTNESS, Agent, Autonomy, Effect, Kind, Tool, Verdict

AUTONOMY: Mapping[Autonomy, Mapping[Effect, Verdict]] = {
    "listed": {"read": "deny", "write": "deny", "destructive": "deny", "unknown": "deny"},
    "read-only": {"read": "allow", "write": "deny", "destructive": "deny", "unknown": "deny"},
    "supervised": {"read": "allow", "write": "ask", "destructive": "ask", "unknown": "ask"},
    "bounded": {"read": "allow", "write": "allow", "destructive": "ask", "unknown": "ask"},
}

_SCREEN_RULES = 24
_MAX_PLANS = 50_000


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Rule(Struct, frozen=True, kw_only=True):
    name: str
    then: Verdict
    tools: tuple[str, ...] = ("*",)
    agents: tuple[str, ...] = ("*",)
    effects: tuple[Effect, ...] | None = None
    kinds: tuple[Kind, ...] | None = None
    when: Condition | None = None
    reason: str = ""
    watch: bool = False

    def covers(self, tool: Tool) -> bool:
        return (
            matches(tool.name, self.tools)
            and (self.effects is None or tool.effect in self.effects)
            and (self.kinds is None or tool.kind in self.kinds)
        )

    def reaches(self, behind: str, contract: str) -> bool:
        """Whether a rule on a server's tool also holds when a contract calls it.

        One that names the contract has had its say. To deny a whole server is to keep agents to its contracts.
        """
        patterns = [
            one for one in self.tools if self.when or self.then != "deny" or one != f"{behind.partition('.')[0]}.*"
        ]
        return self.then != "allow" and matches(behind, patterns) and not matches(contract, self.tools)


class Group(Struct, frozen=True):
    """Rules that can all be skipped when their `screen` is false."""

    screen: Condition | None
    rules: tuple[Rule, ...]


def _sealed_along(shape: Shape, steps: Sequence[str | None]) -> bool:
    return not steps or (shape.sealed and _sealed_along(shape.child(steps[0]), steps[1:]))


class Plan:
    """The rules in scope for one agent's calls to one tool, ready to run."""

    def __init__(self, policy: "Policy", agent: Agent, tool: Tool) -> None:
        rules = policy.in_scope(agent, tool)
        self.schema = tool.schema
        self.shape = Shape.of(tool.schema)
        variables = {str(path[0]) for rule in rules if rule.when for path in rule.when.reads}
        self.needs = frozenset(variables & GATHERED.keys())
        # A contract has already refused all that could be misread, but for a NUL and for keys that it leaves open.
        paths = (path for rule in rules if rule.when for path in rule.when.arguments)
        self.vetted = tool.version is not None and all(_sealed_along(self.shape, path[1:]) for path in paths)
        self.given = sorted(variables - self.needs - {"args"})
        # Most calls match no tightening rule, so these are tried together first.
        screened = [rule for rule in rules if rule.when and rule.then != "allow"]
        self.groups = [Group(None, tuple(rule for rule in rules if not rule.when or rule.then == "allow"))]
        for start in range(0, len(screened), _SCREEN_RULES):
            some = tuple(screened[start : start + _SCREEN_RULES])
            self.groups.append(Group(policy.screen([rule.when for rule in some if rule.when]), some))


class Policy:
    """Agents and rules. The order of the rules never matters: they are kept by name."""

    def __init__(self, agents: Iterable[Agent], rules: Iterable[Rule], compiler: Compiler, hash: str = "") -> None:
        self.hash = hash
        self.agents = {agent.name: agent for agent in agents}
        self.rules = sorted(rules, key=lambda rule: rule.name)
        self._compiler = compiler
        self._by_name: dict[str, list[Rule]] = defaultdict(list)
        self._by_glob: list[Rule] = []
        for rule in self.rules:
            if any(map(is_glob, rule.tools)):
                self._by_glob.append(rule)
            else:
                for name in set(rule.tools):
                    self._by_name[name].append(rule)
        self._plans: dict[tuple[str, str, str | None, Effect, Kind], Plan] = {}
        self._screens: dict[tuple[Condition, ...], Condition | None] = {}

    def with_agents(self, agents: Iterable[Agent]) -> "Policy":
        return Policy(agents, self.rules, self._compiler)

    def in_scope(self, agent: Agent, tool: Tool) -> list[Rule]:
        named = self._by_name.get(tool.name, []) + self._by_glob
        return [rule for rule in named if rule.covers(tool) and matches(agent.name, rule.agents)]

    def plan(self, agent: Agent, tool: Tool) -> Plan:
        key = (agent.name, tool.name, tool.version, tool.effect, tool.kind)
        plan = self._plans.get(key)
        if plan is None or plan.schema is not tool.schema:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self, agent, tool)
        return plan

    def screen(self, conditions: Sequence[Condition]) -> Condition | None:
        key = tuple(conditions)
        if key not in self._screens:
            self._screens[key] = None
            if len(key) > 1:
                with suppress(BadCondition):  # Together they may be too long or too deep for CEL.
                    self._screens[key] = self._compiler.any_of(key)
        return self._screens[key]

    def verdicts(self, agent: Agent, tool: Tool) -> list[Verdict]:
        """The verdicts that autonomy and the enforced rules could give calls to this tool, the laxest first."""
        rules = [rule for rule in self.in_scope(agent, tool) if not rule.watch]
        always = {rule.then for rule in rules if not rule.when}
        base = "allow" if "allow" in always else AUTONOMY[agent.autonomy][tool.effect]
        lifted = "allow" if any(rule.then == "allow" for rule in rules) else base
        floor = max(STRICTNESS[verdict] for verdict in (lifted, *always))
        possible = {base, *(rule.then for rule in rules)}
        return [
            verdict
            for verdict, level in STRICTNESS.items()
            if level == floor or (level > floor and verdict in possible)
        ]

    def laxest(self, agent: Agent, tool: Tool) -> Verdict:
        return self.verdicts(agent, tool)[0]
