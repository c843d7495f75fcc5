import codecs

import pytest

from sayso.config.load import load
from sayso.config.source import ConfigError, Source
from tests.harness import rule

GOOD = """\
policy = ["policy\\\\*.toml"]
env_file = ".env"
[agents.a]
key = "${FROM_FILE}"
[[rules]]
name = "café"
tools = "x.*"
when = '''
args.a > 1 &&
args.b == "$${NOT_A_VARIABLE} ${UNSET:-fallback}"'''
then = "deny"
"""


def write(folder, text, encode=str.encode):
    (folder / "policy").mkdir(parents=True, exist_ok=True)
    files = {
        "sayso.toml": text,
        ".env": "# keys\nexport FROM_FILE='key-123456'\n",
        "policy/a.toml": rule("more", "ask"),
    }
    for name, content in files.items():
        (folder / name).write_bytes(encode(content))
    return folder / "sayso.toml"


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.rstrip().encode(),
    ],
)
def test_files_as_windows_editors_save_them_load_like_any_other(tmp_path, encode):
    clean, saved = load(write(tmp_path / "a", GOOD)), load(write(tmp_path / "b", GOOD, encode))
    assert saved.policy.hash == clean.policy.hash
    assert [rule.name for rule in saved.policy.rules] == ["café", "more"]
    assert saved.policy.rules[0].when.source.endswith('"${NOT_A_VARIABLE} fallback"')
    assert saved.agents["a"].key == "key-123456"


