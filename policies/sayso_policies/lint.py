"""Checks of a policy against the tools that it names, so that it cannot be silently wrong."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from msgspec import Struct

from sayso_policies.conditions import suggest, suggest_or_list
from sayso_policies.reading import Note, Reading, title
from sayso_policies.rules import AUTONOMY, Policy, Rule, is_glob, matches
from sayso_policies.shapes import Shape
from sayso_policies.syntax import Const, Op, Ref, walk
from sayso_policies.values import STRICTNESS, Agent, Door, Effect, Kind, Tool

_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "==": "!=", "!=": "=="}
_COMPARISON = re.compile("|".join(_OPPOSITE))


class Flaw(Struct, frozen=True):
    """Something wrong with one key of a rule. `tools` are those whose calls it cannot be trusted to decide."""

    severity: Literal["error", "warning"]
    rule: str
    key: str
    text: str
    tools: tuple[str, ...] = ()


class Linter:
    """`unseen` names the servers with no pinned definitions: a pattern that may name their tools gets the doubt.

    `aliases` maps the names that clients see to the names that rules use; `labels` are all that tools can give.
    `versions` has each version of the tools that are contracts.
    """

    def __init__(
        self,
        policy: Policy,
        tools: Mapping[str, Tool],
        unseen: Collection[str],
        aliases: Mapping[str, str],
        labels: Collection[str],
        versions: Mapping[str, Sequence[Tool]],
    ) -> None:
        self._policy, self._tools, self._unseen, self._aliases = policy, tools, unseen, aliases
        self._versions = versions
        self._args: dict[tuple[str, str | None], Shape] = {}
        agents = policy.agents.values()
        names = {"type": "string"} if unseen or not tools else {"enum": list(tools)}
        schemas: dict[str, Mapping[str, object]] = {
            "tool": names,
            "effect": {"enum": list(get_args(Effect))},
            "kind": {"enum": list(get_args(Kind))},
            "request.door": {"enum": list(get_args(Door))},
            "agent.name": {"enum": list(policy.agents)},
            "agent.attrs": {"properties": {name: {} for agent in agents for name in agent.attrs}},
            "subject": {"properties": {name: {} for agent in agents for name in agent.delegate}},
            "session.called": {"type": "array", "items": names},
            "session.labels": {"type": "array", "items": {"enum": sorted(labels)}},
        }
        self._world = {name: Shape.of(schema) for name, schema in schemas.items()}

    def flaws(self) -> Iterator[Flaw]:
        for rule in self._policy.rules:
            agents = [agent for agent in self._policy.agents.values() if matches(agent.name, rule.agents)]
            for pattern in rule.agents:
                if not any(matches(agent.name, [pattern]) for agent in agents):
                    text = f'there is no agent "{pattern}"{suggest_or_list(pattern, self._policy.agents)}'
                    yield Flaw("error", rule.name, "agents", text)
            for pattern in rule.tools:
                if miss := self.unmatched(pattern):
                    # The name that clients see is surely meant for that tool, whose calls would go unchecked.
                    meant = (self._aliases[pattern],) if pattern in self._aliases and rule.then != "allow" else ()
                    yield Flaw("error" if meant else "warning", rule.name, "tools", miss, meant)

            named = {tool.name: tool for pattern in rule.tools for tool in self._matching(pattern)}
            tools = [
                one for name, tool in named.items() for one in self._versions.get(name, [tool]) if rule.covers(one)
            ]
            certain = not any(may_name(pattern, server) for pattern in rule.tools for server in self._unseen)
            if named and not tools and certain:
                key = "kinds" if rule.kinds else "effects"
                yield Flaw(
                    "warning", rule.name, key, f"none of its tools is among these {key}; declare them in [tools]"
                )
            if rule.then == "allow" and tools and agents:
                yield from self._reach_of_allow(rule, agents, tools)
            if rule.when:
                flaws = [*self._condition(rule, tools, certain), *_absent_versions(rule, tools)]
                yield from flaws
                if tools and agents and certain and not any(flaw.severity == "error" for flaw in flaws):
                    yield from self._idle(rule, agents, tools)

    def unmatched(self, pattern: str) -> str | None:
        """Why a pattern names no tool, if it surely names none."""
        if pattern == "*" or self._matching(pattern) or any(may_name(pattern, server) for server in self._unseen):
            return None
        meant = [name for alias, name in self._aliases.items() if fnmatchcase(alias, pattern)]
        meant += [name for name in self._tools if fnmatchcase(name.partition(".")[2], pattern)]
        hint = f'; did you mean "{meant[0]}"?' if meant else suggest(pattern, self._near(pattern))
        return f'"{pattern}" matches no tool{hint}'

    def _near(self, pattern: str) -> list[str]:
        """Few enough names to compare: the search for a close one is slow."""
        names = [name for name in self._tools if name[:2] == pattern[:2] and abs(len(name) - len(pattern)) < 4]
        return list(self._tools) if len(self._tools) <= 100 else names[:100]

    def _matching(self, pattern: str) -> list[Tool]:
        if is_glob(pattern):
            return [tool for name, tool in self._tools.items() if matches(name, [pattern])]
        return [self._tools[pattern]] if pattern in self._tools else []

    def _condition(self, rule: Rule, tools: Sequence[Tool], certain: bool) -> Iterator[Flaw]:
        assert rule.when
        found: dict[object, list[tuple[Tool, Note]]] = defaultdict(list)
        # A tool of which nothing is known stands in for those not seen yet.
        for tool in [*tools, *([] if tools and certain else [Tool("", "unknown")])]:
            if (key := (tool.name, tool.version)) not in self._args:
                self._args[key] = Shape.of(tool.schema)
            for note in Reading(tool, self._args[key], self._world).of(rule.when.tree):
                found[note.kind == "unguarded", note.about].append((tool, note))
        for notes in found.values():
            failed = [(tool, note) for tool, note in notes if note.text]
            absent = [(tool, note) for tool, note in failed if note.kind == "absent"]
            named = [(tool, note) for tool, note in absent if tool.name in rule.tools]
            if failed and failed[0][1].kind == "unguarded":
                yield Flaw("warning", rule.name, "when", f"{failed[0][1].text}, or {_on_failure(rule)} without it")
            elif failed and failed[0][1].kind == "mixed":
                yield Flaw("warning", rule.name, "when", str(failed[0][1].text))
            elif errors := (failed if len(failed) == len(notes) else named):
                # The tool with a near miss is the likeliest to have been meant.
                text = max((str(note.text) for _, note in errors), key=lambda text: text.endswith("?"))
                yield Flaw("error", rule.name, "when", text, tuple(tool.name for tool, _ in errors))
            elif odd := [(tool, note) for tool, note in failed if tool.version and tool.name in rule.tools]:
                # It fits another version, so its author may well believe that it holds for this one.
                text = f"{str(odd[0][1].text).partition(';')[0]}, so the rule may miss calls to {title(odd[0][0])}"
                yield Flaw("warning", rule.name, "when", f"{text}; tell them apart with version.startsWith()")
            elif absent:
                text = str(absent[0][1].text).partition(";")[0]
                yield Flaw("warning", rule.name, "when", f"{text}, so {_on_failure(rule)} to it; guard it with has()")

    def _reach_of_allow(self, rule: Rule, agents: Sequence[Agent], tools: Sequence[Tool]) -> Iterator[Flaw]:
        readers = [agent.name for agent in agents if agent.autonomy == "read-only"]
        if rule.agents == ("*",) and 0 < len(readers) < len(agents) and any(tool.effect != "read" for tool in tools):
            yield Flaw(
                "warning", rule.name, "then", f'it also lets the read-only agent "{readers[0]}" act; name its "agents"'
            )
        if not rule.when and all(self._policy.laxest(agent, tool) != "allow" for agent in agents for tool in tools):
            text = 'no allow rule lifts an ask or deny rule; to allow only what is listed, set autonomy = "listed"'
            yield from [] if rule.watch else [Flaw("warning", rule.name, "then", f"it allows nothing: {text}")]

    def _idle(self, rule: Rule, agents: Sequence[Agent], tools: Sequence[Tool]) -> Iterator[Flaw]:
        """A conditional rule that changes no decision: its author believes in a line that is not drawn."""
        assert rule.when
        for agent in agents:
            for tool in tools:
                laxest = self._policy.laxest(agent, tool)
                if rule.then != "allow":
                    if STRICTNESS[laxest] < STRICTNESS[rule.then]:
                        return
                    continue
                always = {r.then for r in self._policy.in_scope(agent, tool) if not r.when and not r.watch}
                floor = max((STRICTNESS[verdict] for verdict in always), default=0)
                if "allow" not in always and STRICTNESS[AUTONOMY[agent.autonomy][tool.effect]] > floor:
                    return
        laxest = self._policy.laxest(agents[0], tools[0])
        state = {"allow": "allowed", "ask": "asked about", "deny": "denied"}[laxest]
        text = f'it changes no decision: calls to "{tools[0].name}" are {state} whether or not its condition holds'
        opposite = f"when = {json.dumps(_negate(rule), ensure_ascii=False)}"
        if laxest == "allow":
            text += f'; did you mean {opposite}, then = "ask"?'
        elif rule.then != "allow" and AUTONOMY[agents[0].autonomy][tools[0].effect] == laxest:
            text += f'; to let the others through, write {opposite}, then = "allow"'
        # Where something stricter hides the rule, an error would fail the very reload that tightens the policy.
        open_to = [tool.name for tool in tools if any(self._policy.laxest(agent, tool) == "allow" for agent in agents)]
        yield Flaw("error" if open_to else "warning", rule.name, "when", text, tuple(open_to))


def _absent_versions(rule: Rule, tools: Sequence[Tool]) -> Iterator[Flaw]:
    """A test of `version` that no version passes. One that migrates is decided as the version that runs."""
    assert rule.when
    versions = sorted({tool.version for tool in tools if tool.version})
    for node in walk(rule.when.tree) if tools else ():
        match node:
            case Op("_==_" | "_!=_" | "startsWith" as name, (Ref(("version",)), Const(str(text)))):
                fits = str.startswith if name == "startsWith" else str.__eq__
                if not any(fits(tool.version or "", text) for tool in tools):
                    why = f'no call is decided as version "{text}"; those that run are: {", ".join(versions) or "none"}'
                    yield Flaw("error", rule.name, "when", why, tuple(tool.name for tool in tools))


def may_name(pattern: str, server: str) -> bool:
    """Whether a pattern could match some tool of this server."""
    start = re.split(r"[*?\[]", pattern)[0]
    return start.startswith(f"{server}.") or (start != pattern and f"{server}.".startswith(start))


def _on_failure(rule: Rule) -> str:
    return {"allow": "it allows no call", "ask": "it asks about every call", "deny": "it denies every call"}[rule.then]


def _negate(rule: Rule) -> str:
    assert rule.when
    source = rule.when.source.strip()
    match rule.when.tree:
        case Op(name, (Ref(), Const())) if _COMPARISON.findall(source) == [name.strip("_")]:
            return _COMPARISON.sub(_OPPOSITE[name.strip("_")], source)
    return f"!({source})"
