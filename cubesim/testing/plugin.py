"""`pytest --cubesim=CHIP`. Without that option, this plugin does nothing."""

import os
from typing import TYPE_CHECKING, Any

import pytest

from cubesim.errors import CubeSimError

if TYPE_CHECKING:
    from cubesim.testing.session import Session


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cubesim")
    group.addoption("--cubesim", metavar="CHIP", help="run torch_npu and Triton code on a simulated 910b or 950")
    group.addoption(
        "--cubesim-masked-loads",
        choices=("garbage", "zero"),
        default="garbage",
        help="what a Triton load without `other` gives in masked lanes",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import torch_npu."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """A plugin that a conftest.py names comes too late for the hook above."""
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    if options.cubesim is None or config.pluginmanager.has_plugin("cubesim-summary"):
        return
    from cubesim.testing.session import Session

    try:
        session = Session(options.cubesim, options.cubesim_masked_loads)
    except CubeSimError as error:
        took_a_test = options.cubesim.partition("::")[0].endswith(".py") or os.path.isdir(options.cubesim)
        reason = "name a chip before the tests, as in --cubesim=910b" if took_a_test else error
        raise pytest.UsageError(f"--cubesim: {reason}") from None
    config.add_cleanup(session.close)
    config.pluginmanager.register(_Summary(session), "cubesim-summary")


class _Summary:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._of_workers: list[dict[str, int]] = []

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        getattr(session.config, "workeroutput", {})["cubesim"] = self._session.tally()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's hook. A worker that crashed has no output."""
        self._of_workers.append(getattr(node, "workeroutput", {}).get("cubesim", {}))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(self._session.summary(*self._of_workers))
