"""The catalog: every tool under the one name that rules and the log use, and under the name that clients see."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from sayso.config.load import Config
from sayso.config.source import Problem
from sayso.contracts.tools import as_tool, doubts
from sayso.pins import Pin, Pins
from sayso_policies.effects import effect_of
from sayso_policies.lint import Linter
from sayso_policies.rules import Rule, is_glob, matches
from sayso_policies.shapes import NORMALIZED_URI
from sayso_policies.values import EFFECTS, Effect, Kind, Reason, Tool

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract
    from sayso.contracts.formulas import Check

_V = TypeVar("_V")
# Model APIs stop at 64 characters, and clients add a prefix of their own.
_MAX_NAME = 45
_TEXT, _TABLE, _LIST = {"type": "string"}, {"type": "object"}, {"type": "array"}
_URI = _TEXT | {"format": NORMALIZED_URI}
_SAMPLING = {
    "messages": _LIST,
    "maxTokens": {"type": "number"},
    "systemPrompt": _TEXT,
    "includeContext": _TEXT,
    "temperature": {"type": "number"},
    "stopSequences": _LIST,
    "modelPreferences": _TABLE,
    "metadata": _TABLE,
    "tools": _LIST,
    "toolChoice": _TABLE,
}
# A server's calls other than to its tools: their effect, and the schema of their arguments.
_OTHERS: Mapping[str, tuple[Effect, Mapping[str, Any]]] = {
    "resource": ("read", _TABLE | {"properties": {"uri": _URI}, "required": ["uri"]}),
    "prompt": ("read", _TABLE | {"properties": {"name": _TEXT, "arguments": _TABLE}, "required": ["name"]}),
    "sampling": ("write", _TABLE | {"properties": _SAMPLING, "required": ["messages", "maxTokens"]}),
}
_KINDS: Sequence[Kind] = ("other", "model", "http", "file", "sql", "code", "shell")


class Catalog:
    """`problems` are what the policy gets wrong about these tools. A tool that an error touches is held.

    `tools` has a contract in its newest version, and `tool_of` gives the others.
    """

    def __init__(self, config: Config, pins: Pins) -> None:
        self._config, self.contracts = config, config.contracts
        servers = config.settings.servers
        self.prefixes = {
            name: f"{name}_" if server.prefix is None else server.prefix for name, server in servers.items()
        }
        self.unseen = [server for server in servers if server not in pins]
        self.pins = {
            f"{server}.{name}": pin for server in servers for name, pin in pins.get(server, {}).items() if not pin.gone
        }
        self.tools = {name: self.describe(name, pin) for name, pin in self.pins.items()}
        self.exposed = exposed_names(self.tools, self.prefixes, self.contracts.versions)
        self.tools |= {f"{what}:{server}": self.describe(f"{what}:{server}") for server in servers for what in _OTHERS}
        self._versions = {
            name: [as_tool(one, self.describe(name), self.behind(one)) for one in versions if not one.migration]
            for name, versions in self.contracts.versions.items()
        }
        self.tools |= {name: versions[-1] for name, versions in self._versions.items()}
        self._offered: dict[str, frozenset[str]] = {}
        self._confirming: dict[tuple[str, str, str | None], bool] = {}
        self._aliases = {alias: name for name, alias in self.exposed.items()}
        self.contract_problems = list(doubts(config, self.tools, self.unseen, self.describe))
        self.problems = [*self.contract_problems, *self._check()]
        by_version = {(tool.name, tool.version): tool for tools in self._versions.values() for tool in tools}
        self._by_contract = {one: by_version[one.spec.name, one.runs_as.spec.version] for one in self.contracts}
        self.errors = [problem for problem in self.problems if problem.severity == "error"]

    def resolve(self, spelling: str) -> Tool | None:
        return self.tools.get(self._aliases.get(spelling, spelling))

    def tool_of(self, contract: "Contract") -> Tool:
        """What the policy decides on: the version whose handler would run."""
        return self._by_contract[contract]

    def confirms(self, agent: str, check: "Check") -> bool:
        """Whether the agent's call to a check's tool could be allowed. One that is not known yet gets the doubt."""
        if (key := (agent, check.tool, check.version)) not in self._confirming:
            policy, read = (
                self._config.policy,
                self.contracts.pick(check.tool, None, check.version) if check.version else None,
            )
            tool = self.tool_of(read) if read else self.tools.get(check.tool)
            allowed = tool and (policy.agents[agent].watch or policy.laxest(policy.agents[agent], tool) == "allow")
            self._confirming[key] = (
                bool(allowed and tool and tool.effect == "read") if tool else bool(self.awaited(check.tool))
            )
        return self._confirming[key]

    def offered(self, agent: str) -> frozenset[str]:
        """The tools to list for an agent: all but those that it could never call."""
        if agent not in self._offered:
            self._offered[agent] = frozenset(name for name, tool in self.tools.items() if self.offers(agent, tool))
        return self._offered[agent]

    def offers(self, agent: str, tool: Tool) -> bool:
        policy = self._config.policy
        if (caller := policy.agents.get(agent)) is None or tool.name in self.contracts.behind:
            return False
        contract = self.contracts.pick(tool.name, None, tool.version) if tool.version else None
        behind = self.behind(contract) if contract else None
        rules = (rule for rule in (policy.in_scope(caller, behind) if behind else ()) if not (rule.when or rule.watch))
        barred = behind and any(rule.then == "deny" and rule.reaches(behind.name, tool.name) for rule in rules)
        return caller.watch or (policy.laxest(caller, tool) != "deny" and not barred)

    def owners(self, spelling: str) -> list[str]:
        """The servers that this name could belong to."""
        if "." in spelling:
            return [server for server in self.prefixes if spelling.startswith(f"{server}.")]
        return [server for server, prefix in self.prefixes.items() if spelling.startswith(prefix)]

    def awaited(self, spelling: str) -> list[str]:
        """Those of them that have not been seen yet."""
        return [server for server in self.owners(spelling) if server in self.unseen]

    def describe(self, name: str, pin: Pin | None = None) -> Tool:
        """A tool as its `[tools]` entries, its pinned definition and its name make it out to be."""
        server, _, own = name.partition(".")
        entries = [(pattern, entry) for pattern, entry, _ in self._config.tools if matches(name, [pattern])]
        declared = _narrowest([(pattern, entry.effect) for pattern, entry in entries if entry.effect], EFFECTS)
        effect, source = effect_of(own or name, (pin and pin.pinned.table("annotations")) or {}, server if own else "")
        schema = pin.pinned.table("inputSchema") if pin else None
        what, _, owner = name.partition(":")
        if what in _OTHERS and owner in self.prefixes:
            (effect, schema), source, server, own = _OTHERS[what], "name", owner, what
        settings = self._config.settings.servers.get(server) if own else None
        holds: tuple[Reason, ...] = ()
        if pin and pin.changed:
            changes = " and ".join(pin.pinned.differences(pin.changed))
            text = f"The server has changed this tool's {changes}; `sayso tools accept` takes the change."
            holds = (Reason("pin", "changed", "ask", text),)
        return Tool(
            name=name,
            effect=declared or effect,
            effect_source="config" if declared else source,
            kind=_narrowest([(pattern, entry.kind) for pattern, entry in entries if entry.kind], _KINDS) or "other",
            labels=tuple(sorted({label for _, entry in entries for label in entry.labels})),
            server=server if settings else None,
            schema=schema,
            schema_hash=pin.pinned.hash if pin else None,
            strict=bool(settings and settings.strict),
            holds=holds,
        )

    def behind(self, contract: "Contract") -> Tool | None:
        """The server's tool that runs a contract. Its labels count even before its server has answered."""
        name = contract.spec.handler.tool if contract.spec.handler else None
        return self.tools.get(name) or self.describe(name) if name else None

    def _prompt_prefix_in(self, rule: Rule) -> str | None:
        """The prefix, if the rule seems to name a prompt as clients see it."""
        if not (rule.when and ("args", "name") in rule.when.reads):
            return None
        prefixes = (prefix for server, prefix in self.prefixes.items() if matches(f"prompt:{server}", rule.tools))
        source = rule.when.source.replace("'", '"')
        return next((prefix for prefix in prefixes if prefix and f'"{prefix}' in source), None)

    def _check(self) -> Iterable[Problem]:
        config = self._config
        labels = {label for _, entry, _ in config.tools for label in entry.labels}
        linter = Linter(config.policy, self.tools, self.unseen, self._aliases, labels, self._versions)
        for pattern, _, place in config.tools:
            if text := linter.unmatched(pattern):
                yield place.source.problem(place.keys, f"[tools] {text}", "warning")
        for rule in config.policy.rules:
            if prefix := self._prompt_prefix_in(rule):
                text = f'args.name is a prompt\'s name as its server has it, without "{prefix}"'
                yield config.rule_places[rule.name].problem("when", text, warning=True)
        for flaw in list(linter.flaws()):
            yield config.rule_places[flaw.rule].problem(flaw.key, flaw.text, warning=flaw.severity == "warning")
            # An error stops a load. One that shows only when a server is first heard stops these tools instead.
            text = "This rule does not fit the tool's definition; `sayso policy check` says why."
            watched = any(rule.watch for rule in config.policy.rules if rule.name == flaw.rule)
            for name in self.tools.keys() & flaw.tools:
                hold = Reason("policy", flaw.rule, "deny", text, watched)
                self.tools[name] = _held(self.tools[name], hold)
                if name in self._versions:
                    self._versions[name] = [_held(tool, hold) for tool in self._versions[name]]


