"""Find the fewest layers that have to stay in float, with few trials and within the time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ....results import units
from ....system import clock
from ..graphs import Runner

# The rest is for loading the model, the output check and the timing.
_SHARE_OF_THE_TIME = 0.8
# Writing the chosen model and the last run of the metric each take about as long as a trial.
_TRIALS_KEPT_BACK = 2
_GROWTH = 3


class Quantization(Protocol):
    """One way to quantise a model. Layers go by their position in `layers`, which is the same in every draft."""

    layers: Sequence[str]

    def runner(self, in_float: Collection[int]) -> Runner: ...

    def write(self, in_float: Collection[int], path: Path) -> None: ...


@dataclass(frozen=True)
class Verdict:
    """`shortfall` orders the trials that missed: less is nearer to the limit. `text` gives the figure."""

    passed: bool
    shortfall: tuple[float, ...]
    text: str


class Target(Protocol):
    """`name` completes "to meet"."""

    name: str
    advice: str

    def harm(self, candidate: Runner) -> float:
        """A quick figure from calibration data alone, in which the layers' parts add up."""

    def verdict(self, candidate: Runner) -> Verdict: ...


@dataclass(frozen=True)
class Choice:
    draft: Quantization
    in_float: Sequence[int]
    notes: list[str]


class Search:
    def __init__(self, target: Target, seconds: float) -> None:
        self._target = target
        self._end = clock.now() + _SHARE_OF_THE_TIME * seconds
        self._trial_seconds = 0.0
        self._verdicts: dict[int, Verdict] = {}
        self._cut_short = False

    def run(self, makers: Sequence[Callable[[], Quantization]]) -> Choice:
        """The later drafts are made only if the first one misses."""
        start = clock.now()
        draft = makers[0]()
        seconds = clock.now() - start
        if not self._passes(draft, []) and makers[1:]:
            draft = self._most_exact(draft, makers[1:], seconds)
        order = [] if self._verdicts[0].passed else self._bisected(draft)
        met = [count for count, verdict in self._verdicts.items() if verdict.passed]
        count = min(met) if met else min(sorted(self._verdicts), key=lambda count: self._verdicts[count].shortfall)
        return Choice(draft, order[:count], self._notes(draft, order[:count]))

    def _most_exact(
        self, first: Quantization, makers: Sequence[Callable[[], Quantization]], seconds_each: float
    ) -> Quantization:
        best, least = first, None
        for make in makers:
            # Returning layers to float is the surer way, so most of the time is kept for that.
            if self._spare() < 3 * (seconds_each + self._trial_seconds):
                self._cut_short = True
                break
            least = self._target.harm(first.runner([])) if least is None else least
            other = make()
            if (harm := self._target.harm(other.runner([]))) < least:
                best, least = other, harm
        if best is not first:
            self._passes(best, [])
        return best

    def _bisected(self, draft: Quantization) -> list[int]:
        """Try ever more of the worst layers in float, then halve the gap. Returns the layers, worst first."""
        most = len(draft.layers) - 1
        order = self._ranked(draft) if most and self._has_time() else []
        missed, met = 0, None
        while missed < (most if met is None else met - 1):
            if not self._has_time():
                return order
            count = min(max(1, _GROWTH * missed), most) if met is None else (missed + met) // 2
            if self._passes(draft, order[:count]):
                met = count
            else:
                missed = count
        return order

    def _ranked(self, draft: Quantization) -> list[int]:
        """By the harm of each layer alone in int8, or of a few neighbours if time is short."""
        every, end = range(len(draft.layers)), clock.now() + self._spare() / 2
        harms: list[float] = []
        size = 1
        while len(harms) < len(every):
            start, chosen = clock.now(), every[len(harms) : len(harms) + size]
            harms += [self._target.harm(draft.runner(set(every) - set(chosen))) / len(chosen)] * len(chosen)
            self._cut_short |= len(chosen) > 1
            seconds = max(clock.now() - start, 1e-9)
            size = max(1, math.ceil((len(every) - len(harms)) * seconds / max(end - clock.now(), seconds)))
        return sorted(every, key=lambda layer: -harms[layer])

    def _passes(self, draft: Quantization, in_float: Sequence[int]) -> bool:
        start = clock.now()
        verdict = self._verdicts[len(in_float)] = self._target.verdict(draft.runner(in_float))
        self._trial_seconds = max(self._trial_seconds, clock.now() - start)
        return verdict.passed

    def _spare(self) -> float:
        return self._end - clock.now() - _TRIALS_KEPT_BACK * self._trial_seconds

    def _has_time(self) -> bool:
        enough = self._spare() > self._trial_seconds
        self._cut_short |= not enough
        return enough

    def _notes(self, draft: Quantization, in_float: Sequence[int]) -> list[str]:
        notes, verdict = [], self._verdicts[len(in_float)]
        if in_float:
            names = ", ".join(draft.layers[layer] for layer in in_float)
            aim = f" to meet {self._target.name}" if verdict.passed else ""
            notes.append(f"left {len(in_float)} of {len(draft.layers)} layers in float{aim}, the worst first: {names}")
        if not verdict.passed and (last := self._verdicts.get(len(draft.layers) - 1)):
            notes.append(
                f"tuning cannot meet {self._target.name}: with only 1 of {units.counted(len(draft.layers), 'layer')}"
                f" in int8, {last.text}. This is the best model that it tried. {self._target.advice}"
            )
        elif not verdict.passed:
            notes.append(
                f"tuning ran out of time before it met {self._target.name}. This is the best model so far, where"
                f" {verdict.text}; raise timeout"
            )
        elif self._cut_short and in_float:
            notes.append("tuning ran short of time, so fewer layers in float may do; raise timeout")
        return notes
