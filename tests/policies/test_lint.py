import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso_policies.conditions import BadCondition, Compiler
from sayso_policies.lint import Linter
from sayso_policies.rules import Policy, Rule
from sayso_policies.shapes import Shape, type_of
from sayso_policies.values import Agent, Tool

REFUND = {
    "type": "object",
    "properties": {
        "amount": {"type": "number", "minimum": 0, "maximum": 1000},
        "count": {"type": "integer"},
        "currency": {"enum": ["EUR", "USD"]},
        "note": {"type": "string"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "customer": {"$ref": "#/$defs/Customer"},
        "items": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/Item"}]}},
        "extra": {"type": "object", "additionalProperties": True},
    },
    "required": ["amount", "count", "currency", "customer", "items", "extra"],
    "$defs": {
        "Customer": {
            "properties": {"id": {"type": "string"}, "parent": {"$ref": "#/$defs/Customer"}},
            "required": ["id"],
        },
        "Item": {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]},
    },
}
TOOLS = [
    Tool("shop.refund", "write", schema=REFUND),
    Tool("shop.status", "read", schema={"properties": {"order": {"type": "string"}}, "required": ["order"]}),
    Tool("shop.wipe", "destructive", schema={"properties": {"days": {"type": "integer"}}, "required": ["days"]}),
    Tool("free.form", "write", schema={"type": "object"}),
]
AGENT = Agent("main", attrs={"team": "care"}, delegate=("tenant",))


def flaws(when, then="deny", tools=("shop.refund",), others=(), agents=(AGENT,), unseen=(), **more):
    compiler = Compiler()
    rule = Rule(name="r", then=then, tools=tools, when=when and compiler.compile(when), **more)
    policy, catalog = Policy(agents, [rule, *others], compiler), {tool.name: tool for tool in TOOLS}
    linter = Linter(policy, catalog, unseen, {"shop_refund": "shop.refund"}, ["untrusted"], {})
    return [f"{flaw.severity}: {flaw.text}" for flaw in linter.flaws()]


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("args.ammount > 100", '"shop.refund" has no argument "ammount"; did you mean "amount"?'),
        ("has(args.ammount) && args.ammount > 1", 'did you mean "amount"?'),
        ("args['ammount'] > 1", 'did you mean "amount"?'),
        ("'ammount' in args", 'did you mean "amount"?'),
        ("args.?ammount.orValue(0) > 1", 'did you mean "amount"?'),
        ("args.?amount.orValue(0) == '5'", "never string"),
        ("args.?currency.orValue('EUR') == 'EURO'", 'did you mean "EUR"?'),
        ("args.customer.id", "never boolean"),
        ("args.zzz > 1", "there are: amount, count, currency"),
        ("args.customer.idd == 'x'", 'no argument "customer.idd"; did you mean "id"?'),
        ("args.items.exists(i, i.skus == 'x')", 'no argument "items[].skus"; did you mean "sku"?'),
        ("args.amount == '100'", "is of type number, never string; did you mean 100 without quotes?"),
        ("'100' < args.amount", "never string"),
        ("args.customer.id == 7", 'did you mean "7" in quotes?'),
        ("args.currency == 'EURO'", 'is never "EURO"; did you mean "EUR"?'),
        ("args.currency != 'usd'", 'is never "usd"'),
        ("args.currency in ['EUR', 'GBP']", 'is never "GBP"'),
        ("args.amount > 1000", "is at most 1000, never > 1000"),
        ("args.amount < 0", "is at least 0, never < 0"),
        ("args.count == 1.5", "is an integer, never 1.5"),
        ("args.amount.startsWith('1')", "never string"),
        ("'x' in args.customer.id", "never array or object"),
        ("args.amount > 100 && args.amount < 50", "no value of args.amount passes"),
        ("args.currency == 'EUR' && args.currency == 'USD'", 'did you mean "||"?'),
        ("args.customer.id.matches('(')", "is not an RE2 pattern"),
        ("effect == 'wirte'", 'did you mean "write"?'),
        ("agent.name == 'mian'", 'did you mean "main"?'),
        ("agent.attrs.taem == 'care'", 'no agent has the attribute "taem"; did you mean "team"?'),
        ("subject.user == 'x'", 'no agent may delegate "user"'),
        ("'untrused' in session.labels", 'did you mean "untrusted"?'),
        ("'shop_status' in session.called", 'did you mean "shop.status"?'),
        ("request.headers['X-Env'] == 'prod'", 'did you mean "x-env"?'),
    ],
)
def test_a_condition_that_does_not_fit_is_an_error(when, message):
    (flaw,) = flaws(when)
    assert flaw.startswith("error: ") and message in flaw


@pytest.mark.parametrize(
    "when",
    [
        "args.amount > 100 && args.amount <= 1000",
        "args.amount >= 1000 || args.amount == 0",
        "has(args.note) && args.note.contains('x')",
        "args.note.contains('x') && has(args.note)",
        "!has(args.note) || args.note == ''",
        "'note' in args ? args.note == 'x' : false",
        "args.?currency.orValue('none') == 'none' || args.?amount.orValue(-1) < 0",
        "double(args.amount) * 1.2 > 100.0 && args.count * 2 > 9",
        "args.?note.orValue('').contains('x')",
        "has(args.limit) && args.limit != null && args.limit > 5",
        "args.extra.anything.at.all == 1",
        "has(args.customer.parent) && args.customer.parent.id == 'x'",
        "args.items.exists(args, args.sku == 'x') || args.items[0].sku == 'y'",
        "args.exists(key, key.startsWith('_')) || size(args) > 9",
        "subject.tenant == 'a' && agent.attrs.team == 'b' && session.calls > 3 && now.getHours() > 17",
    ],
)
def test_a_sound_condition_draws_no_remark(when):
    assert flaws(when) == []


