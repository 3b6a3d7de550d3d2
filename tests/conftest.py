import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

collect_ignore = [] if find_spec("triton") else ["triton"]  # an extra that is too large for the usual set-up

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_common)
settings.register_profile("long", max_examples=1500, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def vectors():
    """The folder of outside test data."""
    folder = os.environ.get("CUBESIM_VECTORS")
    if not folder:
        pytest.skip("CUBESIM_VECTORS does not name the folder of vendor test vectors")
    return Path(folder)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CUBESIM_FORBID_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nCUBESIM_FORBID_SKIPS is set, and tests were skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