def _held(tool: Tool, hold: Reason) -> Tool:
    return replace(tool, holds=tuple(sorted({*tool.holds, hold}, key=repr)))


def exposed_names(names: Iterable[str], prefixes: Mapping[str, str], taken: Collection[str] = ()) -> dict[str, str]:
    """A name for each `SERVER.NAME` that every client accepts, whatever order the servers came in."""
    wanted = {name: prefixes[name.partition(".")[0]] + name.partition(".")[2] for name in names}
    # Two servers with one prefix and one tool name: neither may be taken for the other, so each adds its own name.
    claims = Counter([*wanted.values(), *taken])
    wanted = {name: name.replace(".", "_", 1) if claims[alias] > 1 else alias for name, alias in wanted.items()}
    safe = {name: re.sub(r"[^A-Za-z0-9_-]", "_", alias) for name, alias in wanted.items()}
    claims, clashes = Counter([*wanted.values(), *taken]), Counter([*safe.values(), *taken])
    for name, alias in safe.items():
        is_its_own = alias == wanted[name] and claims[alias] == 1
        if len(alias) > _MAX_NAME or (clashes[alias] > 1 and not is_its_own):
            safe[name] = f"{alias[: _MAX_NAME - 9]}_{sha256(name.encode()).hexdigest()[:8]}"
    return safe


def _narrowest(entries: Sequence[tuple[str, _V]], order: Sequence[_V]) -> _V | None:
    """An entry yields to one whose pattern lies within its own. Among the rest, the last in `order` wins."""

    def contains(outer: str, inner: str) -> bool:
        return is_glob(outer) and fnmatchcase(inner, outer) and not fnmatchcase(outer, inner)

    values = [value for pattern, value in entries if not any(contains(pattern, other) for other, _ in entries)]
    return max(values, key=order.index, default=None)
