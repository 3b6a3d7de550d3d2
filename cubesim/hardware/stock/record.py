"""What the records of all kernel families share."""

from dataclasses import dataclass, field, fields

from cubesim.hardware.evidence import Claim, Support


@dataclass(frozen=True, kw_only=True)
class StockKernels:
    """A family of stock kernels on one chip. Every field is hashable, and has its evidence in `support`."""

    support: tuple[Support, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        parameters = {each.name for each in fields(self)} - {"support"}
        if unmatched := parameters ^ {each.parameter for each in self.support}:
            raise TypeError(f"{type(self).__name__} needs one Support for each field; see {sorted(unmatched)}")

    def claim(self, parameter: str) -> Claim:
        """A field's value with its evidence."""
        return next(each for each in self.support if each.parameter == parameter).claim(self)
