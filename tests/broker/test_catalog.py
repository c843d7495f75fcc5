import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso.catalog import Catalog, exposed_names
from sayso.config.load import load
from tests.harness import rule, scripted

PREFIXES = {"a": "a_", "b": "", "c": "", "a_b": "a_b_"}
names = st.tuples(st.sampled_from(list(PREFIXES)), st.text("ab_.:é", min_size=1, max_size=4) | st.just("x" * 60))


@given(st.lists(names.map(".".join), unique=True, max_size=30))
def test_exposed_names_are_distinct_acceptable_and_free_of_order(names):
    exposed = exposed_names(names, PREFIXES)
    assert len(set(exposed.values())) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,45}", name) for name in exposed.values())
    assert exposed_names(reversed(names), PREFIXES) == exposed


def test_a_name_changes_only_when_it_must():
    assert exposed_names(["a.search", "b.search", "c.search", "b.own", "b.x:y"], PREFIXES) == {
        "a.search": "a_search",
        "b.search": "b_search",
        "c.search": "c_search",
        "b.own": "own",
        "b.x:y": "x_y",
    }


@pytest.mark.parametrize("order", [1, -1])
def test_the_narrowest_tools_entry_gives_the_effect_and_all_give_labels(tmp_path, order):
    entries = {"tracker.*": "write", "tracker.get_*": "read", "*.*_purge": "destructive", "tracker.get_odd": "unknown"}
    tables = [f'[tools."{key}"]\neffect = "{effect}"\nlabels = ["{effect}"]\n' for key, effect in entries.items()]
    (tmp_path / "c.toml").write_text("".join(tables[::order]))
    catalog = Catalog(load(tmp_path / "c.toml"), {})
    effects = [catalog.describe(f"tracker.{name}").effect for name in ("frob", "get_x", "get_odd", "get_purge")]
    assert effects == ["write", "read", "unknown", "destructive"]
    assert catalog.describe("tracker.get_x").labels == ("read", "write")


@pytest.mark.parametrize(
    ("tool", "when", "problem"),
    [
        ("prompt:s", "args.name == 's_review'", 'without "s_"'),
        ("prompt:s", "args.name == 'review'", None),
        ("sampling:s", "args.max_tokens > 5", 'did you mean "maxTokens"'),
        ("sampling:s", "args.maxTokens > 5", None),
    ],
)
def test_rules_on_prompts_and_sampling_are_checked(tmp_path, tool, when, problem):
    (file := tmp_path / "sayso.toml").write_text(scripted() + rule("r", "deny", when, tool))
    texts = [found.text for found in Catalog(load(file), {"s": {}}).problems]
    assert [problem in text for text in texts] == [True] * bool(problem)
