"""Fuzz a kernel against cubesim: hypothesis `strategies` for problems, and `assert_matches` to judge the results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubesim.testing.assertions import Mismatch, assert_matches

__all__ = ["Mismatch", "assert_matches"]


def __getattr__(name: str) -> Any:
    # Only the strategies need hypothesis, and every pytest run imports the plugin.
    if name == "strategies":
        return import_module(f"{__name__}.strategies")
    if name in __all__:
        return getattr(import_module(f"{__name__}.assertions"), name)
    raise AttributeError(name)
