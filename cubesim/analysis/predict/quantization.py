"""What quantising to MX costs."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from cubesim.analysis.predict.budget import Range, range_section
from cubesim.formats.arguments import shape_text
from cubesim.formats.convert import widen
from cubesim.formats.mx import MXArray
from cubesim.ops.results import scale_of_each
from cubesim.report.display import Heading, Printable, Section
from cubesim.report.metrics import error_table, measure
from cubesim.report.plots import plot_errors


class Quantization(Printable):
    """The prediction for `mx_quantize`. ULPs are those of the input's dtype."""

    def __init__(self, x: np.ndarray, output: MXArray, parts: dict[str, Any] | None = None) -> None:
        self._dtype, self.parts = x.dtype, parts or {}
        self.output, self.reference = output, np.array(widen(x))
        self.metrics = measure(output.dequantize("float64"), self.reference, x.dtype)

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        """The elements that are clipped, underflow or are subnormal under their block's scale."""
        scaled = self.reference / scale_of_each(self.output)
        return (Range.of("elements", self.output.format, measure(self.output.elements, scaled)),)

    @property
    def title(self) -> str:
        return f"{shape_text(self.output.shape)} {self._dtype} as MX {self.output.format}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        return plot_errors(
            self.output.dequantize("float64"), self.reference, path, title=self.title, format=self._dtype
        )

    def sections(self) -> Iterator[Section]:
        yield Heading(self.title)
        yield error_table({"": self.metrics})
        yield range_section(self.ranges)

    def to_dict(self) -> dict[str, Any]:
        return {
            "operator": "mx_quantize",
            "shape": list(self.output.shape),
            "dtype": self.output.format.name,
            "metrics": self.metrics.to_dict(),
            "ranges": [row._asdict() for row in self.ranges],
        }
