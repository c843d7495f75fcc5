"""The user's Python: which code runs, what its hash names, and what its types mean."""

import json

import pytest

from sayso.config.load import load
from sayso.config.source import ConfigError
from tests.contracts.shelf import TOP, contract, handlers, logged, serve, subject
from tests.harness import rule, until

HEAD = "import sayso\nfrom pydantic import *\nfrom pydantic.alias_generators import to_camel\n"
DECORATOR = '@sayso.contract(version="1.0.0", effect="write"%s)\n'
TYPED = f"""{HEAD}
class Out(BaseModel):
    token: SecretStr
    seen: list[str]

{DECORATOR % ""}def styled(pin: Secret[str], tags: list[str] = Field(default_factory=list), q: str | None = Field(None, description="x"),
           k: SecretStr = SecretStr("own-default")) -> Out:
    return Out(token="issued-" + "4471", seen=[repr(tags), repr(q), k.get_secret_value(), str(len(pin.get_secret_value()))])

class Base(BaseModel):
    name: str

class User(Base):
    ssn: SecretStr

{DECORATOR % ""}def overfull() -> Base:
    return User(name="a", ssn="issued-" + "7710")

{DECORATOR % ""}def forgetful() -> Out:
    return Out(token="issued-" + "9902")
"""


def declare(project, text, name="contracts/tools.py"):
    (project.folder / name).parent.mkdir(exist_ok=True)
    (project.folder / name).write_text(text)


def test_pydantics_defaults_and_secrets(project):
    declare(project, TYPED)
    client = serve(project).client()
    assert client.post("styled", {"pin": "98765432"}).json == {
        "token": "issued-4471",
        "seen": ["[]", "None", "own-default", "8"],
    }
    assert client.post("overfull").status == 502
    assert "Field required" in logged(project, client.post("forgetful"))["output"]
    kept = str(project.sql("SELECT * FROM payloads"))
    assert [value for value in ("98765432", "issued-") if value in kept] == []


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        (
            "class M(BaseModel):\n    model_config = ConfigDict(alias_generator=to_camel)\n    tenant_id: str\n",
            "tenant_id",
            'under the alias "tenantId"',
        ),
        ("class M(BaseModel):\n    tenant: str\n", "tenant_id", 'takes no argument "tenant_id"'),
    ],
)
def test_a_bound_field_cannot_be_set_under_another_name(project, text, keys, cause):
    declare(project, HEAD + text + DECORATOR % f', bind={{"{keys}": "subject.tenant"}}' + "def f(m: M) -> None: ...")
    with pytest.raises(ConfigError, match=cause):
        load(project.write("", TOP).config)


@pytest.mark.parametrize("parameter", ['a: "sayso.nope"', 'a: str = Field(pattern="^(?=.*a)b")', "model_config: int"])
def test_a_type_that_cannot_be_read_is_no_traceback(project, parameter):
    declare(project, HEAD + DECORATOR % "" + f"def f({parameter}) -> None: ...")
    with pytest.raises(ConfigError, match=r"tools\.py:4: "):
        load(project.write("", TOP).config)


def test_a_module_that_failed_is_not_served_half_made(project):
    declare(project, HEAD + DECORATOR % "" + "def f() -> None: ...\nraise RuntimeError", "contracts/my-tools.py")
    for _ in range(2):
        with pytest.raises(ConfigError, match="RuntimeError"):
            load(project.write("", TOP).config)


def test_an_import_that_could_mean_another_versions_module_does_not_load(project):
    for major in "12":
        declare(
            project,
            f'import sayso, logic\n@sayso.contract(version="{major}.0.0")\ndef f() -> None: ...',
            f"v{major}/tools.py",
        )
        declare(project, "", f"v{major}/logic.py")
    with pytest.raises(ConfigError, match=r"tools\.py:1: this could import either of v1/logic\.py and v2/logic\.py"):
        load(project.write("", 'contracts = ["v*/tools.py"]').config)


def test_a_late_import_runs_the_code_that_the_hash_names(project):
    declare(project, "N = 1", "late.py")
    declare(project, "def other(): pass", "unrelated.py")
    handlers(project, "def say(tenant):\n    import late\n    return {'n': late.N}")
    contract(project, "say", 'bind = { tenant = "subject.tenant" }', output='{ n = "integer" }', python="say")
    contract(project, "other", 'handler = { python = "unrelated:other" }')
    client = serve(project).client(headers=subject("a"))
    good = project.config.read_text()
    declare(project, "N = 2", "late.py")
    project.config.write_text(good + rule("bad", "deny", "args.nope > 1", "say"))
    until(lambda: project.status["reload_failed"])
    first = client.post("say")
    project.config.write_text(good)
    assert project.cli("reload").exit_code == 0
    second = client.post("say")
    hashes = [logged(project, reply)["handler_hash"] for reply in (first, second)]
    assert (first.json, second.json, len(set(hashes))) == ({"n": 1}, {"n": 2}, 2)
    (row,) = project.sql("SELECT text FROM documents WHERE hash = ?", hashes[0])
    assert json.loads(row["text"])["files"].keys() == {"handlers.py", "late.py"}
