"""The policy of `AUTO`: how much time each candidate gets, and which one wins. It measures nothing itself.

Candidates are first screened, briefly and one after the other. The best is then confirmed by a full measurement, so
that its figure is not the luckiest of many. If it fails there, the next one is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import median
from typing import Protocol

from ..conversions.step import TOLERANCES
from ..results import Result, Tried, cautions, units
from . import ranking
from .candidates import EAGER, Candidate

# The share of the budget that a candidate may take, unless the others show that it needs more.
_SLICE = 1 / 3
_ROOM_FOR_ESTIMATE = 2
# Only confirming may use this share beyond the budget, since an estimate of its time can be too low.
_GRACE = 0.08
# A screening's interval is wide for lack of rounds, which does not make two conversions alike.
_WIDEST_TIE = math.log(1.1)
# Runtimes of one precision rarely differ by this factor, so a candidate of this cost is then not worth its time.
_OUT_OF_REACH, _COSTLY = 1.5, 4


@dataclass(frozen=True)
class Showing:
    """What one measurement showed. With an `objection`, the candidate cannot win.

    One that `broke` could not convert the model, or not rightly. `confirming` estimates the seconds that this takes.
    """

    result: Result | None = None
    objection: str | None = None
    broke: bool = False
    confirming: float = 0.0

    @property
    def speedup(self) -> float:
        return ranking.speedup_in_use(self.result) if self.result else 0.0


class Referee(Protocol):
    """Each measurement ends within its `seconds`."""

    def now(self) -> float:
        """The seconds of the budget that are spent."""

    def screen(self, candidate: Candidate, seconds: float, bar: float, most: float) -> Showing:
        """A candidate that is clearly below the speed-up of `bar` needs no closer look.

        One that has converted rightly in its seconds may take up to `most`, so that this work is not thrown away.
        """

    def confirm(self, candidate: Candidate, seconds: float) -> Showing: ...


class Contest:
    """If the model `has_parts`, a conversion that breaks on the whole of it gets a second try on those."""

    def __init__(
        self, candidates: Sequence[Candidate], eager: Showing, budget: float, referee: Referee, *, has_parts: bool
    ) -> None:
        self.interrupted = False
        self._waiting = list(candidates)
        self._shown = {EAGER: eager}
        self._seconds = {EAGER: referee.now()}
        self._untried: dict[Candidate, str] = {}
        self._budget, self._referee, self._has_parts = budget, referee, has_parts
        self._current = EAGER.name

    def winner(self) -> Candidate:
        """`EAGER` also if it misses a limit and so do all others. A second Ctrl-C is let through."""
        self._until_interrupted(self._screen_all)
        self._untried |= {one: one.obstacle or "the search was interrupted" for one in self._waiting}
        while (found := self._until_interrupted(self._confirm_best)) is None:
            pass
        return found

    def status(self, phase: str) -> str:
        """For the progress line."""
        best = next(iter(self._in_order()), EAGER)
        so_far = "" if best is EAGER else f"; best so far {best.name} at {units.ratio(self._shown[best].speedup)}"
        return f"{self._current}, {phase}{so_far}"

    def trials(self, winner: Candidate) -> tuple[Tried, ...]:
        """The winner, the others from the fastest down, and those that were not tried."""
        tried = sorted(self._shown, key=lambda one: (one != winner, -self._shown[one].speedup))
        untried = (Tried(one.name, reason=why, by_parts=one.by_parts) for one, why in self._untried.items())
        return *(self._tried(one, winner) for one in tried), *untried

    def _until_interrupted(self, work: Callable[[], Candidate | None]) -> Candidate | None:
        try:
            return work()
        except KeyboardInterrupt as interruption:
            # One with words stands for SIGTERM, after which there are only seconds left.
            if self.interrupted or interruption.args:
                raise
            self.interrupted = True
            return None

    def _screen_all(self) -> None:
        while self._waiting:
            candidate = self._waiting[0]
            seconds = self._slice(candidate)
            if why := self._why_not(candidate, seconds):
                self._untried[candidate] = why
            else:
                number, ahead = len(self._shown), sum(not (one.obstacle or one.instead_of) for one in self._waiting[1:])
                self._current = f"{candidate.name} ({number} of {number + ahead})"
                bar = max((self._shown[one].speedup for one in self._in_order()), default=0.0)
                start = self._referee.now()
                self._shown[candidate] = self._referee.screen(candidate, seconds, bar, min(self._left(), 1.5 * seconds))
                self._seconds[candidate] = self._referee.now() - start
                self._retry_by_parts(candidate)
            del self._waiting[0]

    def _why_not(self, candidate: Candidate, seconds: float) -> str | None:
        first = next((shown for one, shown in self._shown.items() if one.name == candidate.instead_of), None)
        if candidate.instead_of and not (first and first.broke):
            return candidate.obstacle or f"it is only for models that {candidate.instead_of} fails on"
        if candidate.obstacle:
            return candidate.obstacle
        if leader := self._out_of_reach(candidate):
            return f"it takes long to build, and those of its precision are far behind {leader.name}"
        return "too little of search_time was left" if seconds <= self._expected(candidate) else None

    def _out_of_reach(self, candidate: Candidate) -> Candidate | None:
        """The leader, if it is so far ahead of several lossless runtimes that no compiler will make up for that."""
        leader = next(iter(self._in_order()), EAGER)
        peers = [shown.speedup for one, shown in self._shown.items() if one.is_lossless and one is not EAGER]
        if candidate.cost < _COSTLY or not candidate.is_lossless or sum(map(bool, peers)) < 2:
            return None
        return leader if self._shown[leader].speedup > _OUT_OF_REACH * max(1, *peers) else None

    def _retry_by_parts(self, candidate: Candidate) -> None:
        """A plain export that fails would fail again for all that start from it, so those go by parts at once."""
        if not (self._has_parts and self._shown[candidate].broke and candidate.export) or candidate.by_parts:
            return
        # Where rounding broke it, leaving some modules out rarely helps, so all others go first.
        self._waiting.insert(1 if candidate.is_lossless else len(self._waiting), replace(candidate, by_parts=True))
        if candidate.is_lossless:
            self._waiting[2:] = [
                replace(one, by_parts=True) if one.export == candidate.export else one for one in self._waiting[2:]
            ]

    def _left(self) -> float:
        """Enough stays to confirm this one, or the best so far and, as rounding may fail it then, the most exact."""
        order = list(takewhile(lambda one: one is not EAGER, self._in_order()))
        finalists = {*order[:1], *sorted(order, key=self._inexactness)[:1]}
        # Confirming eager saves no file, so any other that is as fast tells more.
        others = [shown.confirming for one, shown in self._shown.items() if one is not EAGER and shown.speedup >= 1]
        for_this = min(others, default=self._shown[EAGER].confirming)
        reserve = max(for_this, sum(self._shown[one].confirming for one in finalists))
        return self._budget - self._referee.now() - reserve

    def _slice(self, candidate: Candidate) -> float:
        left = self._left()
        is_last = all(one.obstacle or one.instead_of for one in self._waiting[1:])
        return (
            left if is_last else min(left, max(_SLICE * self._budget, _ROOM_FOR_ESTIMATE * self._expected(candidate)))
        )

    def _expected(self, candidate: Candidate) -> float:
        """From those that were timed, since a failure says nothing of the others. A shared export saves about half."""
        timed = [one for one in self._seconds if one is not EAGER and self._shown[one].speedup]
        paces = [self._seconds[one] / one.cost for one in timed]
        has_export = candidate.export and any(one.export == candidate.export for one in timed)
        return candidate.cost * (0.5 if has_export else 1) * median(paces) if paces else 0.0

    def _confirm_best(self) -> Candidate:
        # Eager's first measurement is too brief to fail the item by itself.
        for candidate in dict.fromkeys([*self._in_order(), EAGER]):
            screened, start = self._shown[candidate], self._referee.now()
            seconds = (1 + _GRACE) * self._budget - start
            if self.interrupted and candidate is not EAGER:  # perhaps late in confirming it, which then starts anew
                seconds = max(seconds, _ROOM_FOR_ESTIMATE * screened.confirming)
            if seconds <= screened.confirming / 2:
                if candidate is EAGER:
                    break
                self._shown[candidate] = replace(screened, objection="too little of search_time was left to confirm it")
                continue
            self._current = f"confirming {candidate.name}"
            confirmed = self._referee.confirm(candidate, seconds)
            self._seconds[candidate] = self._seconds.get(candidate, 0) + self._referee.now() - start
            objection = confirmed.objection or self._no_gain(candidate, confirmed)
            result = confirmed.result if confirmed.speedup else screened.result
            self._shown[candidate] = Showing(result, objection and f"measured afresh, {objection}")
            if not objection:
                return candidate
        return EAGER

    def _no_gain(self, candidate: Candidate, confirmed: Showing) -> str | None:
        """Where eager misses a limit, a conversion that meets it need not be faster."""
        if candidate is EAGER or self._shown[EAGER].objection or (confirmed.result and ranking.gains(confirmed.result)):
            return None
        return "it is not clearly faster than eager"

    def _in_order(self) -> list[Candidate]:
        """Those that can still win. Of the fastest and its ties, the most exact comes first."""
        left = sorted((one for one, shown in self._shown.items() if not shown.objection), key=self._slowness)
        order = []
        while left:
            order.append(min((one for one in left if self._are_tied(left[0], one)), key=self._inexactness))
            left.remove(order[-1])
        return order

    def _slowness(self, candidate: Candidate) -> float:
        return -self._shown[candidate].speedup

    def _inexactness(self, candidate: Candidate) -> float:
        """Among errors that are only float32's rounding, none is better than another."""
        result = self._shown[candidate].result
        error = result.output_error if result and result.output_error is not None else math.inf
        return 0.0 if candidate is EAGER else max(error, TOLERANCES["fp32"])

    def _are_tied(self, one: Candidate, other: Candidate) -> bool:
        ours, theirs = self._shown[one], self._shown[other]
        reach = sum(ranking.speedup_reach(shown.result) for shown in (ours, theirs) if shown.result)
        return abs(math.log(ours.speedup / theirs.speedup)) <= min(reach + ranking.PROCESS_BIAS, _WIDEST_TIE)

    def _tried(self, candidate: Candidate, winner: Candidate) -> Tried:
        result, reason = self._shown[candidate].result, self._why_it_lost(candidate, winner)
        tried = Tried(candidate.name, seconds=self._seconds.get(candidate, 0.0), by_parts=candidate.by_parts)
        figures = ("speedup", "output_error", "metric", "token_agreement") if result else ()
        return replace(tried, reason=reason, **{name: getattr(result, name) for name in figures})

    def _why_it_lost(self, candidate: Candidate, winner: Candidate) -> str | None:
        shown = self._shown[candidate]
        if candidate == winner or shown.objection:
            return None if candidate == winner else shown.objection
        if shown.result and cautions.of_kind(shown.result.cautions, cautions.SLOWER_IN_USE):
            return "the model's own generation_config makes it several times slower than was timed"
        if self._are_tied(candidate, winner):
            more_exact = self._inexactness(winner) < self._inexactness(candidate)
            return f"it is tied with {winner.name}{', which is more exact' * more_exact}"
        is_slower = shown.speedup < self._shown[winner].speedup
        return f"it is slower than {winner.name}" if is_slower else f"it was behind {winner.name} in the screening"
