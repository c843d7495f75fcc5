"""Rule order never matters. An ask or deny rule, or an error in a rule, never widens access."""

import json
from fnmatch import fnmatchcase

from hypothesis import given
from hypothesis import strategies as st

from sayso_policies.arguments import parse
from sayso_policies.conditions import Compiler
from sayso_policies.decide import decide
from sayso_policies.rules import Policy, Rule
from sayso_policies.values import Agent, Call, Facts, Tool
from tests.harness import rule, scripted

VERDICTS = ["allow", "ask", "deny"]
EFFECTS = ["read", "write", "destructive", "unknown"]
TABLE = {
    "listed": "deny deny deny deny",
    "read-only": "allow deny deny deny",
    "supervised": "allow ask ask ask",
    "bounded": "allow allow ask ask",
}


def above(args, key, bound):
    return args[key] > bound if type(args.get(key)) in (int, float) else None


def contains(args):
    return "x" in args["s"] if isinstance(args.get("s"), str) and "\0" not in args["s"] else None


# Each condition with what it means: True, False, or None where it fails.
MEANINGS = {
    None: lambda args: True,
    "true": lambda args: True,
    "false": lambda args: False,
    "args.n > 5": lambda args: above(args, "n", 5),
    "has(args.n) && args.n > 50 // a comment": lambda args: "n" in args and above(args, "n", 50),
    "args.s.contains('x')": contains,
    "args.flag": lambda args: args["flag"] if isinstance(args.get("flag"), bool) else None,
    "1 / 0 == 1": lambda args: None,
}
COMPILER = Compiler()
COMPILED = {source: source and COMPILER.compile(source) for source in MEANINGS}


def reference(rules, agent, tool, args):
    verdicts, lifted = [], False
    for r in rules:
        in_scope = (
            any(fnmatchcase(tool.name, pattern) for pattern in r.tools)
            and any(fnmatchcase(agent.name, pattern) for pattern in r.agents)
            and (r.effects is None or tool.effect in r.effects)
        )
        holds = MEANINGS[r.when and r.when.source](args)
        if in_scope and not r.watch:
            if r.then == "allow":
                lifted |= holds is True
            elif holds is not False:
                verdicts.append(r.then)
    verdicts.append("allow" if lifted else TABLE[agent.autonomy].split()[EFFECTS.index(tool.effect)])
    return "allow" if agent.watch else max(verdicts, key=VERDICTS.index)


def some(items):
    return st.lists(st.sampled_from(items), min_size=1, max_size=2).map(tuple)


def rules(verdicts=VERDICTS):
    return st.builds(
        Rule,
        name=st.uuids().map(str),
        then=st.sampled_from(verdicts),
        tools=some(["*", "a.*", "a.one", "a.two", "b.one", "?.one"]),
        agents=some(["*", "x", "y"]),
        effects=st.none() | some(EFFECTS),
        kinds=st.none(),
        when=st.sampled_from(list(COMPILED.values())),
        watch=st.sampled_from([False] * 5 + [True]),
    )


agents = st.builds(Agent, st.just("x"), st.sampled_from(list(TABLE)), watch=st.sampled_from([False] * 9 + [True]))
tools = st.builds(Tool, st.sampled_from(["a.one", "a.two", "b.one"]), st.sampled_from(EFFECTS))
values = st.sampled_from([0, 6, 5.5, 99, "7", "x", "y", "y\0x", True, False, None, [], 10**30])
arguments = st.fixed_dictionaries({}, optional={"n": values.filter(lambda v: v != 10**30), "s": values, "flag": values})


def decided(rules, agent, tool, args):
    text = json.dumps(args).encode()
    call = Call(id="1", agent=agent.name, door="mcp", tool=tool.name, input=text, args=parse(text))
    return decide(Policy([agent], rules, COMPILER), call, Facts(tool))


@given(
    st.lists(rules(), max_size=8) | st.lists(rules(["ask"]), min_size=30, max_size=60),
    agents,
    tools,
    arguments,
    st.randoms(),
)
def test_shuffled_rules_decide_as_the_reference_does(rules, agent, tool, args, random):
    decision = decided(rules, agent, tool, args)
    assert decision.verdict == reference(rules, agent, tool, args)
    assert decided(random.sample(rules, len(rules)), agent, tool, args) == decision


@given(st.lists(rules(), max_size=6), rules(["ask", "deny"]), agents, tools, arguments)
def test_a_tightening_rule_never_widens(rules, extra, agent, tool, args):
    before, after = (decided(policy, agent, tool, args).verdict for policy in (rules, [*rules, extra]))
    assert VERDICTS.index(after) >= VERDICTS.index(before)


@given(st.lists(rules(), max_size=6), agents, tools, arguments)
def test_a_tool_that_is_hidden_could_never_be_called(rules, agent, tool, args):
    if not agent.watch:
        assert decided(rules, agent, tool, args).verdict in Policy([agent], rules, COMPILER).verdicts(agent, tool)


def test_arguments_that_a_condition_cannot_read_count_as_a_match(project):
    project.serve(
        scripted()
        + rule("large", "deny", "args.amount > 100")
        + rule("forced", "deny", "has(args.force) && args.force == true")
        + rule("secret", "deny", "has(args.note) && args.note.contains('secret')")
    )
    client = project.client()
    for arguments in (
        b"{}",
        b'{"amount":"500"}',
        b'{"amount":null}',
        b'{"amount":1e400}',
        b'{"amount":100000000000000000000000}',
        b'{"amount":100.000000000000000000001}',
        b'{"amount":1,"Amount":500}',
        b'{"amount":1,"FORCE":true}',
        b'{"amount":1,"force":"true"}',
        b'{"amount":1,"force":1}',
        b'{"amount":1,"note":"a\\u0000secret"}',
        b'{"amount":1,"note":"\\ud83d secret"}',
        b'{"amount":1,"note":"s\\u0065cret"}',
    ):
        assert client.call_raw("s_refund", arguments).code == "DENIED", arguments
    assert project.received() == []
    # What no condition reads does not get in the way.
    assert (
        client.call_raw("s_refund", b'{"amount":1,"other":["\\u0000\\ud83d",1e400,1' + b"0" * 30 + b"]}").code == "ok"
    )
