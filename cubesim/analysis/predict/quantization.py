"""What quantising to MX costs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from cubesim.analysis.compare.comparison import error_table
from cubesim.analysis.predict.budget import Range, range_section
from cubesim.formats.arguments import shape_text
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.report.display import Heading, Printable, Section
from cubesim.report.metrics import measure
from cubesim.report.plots import plot_errors


class Quantization(Printable):
    """The prediction for `mx_quantize`. ULPs are those of the input's dtype."""

    def __init__(self, x: np.ndarray, output: MXArray) -> None:
        self._dtype = x.dtype
        self.output, self.reference = output, np.array(widen(x))
        self.metrics = measure(output.dequantize("float64"), self.reference, x.dtype)

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        """The elements that are clipped, underflow or are subnormal under their block's scale."""
        ones = np.broadcast_to(cast(1.0, self.output.format), self.output.shape)
        scales = replace(self.output, elements=ones).dequantize("float64")
        return (Range.of("elements", self.output.format, measure(self.output.elements, self.reference / scales)),)

    @property
    def title(self) -> str:
        return f"{shape_text(self.output.shape)} {self._dtype} as MX {self.output.format}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        return plot_errors(
            self.output.dequantize("float64"), self.reference, path, title=self.title, format=self._dtype
        )

    def sections(self) -> Iterator[Section]:
        yield Heading(self.title)
        yield error_table(self.metrics)
        yield range_section(self.ranges)

    def to_dict(self) -> dict[str, Any]:
        return {
            "operator": "mx_quantize",
            "shape": list(self.output.shape),
            "dtype": self.output.format.name,
            "metrics": self.metrics.to_dict(),
            "ranges": [row._asdict() for row in self.ranges],
        }
