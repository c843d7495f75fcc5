"""A sensitive value reaches the handler and the agent, and no byte of it reaches the state folder or the output."""

import json

from sayso_policies.shapes import Shape
from sayso_policies.veil import Veil
from tests.contracts.service import service
from tests.contracts.shelf import contract, handlers, logged, ran, serve
from tests.harness import rule, until

CARD, CODE, PHONE = "4111-1111-1111-1111", "made-up-voucher-Z9", "+44 7700 900123"
HANDLERS = f"""
def pay(card, how, payer=None):
    record("pay", card=card)
    if how == "error": raise sayso.ToolError("DECLINED", f"The card {{card}} was declined.")
    if how == "exception": raise ValueError(f"bad {{card!r}}")
    if how == "late": wait_for("late")
    if how == "wrong": return {{"vouchr": "{CODE}", "note": [card]}}
    return {{"voucher": "{CODE}", "note": f"paid with {{card}}"}}

def find(number):
    return {{"echo": number, "phone": "{PHONE}"}}
"""
INPUT = '{ card = "string:sensitive", how = "string", "payer?" = [{ name = "string", phone = "string" }] }'
OUTPUT = '{ voucher = "string:sensitive", note = "string" }'
BODY = """
errors = ["DECLINED"]
sensitive = ["payer.phone"]
idempotency = ["how"]
timeout = "300ms"
postcondition = { tool = "find", args = { number = "args.card" }, when = "result.echo == args.card && result.phone != ''" }
"""


def test_sensitive_fields_are_masked_wherever_they_turn_up(project):
    handlers(project, HANDLERS)
    contract(project, "pay", BODY, "2.0.0", "write", INPUT, OUTPUT, "pay")
    old = 'migrate = { to = "2", input = { card = "args.pan" }, output = { code = "result.voucher" } }\nerrors = ["DECLINED"]'
    contract(project, "pay", old, "1.0.0", "write", '{ pan = "string", how = "string" }', '{ code = "string" }')
    contract(
        project,
        "find",
        input='{ number = "string" }',
        output='{ echo = "string", phone = "string:sensitive" }',
        python="find",
    )
    client = serve(project, rule("no", "deny", 'args.how == "denied" && int(args.card) > 0', "pay")).client()

    given = {"card": CARD, "how": "fine", "payer": [{"name": "Shown", "phone": PHONE}]}
    first = client.post("pay", given)
    assert first.json == client.post("pay", given).json == {"voucher": CODE, "note": f"paid with {CARD}"}
    assert ran(project, "pay") == [{"card": CARD}]
    assert PHONE not in first.headers["x-sayso-evidence"]
    row = logged(project, first)
    assert json.loads(row["input"]) == {
        "card": "[masked]",
        "how": "fine",
        "payer": [{"name": "Shown", "phone": "[masked]"}],
    }
    assert json.loads(row["output"]) == {"voucher": "[masked]", "note": "paid with [masked]"}

    codes = [
        client.call("pay", {"card": CARD, "how": how}).code for how in ("error", "exception", "wrong", "denied", "late")
    ]
    assert codes == ["DECLINED", "CONTRACT_VIOLATION", "CONTRACT_VIOLATION", "DENIED", "OUTCOME_UNKNOWN"]
    (project.folder / "late").touch()
    until(lambda: project.sql("SELECT 1 FROM events WHERE kind = 'late'"))
    assert client.post("pay@1", {"pan": CARD, "how": "old"}).json == {"code": CODE}
    for tool, wrong in [
        ("pay", {"crad": CARD}),
        ("pay", {"how": {"card": CARD}}),
        ("pay", {"payer": PHONE}),
        ("pay", {"payer": {"phone": PHONE}}),
        ("pay", f'{{"card": "{CARD}", "card": "{CARD}"}}'.encode()),
        ("pay@1", {"pan": f"{CARD}\ud83d"}),
        ("pay@1", {"pan": CARD}),
        ("pay@7", {"card": CARD}),
        ("pai", {"cards": [{"card": CARD}]}),
    ]:
        assert client.post(tool, wrong).status in (404, 422)
    assert client.post("pay", given, {"X-Sayso-Subject": '{"role": "x"}'}).status == 403

    kept = b"".join(file.read_bytes() for file in [project.folder / "output", *project.log.parent.glob("audit.db*")])
    assert b"Shown" in kept
    assert [value for value in (CARD, CODE, PHONE) if value.encode() in kept] == []


def test_so_are_those_in_what_a_service_says_of_a_failure(project):
    token, email = "service-token-8d1f20", "ann.lee@example.com"
    with service() as api:
        handler = f'[handler]\nhttp = "GET {api.url}/u/{{email}}"\nheaders = {{ Authorization = "Bearer {token}" }}\nerrors = {{ 409 = "NO" }}'
        contract(project, "user", f'errors = ["NO"]\n{handler}', input='{ email = "string:sensitive" }', output=OUTPUT)
        client = serve(project).client()
        api.answers += [
            (409, {"message": f"{CODE} is at /u/ann.lee%40example.com", "voucher": CODE}),
            (500, b'{"voucher": "%b", "amount": 1234567.12345678901234}' % CODE.encode()),
            (500, b'{"a":' * 600 + b"1" + b"}" * 600),
            *((409, {"message": "x" * length + token}) for length in (490, 1990, 9990)),
        ]
        replies = [client.post("user", {"email": email}) for _ in range(6)]
    assert [reply.status for reply in replies] == [409, 502, 502, 409, 409, 409]
    assert '"amount":1234567.12345678901234' in logged(project, replies[1])["output"]
    kept = str(project.sql("SELECT * FROM payloads"))
    assert [value for value in (CODE, "ann.lee", token[:9]) if value in kept] == []
    assert not any(token[:9].encode() in reply.body for reply in replies)


def test_a_value_that_is_also_a_fields_name_takes_no_name_away():
    shape = Shape.of({"properties": {"pin": {"x-sensitive": True}, "amount": {}}})
    assert Veil().json(b'{"pin":"amount","amount":5}', shape) == b'{"pin":"[masked]","amount":5}'


def test_many_values_and_one_that_was_cut_short_are_found_again():
    values, veil = [f"üser{number}@example.com" for number in range(199)] + ["9" * 7 + "x" * 300], Veil()
    veil.json(json.dumps({"all": values}).encode(), Shape.of({"properties": {"all": {"x-sensitive": True}}}))
    for padding in ("", "." * 100_000):
        said = json.dumps([f"no {values[198]} now", f"bad '{values[199][:200]}'", padding]).encode()
        assert json.loads(veil.json(said)) == ["no [masked] now", "bad '[masked]'", padding]
        assert json.loads(veil.json(json.dumps([f"to {values[5]}", padding]).encode()))[0] == "to [masked]"
