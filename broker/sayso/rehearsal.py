"""Deciding calls without running or logging them, for `sayso check` and `sayso policy test`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from sayso.admission import Unfit, admit
from sayso.catalog import Catalog
from sayso.config.load import Config, Place
from sayso.config.settings import Example
from sayso.facts import gather
from sayso.pins import Pins
from sayso.sessions import History, SessionKey, session_key
from sayso_policies.conditions import suggest, suggest_or_list
from sayso_policies.decide import decide
from sayso_policies.rules import Policy
from sayso_policies.shapes import Shape
from sayso_policies.values import STRICTNESS, Call, Decision, Need, Tool


class UnknownAgent(ValueError):
    pass


@dataclass(frozen=True)
class Rehearsed:
    agent: str
    tool: Tool | None
    decision: Decision


@dataclass(frozen=True)
class Trial:
    """One of the `[[tests]]`, run. It passed if there is no `failure`."""

    example: Example
    place: Place
    decision: Decision | None
    failure: str | None

    @property
    def doubt(self) -> str | None:
        """Why a pass may not show what its author meant it to."""
        reasons = self.decision.deciding if self.decision and not self.failure else []
        if reasons and all(reason.failed or reason.source in ("identity", "contract") for reason in reasons):
            return f'it passes only through {reasons[0].source} "{reasons[0].name}": {reasons[0].text}'
        return None


class Rehearsal:
    def __init__(self, config: Config, pins: Pins) -> None:
        self.config = config
        self._sessions: dict[SessionKey, History] = defaultdict(History)
        self.learn(pins)

    def learn(self, pins: Pins) -> None:
        self.catalog = Catalog(self.config, pins)
        self._described: dict[str, Tool] = {}

    def outlook(self, agent: str | None, tool: Tool) -> str:
        """The verdicts that calls to a tool can get, from the laxest to the strictest: "allow" or "allow or deny"."""
        policy = self.config.policy
        if narrower := self.config.contracts.behind.get(tool.name):
            return f"only as {narrower.spec.name}"
        verdicts = policy.verdicts(policy.agents[self.agent(agent)], tool)
        floor = max((STRICTNESS[hold.verdict] for hold in tool.holds if not hold.watch), default=0)
        return "watched: " * policy.agents[self.agent(agent)].watch + " or ".join(
            v for v, level in STRICTNESS.items() if level in {max(STRICTNESS[w], floor) for w in verdicts}
        )

    def check(
        self, tool: str, input: bytes, agent: str | None, subject: dict[str, Any], session: str | None
    ) -> Rehearsed:
        """Calls with one `session` are a run, as if each allowed one had been carried out."""
        call = self._call(tool, input, agent, subject)
        history = self._sessions[session_key(call.agent, subject, session)] if session is not None else History()
        rehearsed = self._decide(self.config.policy, call, history, {}, None)
        if rehearsed.tool and rehearsed.decision.verdict == "allow":
            history.add(rehearsed.tool.name, rehearsed.tool.labels)
        return rehearsed

    def trials(self) -> Iterator[Trial]:
        # A test says what the policy decides, so it holds before and after watch mode is turned off.
        policy = self.config.policy.with_agents(replace(a, watch=False) for a in self.config.policy.agents.values())
        for example, place in self.config.tests:
            try:
                input = json.dumps(example.args, default=lambda moment: moment.isoformat()).encode()
                call = self._call(example.tool, input, example.agent, dict(example.subject))
            except UnknownAgent as error:
                yield Trial(example, place, None, str(error))
                continue
            past, now = example.session, example.now
            history = History(
                Counter(past.labels), Counter(past.called), len(past.called) if past.calls is None else past.calls
            )
            now = now.replace(tzinfo=UTC) if now and not now.tzinfo else now
            rehearsed = self._decide(policy, call, history, example.headers, now)
            yield Trial(example, place, rehearsed.decision, self._failure(example, rehearsed))

    def _failure(self, example: Example, rehearsed: Rehearsed) -> str | None:
        decision = rehearsed.decision
        if rehearsed.tool is None:
            return f'there is no tool "{example.tool}"{suggest(example.tool, self.catalog.tools)}'
        shape = Shape.of(rehearsed.tool.schema)
        for name in filter(shape.lacks, example.args):
            return f'"{rehearsed.tool.name}" has no argument "{name}"{suggest_or_list(name, shape.names)}'
        because = "; ".join(f'{reason.source} "{reason.name}": {reason.text}' for reason in decision.deciding)
        if decision.verdict != example.expect:
            return f"expected {example.expect}, got {decision.verdict} ({because})"
        if example.rule and not any(r.source == "rule" and r.name == example.rule for r in decision.reasons):
            return f'expected the rule "{example.rule}" to match ({because})'
        return None

    def agent(self, agent: str | None) -> str:
        agents = self.config.policy.agents
        agent = agent or self.config.settings.anonymous or next(iter(agents))
        if agent not in agents:
            raise UnknownAgent(f'there is no agent "{agent}"{suggest_or_list(agent, agents)}')
        return agent

    def _call(self, tool: str, input: bytes, agent: str | None, subject: dict[str, Any]) -> Call:
        name, at, asked = tool.partition("@")
        tool, version = (name, asked) if at and name in self.config.contracts else (tool, None)
        return Call(
            id="", agent=self.agent(agent), door="mcp", tool=tool, version=version, input=input, subject=subject
        )

    def _decide(
        self, policy: Policy, call: Call, history: History, headers: Mapping[str, str], now: datetime | None
    ) -> Rehearsed:
        admitted = admit(policy, self.catalog, self._resolve(call.tool), call)
        if isinstance(admitted, Unfit):
            return Rehearsed(call.agent, admitted.tool, admitted.decision)
        call, facts = admitted.call, admitted.facts
        while isinstance(decision := decide(policy, call, facts), Need):
            facts = replace(facts, gathered={**facts.gathered, **gather(decision.names, history, headers, now)})
        return Rehearsed(call.agent, facts.tool, decision)

    def _resolve(self, spelling: str) -> Tool | None:
        """A name that no pinned server rules out is judged by the name and `[tools]` alone."""
        catalog = self.catalog
        if tool := catalog.resolve(spelling) or self._described.get(spelling):
            return tool
        pinned = [server for server in catalog.prefixes if server not in catalog.unseen]
        awaited = [server for server in catalog.awaited(spelling) if "." not in spelling and catalog.prefixes[server]]
        if awaited:
            name = f"{awaited[0]}.{spelling.removeprefix(catalog.prefixes[awaited[0]])}"
        elif any(spelling.startswith((f"{server}.", catalog.prefixes[server] or f"{server}.")) for server in pinned):
            return None
        else:
            name = spelling.encode(errors="backslashreplace").decode()
        return self._described.setdefault(spelling, catalog.describe(name))
