import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.harness")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "shared_project" in item.fixturenames:  # These go to one worker, which starts their broker once.
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    if not config.getoption("--slow"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def scratch_environment(tmp_path_factory):
    """No test sees the user's own config, state or tracing settings."""
    folder = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OTEL_", "SAYSO_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        yield


@pytest.fixture
def project(tmp_path):
    from tests.harness import Project

    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """One broker for a whole module, whose tests must not disturb each other."""
    from tests.harness import Project

    project = Project(tmp_path_factory.mktemp("shared"))
    yield project
    project.close()
