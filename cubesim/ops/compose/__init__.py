"""A user's function of cubesim operators, as an operator.

The function runs once on `traced` arrays and `tensors`, with its `surroundings` traced too, and the `recorder` writes
its calls on a `tape`. A `replay` of that tape gives the float64 reference, and `variants` replays it with some steps
changed.
"""

from cubesim.ops.compose.composition import Composition, as_operator, operator

__all__ = ["Composition", "as_operator", "operator"]
