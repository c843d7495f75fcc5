import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso_policies.redaction import MASK, Redactor

PLAIN = Redactor()
BODY = "Zx81Qw" * 7


def spellings(value):
    """JSON as Python, JavaScript, PHP and Go write it."""
    text = json.dumps(value)
    go = text.replace("&", "\\u0026").replace("<", "\\u003c")
    return [form.encode() for form in (text, json.dumps(value, ensure_ascii=False), text.replace("/", "\\/"), go)]


@pytest.mark.parametrize(
    "template",
    [
        "ghp_{}",
        "use sk-proj-{} now",
        "one\nsk-{}",
        "sk_live_{}",
        "xoxb-{}",
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}",
        "curl -H 'Authorization: Bearer {}'",
        "Authorization: Basic {}",
        "postgres://app:{}@db/x",
        "https://hooks.slack.com/services/T0/B0/{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "DB_PASSWORD={}",
        "export GITHUB_TOKEN='{}'",
        'api_key = "{}"',
        "password: {}",
        '{{"client_secret": "{}"}}',
        "https://x.example/?access_token={}&page=2",
    ],
)
def test_a_recognisable_credential_is_kept_out_of_the_log_but_not_from_the_agent(template):
    text = template.format(BODY)
    assert BODY[:20] not in PLAIN.text(text)
    for data in spellings({"text": text}):
        assert BODY[:20] not in json.loads(PLAIN.for_log(data))["text"]
        assert PLAIN.for_agent(data) is data


def test_a_value_under_a_credentials_name_is_masked_and_nothing_else_changes():
    data = b'{"n": 1.10, "apiKey" : "x", "s":"\\u00e9", "nextPageToken":"abcdefgh", "max_tokens":5, "token":null}'
    assert PLAIN.for_log(data) == data.replace(b'"x"', b'"[masked]"')
    data = b'["a\\\\","\\"",{"password":12345678,"Authorization":["Basic eDp5"],"secret":{"a":"b"}}]'
    assert json.loads(PLAIN.for_log(data))[2] == {"password": MASK, "Authorization": MASK, "secret": {"a": "b"}}


@pytest.mark.parametrize(
    "text",
    [
        "the task-management-and-scheduling-service is down",
        "Reset your password: see the docs",
        "token = lexer.next_token()",
        "https://example.com:8080/a@b",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
    ],
)
def test_ordinary_text_is_logged_as_it_is(text):
    for data in spellings({"text": text, "key": "PROJ-1"}):
        assert PLAIN.for_log(data) is data


@given(st.text('abc123/+&<"\\é ', min_size=6, max_size=20).map("k9-{}".format), st.text(max_size=5), st.booleans())
def test_a_configured_credential_is_masked_however_json_spells_it(secret, around, nested):
    redactor, text = Redactor([secret]), around + secret + around
    for data in spellings({"a": json.dumps({"b": text}) if nested else text, "n": 1}):
        for masked in (redactor.for_agent(data), redactor.for_log(data)):
            value = json.loads(masked)
            assert "k9-" not in value["a"] and MASK in value["a"] and value["n"] == 1


def test_masking_never_breaks_json():
    assert Redactor(["123456789012"]).for_agent(b'[123456789012,"123456789012"]') == b'[123456789012,"[masked]"]'
    assert Redactor(["content"]).for_agent(b'{"content":1}') == b'{"content":1}'
