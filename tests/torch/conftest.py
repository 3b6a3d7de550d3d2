import warnings

import pytest


@pytest.fixture(autouse=True)
def seeded_and_strict():
    pytest.importorskip("torch").manual_seed(0)
    with warnings.catch_warnings(action="error"):
        yield
