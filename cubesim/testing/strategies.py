"""Hypothesis strategies for arrays, and for legal problems whose shapes straddle tile edges.

An array costs a few draws whatever its size: a kind, a seed and some planted boundary values. Failures shrink
towards small shapes, arrays of ones and default options.
"""

from importlib.util import find_spec

from cubesim.errors import CubeSimError

if find_spec("hypothesis") is None:
    raise CubeSimError("cubesim.testing.strategies needs hypothesis: pip install hypothesis")

from cubesim.testing.attention_strategies import attention_problems
from cubesim.testing.cube_strategies import conv_problems, matmul_problems, mx_problems, sparse_problems
from cubesim.testing.drawing import Problem, arrays, extents
from cubesim.testing.matmul_strategies import addmm_problems, grouped_problems, linear_problems, quant_problems
from cubesim.testing.vector_strategies import vector_problems

__all__ = [
    "Problem",
    "addmm_problems",
    "arrays",
    "attention_problems",
    "conv_problems",
    "extents",
    "grouped_problems",
    "linear_problems",
    "matmul_problems",
    "mx_problems",
    "quant_problems",
    "sparse_problems",
    "vector_problems",
]
