import pytest

from sayso_policies.effects import effect_of, effect_of_name


@pytest.mark.parametrize(
    ("effect", "names"),
    [
        ("read", "read_file git_status getUser list-issues get_commit get_workflow_run list_deleted_items HTTPGet"),
        ("read", "search_and_list get_refund web_search git_log list_all"),
        ("unknown", "deploy_preview toggle_status empty_list log_work log_out rotate_log increment_count toggle_read"),
        ("write", "create_issue refund_order get_or_create_user search_and_replace status_update list_add git_commit"),
        ("destructive", "delete_file git_reset dropTable get_and_delete purge-cache rm"),
        (
            "unknown",
            "Bash run_query execute_sql query frobnicate get_and_run find_and_quarantine quarantine_and_list _",
        ),
    ],
)
def test_a_name_tells_an_effect(effect, names):
    assert {name: effect_of_name(name) for name in names.split()} == dict.fromkeys(names.split(), effect)


@pytest.mark.parametrize(
    ("name", "annotations", "expected"),
    [
        ("frob", {"readOnlyHint": True}, ("read", "annotations")),
        ("frob", {"readOnlyHint": False, "destructiveHint": False}, ("write", "annotations")),
        ("write_file", {"destructiveHint": True}, ("destructive", "annotations")),
        ("delete_all", {"readOnlyHint": True}, ("destructive", "name")),
        ("delete_all", {"destructiveHint": False}, ("destructive", "name")),
        ("get_thing", {"readOnlyHint": False}, ("unknown", "annotations")),
        ("frob", {"readOnlyHint": "true"}, ("unknown", "name")),
        ("get_thing", {"title": "Thing"}, ("read", "name")),
    ],
)
def test_annotations_outrank_a_name_unless_it_is_destructive(name, annotations, expected):
    assert effect_of(name, annotations) == expected


def test_a_servers_own_name_in_front_is_passed_over():
    assert [effect_of_name("slack_list_channels", server) for server in ("slack", "chat")] == ["read", "unknown"]
    assert effect_of_name("run_status", "run") == "unknown"
