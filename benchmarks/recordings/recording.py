"""What a recording is, and where its data comes from."""

import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cubesim import Chip, get_chip

DEFAULT = "cubesim"


@dataclass(frozen=True)
class Recording:
    measure: str  # what the figures are
    device: Any  # the device's own figures
    models: Mapping[str, Callable[[], Any]]  # each gives the same figures; the first is DEFAULT


class NoDataError(Exception):
    """The recording needs other people's files, which were not given."""


@dataclass(frozen=True)
class Sources:
    clones: Path | None = None  # holds a clone of each repository as OWNER/NAME
    vectors: Path | None = None  # holds extracts

    def has(self, repository: str) -> bool:
        return self.clones is not None and (self.clones / repository).is_dir()

    def read(self, repository: str, name: str, dtype: str) -> np.ndarray:
        """A raw file, by any name that git has for it."""
        if not self.has(repository):
            raise NoDataError(f"it needs a clone of github.com/{repository}")
        command = ["git", "-C", os.fspath(self.clones / repository), "cat-file", "blob", name]
        return np.frombuffer(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout, dtype)

    def extract(self, name: str, repository: str) -> dict[str, np.ndarray]:
        if self.vectors is None:
            raise NoDataError(f"it needs a clone of github.com/{repository}, or CUBESIM_VECTORS")
        with np.load(self.vectors / "recordings" / f"{name}.npz") as arrays:
            return dict(arrays)


def by_adder(figures: Callable[[Chip], Any], chip: str, *rivals: Any) -> dict[str, Callable[[], Any]]:
    """The models of a recording: the chip as it is, then with each rival accumulation model."""
    chips = {DEFAULT: get_chip(chip)} | {str(rival): get_chip(chip, accumulation=rival) for rival in rivals}
    return {name: partial(figures, each) for name, each in chips.items()}


def differing(result: np.ndarray, device: np.ndarray) -> int:
    """NaN marks a value that was not published."""
    bits = f"u{device.itemsize}"
    return int(np.count_nonzero((result.view(bits) != device.view(bits)) & ~np.isnan(device)))
