"""K schedules, for the `schedule=` argument of the matrix operators."""

from cubesim.engine.dynamic_schedule import Dynamic, get_schedule
from cubesim.engine.schedules import (
    Plain,
    Region,
    Schedule,
    Shuffled,
    Slices,
    SlicesOverCores,
    SplitK,
    StreamK,
    Subtotal,
)

__all__ = [
    "Dynamic",
    "Plain",
    "Region",
    "Schedule",
    "Shuffled",
    "Slices",
    "SlicesOverCores",
    "SplitK",
    "StreamK",
    "Subtotal",
    "get_schedule",
]