def test_an_unguarded_read_is_a_warning():
    assert flaws("args.note == 'x'") == [
        "warning: args.note is optional; guard it with has(args.note), or it denies every call without it"
    ]
    assert "write double(args.amount)" in flaws("args.amount * args.count > 5")[0]
    assert "may be null" in flaws("has(args.limit) && args.limit > 5")[0]
    assert "optional" in flaws("has(args.note) || args.note == 'x'")[0]


def test_a_rule_on_several_tools_is_read_for_each():
    both = ("shop.refund", "shop.status")
    assert flaws("has(args.amount) && args.amount > 1", tools=both) == []
    assert flaws("tool == 'shop.refund' ? args.amount > 1 : args.order == 'x'", tools=both) == []
    assert flaws("effect == 'write' && args.amount > 1", tools=both) == []
    assert flaws("args.amount > 1", tools=both)[0].startswith('error: "shop.status" has no argument "amount"')
    assert flaws("args.amount > 1", tools=("shop.*",))[0].startswith('warning: "shop.status" has no argument')
    assert flaws("args.ammount > 1", tools=("shop.*",))[0].endswith('did you mean "amount"?')
    assert flaws("args.whatever > 1", tools=("free.form",)) == []


def test_a_server_that_was_never_seen_gets_the_doubt():
    assert flaws("args.whatever > 1", tools=("down.tool",), unseen=["down"]) == []
    assert flaws("has(args.whatever)", tools=("shop.refund", "down.*"), unseen=["down"]) == []
    assert flaws("has(args.whatever)", tools=("shop.*",), unseen=["down"])[0].startswith("error")


def test_a_pattern_that_matches_nothing():
    for pattern in ("shop.refnud", "shop_ref*", "refund"):
        assert flaws(None, tools=(pattern,)) == [f'warning: "{pattern}" matches no tool; did you mean "shop.refund"?']
    assert flaws(None, tools=("shop_refund",))[0].startswith("error")
    assert flaws(None, agents=[Agent("x")], kinds=("shell",))[0].startswith("warning: none of its tools")


def test_a_conditional_rule_that_changes_no_decision_is_an_error():
    (flaw,) = flaws("args.amount <= 100", "allow")
    assert flaw.startswith("error: it changes no decision")
    assert flaw.endswith('did you mean when = "args.amount > 100", then = "ask"?')
    assert '"!(args.amount < 5 || args.count == 1)"' in flaws("args.amount < 5 || args.count == 1", "allow")[0]
    assert 'when = "args.days >= 30", then = "allow"' in flaws("args.days < 30", "ask", ("shop.wipe",))[0]
    (hidden,) = flaws("args.amount > 1", "ask", others=[Rule(name="all", then="deny")])
    assert hidden.startswith("warning: it changes no decision") and "are denied" in hidden
    assert "are asked about" in flaws("args.days > 30", "allow", ("shop.wipe",), [Rule(name="all", then="ask")])[0]


def test_an_allow_rule_that_reaches_too_far_or_nowhere_is_a_warning():
    assert 'read-only agent "bot"' in flaws(None, "allow", agents=[AGENT, Agent("bot", "read-only")])[0]
    assert 'autonomy = "listed"' in flaws(None, "allow", others=[Rule(name="all", then="deny")])[0]


def test_a_rule_that_changes_some_decision_is_not():
    assert flaws("args.amount <= 100", "allow", agents=[AGENT, Agent("new", "supervised")]) == []
    assert flaws("args.days > 30", "allow", ("shop.wipe",)) == []
    assert flaws("args.days < 30", "ask", ("shop.wipe",), [Rule(name="all", then="allow")]) == []


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("arg.amount > 1", 'did you mean "args"?'),
        ("session.lables == []", 'did you mean "session.labels"?'),
        ("paths.size() > 0", "is not a variable"),
        ("session.calls == 'x'", '"==" does not apply to (int, string)'),
        ("tool", "must be true or false"),
        ("args.a = 1", "compare with =="),
        ("args.a == 'x=y' and true", "write &&"),
        ("args.a.endswith('x')", 'did you mean "endsWith"?'),
        ("len(args.a) > 1", 'did you mean "size"?'),
        ("args.a.matches('\\.env')", "raw string"),
        ("now.getHours('Europe/Pariss') > 1", "is not a time zone"),
        ("", "Syntax error"),
    ],
)
def test_what_is_not_a_condition_is_refused_in_one_line(when, message):
    with pytest.raises(BadCondition) as error:
        Compiler().compile(when)
    assert message in str(error.value) and "\n" not in str(error.value)


KEYWORDS = ["type", "properties", "items", "anyOf", "allOf", "oneOf", "$ref", "enum", "const", "required", "minimum"]
KEYWORDS += ["exclusiveMaximum", "then", "amount"]
junk = st.recursive(
    st.sampled_from([None, True, 1, 10**400, "#", "#/properties", "number", "object", "amount"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), junk))
def test_no_schema_breaks_a_shape(schema):
    for shape in (Shape.of(schema), Shape.of(schema).child("amount"), Shape.of(schema).child(None)):
        assert all(type_of(value) in shape.types for value in shape.values or ())
        assert not (shape.lacks("amount") and "amount" in shape.names)
        assert {type_of(bound) for bound in shape.bounds} == {"number"}
        assert {shape.requires("amount"), shape.whole} <= {True, False}