def test_another_encoding_is_named_with_its_line(tmp_path):
    with pytest.raises(ConfigError, match=r"sayso.toml:6: this is not UTF-8"):
        load(write(tmp_path, GOOD, lambda text: text.encode("cp1252")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nlisen = "x"', '2: unknown key "lisen"; did you mean "listen"?'),
        ('[servers.a]\ncommand = "x"\nenviron = {}', '3: server "a": unknown key "environ"; did you mean "env"?'),
        ('[servers.a]\ncommand = "x"\nanonymous = "a"', "a top-level key goes above the first [table]"),
        ("[servers.a]\n", '1: server "a" needs either "command" or "url"'),
        ('[servers.a]\nurl = "http://x"\nenv = {}', '"env" would do nothing'),
        ('[servers.a]\nurl = "x.example/mcp"', '2: server "a": "url" must be an http:// or https:// address'),
        ('[servers."a.b"]\ncommand = "x"', "may have only letters, digits"),
        ('[servers.a]\ncommand = "x"\ntimeout = "soon"', '3: server "a": "timeout" must be a duration'),
        ('[servers.a]\ncommand = "C:\\Users\\x"', "put text with backslashes in single quotes"),
        ("listen = \u201cx\u201d", "1: not valid TOML: invalid value; use straight quotes"),
        ('listen = "7297"', '"listen" must be a host and a port'),
        ('[agents.a]\nautonomy = "readonly"', 'did you mean "read-only"?'),
        ('[agents.a]\nkey = "${NO_SUCH_VARIABLE}"', "2: the variable NO_SUCH_VARIABLE is not set"),
        ('[agents.a]\nkey = ""', "not empty"),
        ('[agents.a]\nkey = "same-1"\n[agents.b]\nkey = "same-1"', '4: agent "b" has the same key as agent "a"'),
        ('operator_key = "same-1"\n[agents.b]\nkey = "same-1"', "same key as the operator"),
        ('anonymous = "locl"', 'did you mean "local"?'),
        ('listen = "0.0.0.0:1"\nanonymous = "local"', '2: "anonymous" is for loopback only'),
        ('policy = ["missing.toml"]', "missing.toml: cannot be read: No such file"),
        ('[rules]\nname = "r"', "begin each with [[rules]]"),
        ('[[rules]]\nname = "r"\nthen = "allow"', 'rule "r" does not say which calls it is about'),
        ('[[rules]]\nname = "r"\ntools = []\nthen = "deny"', '3: rule "r": "tools" must not be empty'),
        (
            '[[rules]]\nname = "r"\ntool = ["x"]\nthen = "deny"',
            '3: rule "r": unknown key "tool"; did you mean "tools"?',
        ),
        (rule("r", "Deny"), '4: rule "r": "then" must be "allow", "ask" or "deny"; did you mean "deny"?'),
        (rule("r", "deny") + rule("r", "ask"), '7: rule "r": the name is taken at '),
        (rule("q", "deny") + rule("r", "ask", "1 +"), '9: rule "r": bad condition: Syntax error'),
        ('[tools.git.log]\neffect = "read"', 'put the name in quotes: [tools."git.log"]'),
        ("x = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_cause(tmp_path, text, message):
    with pytest.raises(ConfigError) as error:
        load(write(tmp_path, text))
    assert message in str(error.value) and "\n" not in str(error.value)


def test_lines_are_found_past_strings_comments_and_inline_tables(tmp_path):
    text = """\
a = '''
[[rules]]
''' # [[rules]]
tests = [
  { x = "]" },  # }

  { x = { y = 1 } },
]
[[rules]]
"k=" = \"\"\"a\\\"\"\"
b\"\"\"
[[ rules ]]  # x = 1
b.c = 1
[rules.d]
e = 1"""
    keys = [("tests", 1, "x"), ("rules", 0, "k="), ("rules", 1), ("rules", 1, "b", "c"), ("rules", 1, "d", "e"), ("z",)]
    assert [Source(tmp_path, text).problem(key, "").line for key in keys] == [7, 10, 12, 13, 15, None]


def test_the_policy_hash_covers_meaning_and_not_order_or_keys(tmp_path):
    def hashed(text):
        return load(write(tmp_path, text)).policy.hash

    a, b = rule("a", "ask"), rule("b", "deny")
    assert hashed(a + b) == hashed("# note\n" + b + a + '[agents.local]\nkey = "key-123456"')
    others = [
        a,
        a + b,
        f'mode = "watch"\n{a}',
        a + '[tools.x]\neffect = "read"',
        a + '[agents.local]\nautonomy = "listed"',
    ]
    assert len(set(map(hashed, others))) == len(others)


def test_credentials_are_told_from_other_values(tmp_path, monkeypatch):
    for name, value in {"A": "by-header-1", "MY_TOKEN": "by-name-2", "B": "by-list-3", "DIR": "plain-dir-4"}.items():
        monkeypatch.setenv(name, value)
    text = f"""
    secrets = ["B"]
    [servers.a]
    url = "https://x.example/${{DIR}}?apiKey=by-query-5&v=plain-6"
    headers = {{ X-Custom = "Bearer ${{A}}", X-Region = "plain-7", Authorization = "Bearer literal-8" }}
    [servers.b]
    command = "x"
    args = ["${{MY_TOKEN}}", "--password", "by-flag-9", "--api-key=by-flag-10", "--repo", "${{DIR}}"]
    [servers.b.env]
    X = "${{B}}"
    GIT_AUTHOR_NAME = "plain-11"
    MAX_TOKENS = 4096
    TOKEN_URL = "https://plain.example/12"
    AUTH_MODE = "plain-13"
    SSH_KEY = "{tmp_path}"
    PGPASSWORD = "postgres"
    """
    config = load(write(tmp_path, text))
    assert config.secrets - {"postgres"} == {
        "by-header-1",
        "by-name-2",
        "by-list-3",
        "by-query-5",
        "literal-8",
        "by-flag-9",
        "by-flag-10",
    }
    assert ["too short and plain" in warning.text for warning in config.warnings] == [True]


def test_credentials_inside_values_are_found_and_lookalikes_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIN", "2025-09-03")
    text = """
    not_secrets = ["LICENCE_KEY"]
    [servers.a]
    url = "https://x.example"
    headers = { Notion-Version = "${PLAIN}" }
    [servers.b]
    command = "x"
    [servers.b.env]
    CONNECTION = "Server=db;Password=inside-1;"
    HEADERS = '{"Authorization": "Bearer inside-2"}'
    SORT_KEY = "created_at"
    LICENCE_KEY = "apache-2.0"
    """
    assert load(write(tmp_path, text)).secrets == {"inside-1", "inside-2"}
