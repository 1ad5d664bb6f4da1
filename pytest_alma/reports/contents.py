"""What an output is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..gate.trends import Trend, clauses
from ..results import Result
from . import findings, wording


@dataclass(frozen=True)
class Contents:
    """`results` are the current ones. `earlier` and `trends` come from merging files of several commits.

    `lost` says of each benchmark that the gate lost, by node id, whether that is accepted.
    """

    results: Sequence[Result]
    notices: Sequence[str] = ()
    earlier: Sequence[Result] = ()
    trends: Sequence[Trend] = ()
    run_failed: bool = False
    interrupted: bool = False
    lost: Mapping[str, bool] = field(default_factory=dict)

    @property
    def is_red(self) -> bool:
        return self.run_failed or self._has_failures or any(trend.drop for trend in self.trends)

    @property
    def headline(self) -> str:
        """A run can fail although no benchmark did: when the gate compared nothing, say."""
        counts = wording.outcome_counts(self.results)
        failed = ["the run failed"] if self.run_failed and not self._has_failures else []
        run = [counts, *failed, *findings.losses(self.lost), *findings.clauses(self.results)]
        history = clauses(self.trends)
        # A count of passes must not stand in front of a drop.
        return "; ".join([*run, *history] if self.run_failed or self._has_failures else [*history, *run])

    @property
    def _has_failures(self) -> bool:
        return any(result.status in ("failed", "error") for result in self.results)
