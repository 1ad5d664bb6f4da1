"""Whether a pipeline only magnifies the rounding of sound float32 parts, as a codebook does at a near tie."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..checking.outputs.reference import Reference
from ..conversions.step import TOLERANCES
from ..jobs.calls import Call
from . import stand_ins
from .recording import Site

# A pipeline that makes more than this of float32's rounding has no steady answer to hold a conversion to.
MOST_ERROR = TOLERANCES["fp16"]


class Shadows:
    """Stand-ins that run both the module and its part, and pass on the part's values.

    `wrong` gathers the sites whose part was beyond float32's tolerance in some call. If there is none, and the whole
    call answers as it does with the parts alone, then nothing but their rounding has moved its outputs.
    """

    def __init__(self, parts: Iterable[tuple[Site, Callable[..., Any]]]) -> None:
        self.wrong: dict[Site, str] = {}
        self.stand_ins = [(site, partial(self._call, site, part, site.function)) for site, part in parts]

    def _call(
        self, site: Site, part: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if mismatch := Reference(original, [Call(args, kwargs)]).check(part, TOLERANCES["fp32"]).mismatch:
            self.wrong[site] = mismatch
        return stand_ins.answered_by(part, original, *args, **kwargs)
