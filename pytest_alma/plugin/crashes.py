"""A result for the item that an xdist worker was running when it died."""

from __future__ import annotations

import re

from ..conversions import selectors
from ..errors import UsageError
from ..results import Result, Source

# The controller collects nothing, so all it knows of the item is its id. loadgroup appends `@group`.
_BENCHMARK_ID = re.compile(
    r"(?P<nodeid>(?P<function>.*?::[^\[]*)\[(?:(?P<parameters>.*?)-)??"
    r"(?:bs(?:(?P<batch_size>\d+)|auto)-)?(?:callers(?P<callers>\d+)-)?(?:rate(?:[\d.e+-]+|auto)-)?"
    r"(?:ranks(?P<processes>\d+)-)?(?P<conversion>[A-Z0-9_+]+)\])(?:@[^\]]*)?",
    re.DOTALL,
)


def lost_result(nodeid: str, worker: str, source: Source) -> Result | None:
    """None if the id does not end in a conversion's name."""
    found = _BENCHMARK_ID.fullmatch(nodeid)
    if not found or not _is_conversion(found["conversion"]):
        return None
    return Result(
        found["nodeid"],
        found["conversion"],
        "error",
        test=found["function"] + (f"[{found['parameters']}]" if found["parameters"] else ""),
        reason=f"the xdist worker {worker} died while it ran this item",
        batch_size=int(found["batch_size"]) if found["batch_size"] else None,
        callers=int(found["callers"]) if found["callers"] else None,
        processes=int(found["processes"]) if found["processes"] else None,
        source=source,
    )


def _is_conversion(name: str) -> bool:
    try:
        return selectors.parse(name).name == name
    except UsageError:
        return False
