"""What an output is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..results import Result
from . import findings, trend_wording, wording
from .trends import Trend


@dataclass(frozen=True)
class Contents:
    """`results` are the current ones. `earlier` and `trends` come from merging files of several commits."""

    results: Sequence[Result]
    notices: Sequence[str] = ()
    earlier: Sequence[Result] = ()
    trends: Sequence[Trend] = ()
    run_failed: bool = False
    interrupted: bool = False

    @property
    def is_red(self) -> bool:
        return self.run_failed or self._has_failures or any(trend.drop for trend in self.trends)

    @property
    def headline(self) -> str:
        """A run can fail although no benchmark did: when the gate compared nothing, say."""
        counts = wording.outcome_counts(self.results)
        failed = ["the run failed"] if self.run_failed and not self._has_failures else []
        run, history = [counts, *failed, *findings.clauses(self.results)], trend_wording.clauses(self.trends)
        # A count of passes must not stand in front of a drop.
        return "; ".join([*run, *history] if self.run_failed or self._has_failures else [*history, *run])

    @property
    def _has_failures(self) -> bool:
        return any(result.status in ("failed", "error") for result in self.results)
