"""A new process that runs one small convolution, against one that imports torch."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, race

FIRST_CALL = (
    "import numpy as np, cubesim; cubesim.conv2d(np.ones((1, 8, 9, 9)), np.ones((8, 8, 3, 3)), cube_math_type=3)"
)


def python(code: str, **environment: str) -> None:
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


def with_cold_cache() -> None:
    with tempfile.TemporaryDirectory() as cache:
        python(FIRST_CALL, CUBESIM_CACHE_DIR=cache)


def rows() -> Iterator[Row]:
    peer = partial(python, "import torch")
    yield race("import and one `conv2d`, warm cache", partial(python, FIRST_CALL), "`import torch`", peer, 1)
    yield race("import and one `conv2d`, cold cache", with_cold_cache, "`import torch`", peer, 0.25)
