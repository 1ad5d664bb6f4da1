"""What an output is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..results import Result
from .trends import Trend


@dataclass(frozen=True)
class Contents:
    """`results` are the current ones. `earlier` and `trends` come from merging files of several commits."""

    results: Sequence[Result]
    notices: Sequence[str] = ()
    earlier: Sequence[Result] = ()
    trends: Sequence[Trend] = ()
