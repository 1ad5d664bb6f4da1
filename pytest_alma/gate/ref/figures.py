"""The figures other than throughput, as pairs of processes show them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from ...errors import AlmaError, one_line
from ...jobs.job import Job
from ...measure.measurement import Measurement
from ...probes import Probe, of_figure
from ...probes.memory import MEMORY
from ...results import FigureChange, FigureOutcome, Interval, statistics
from ...results.figures import PROBED, time_per_call
from ...results.gated import GATED, decisions
from ...scenarios.generation.token_chunks import CHUNKS, FIRST_TOKENS
from ...session.judging import Measured
from .. import figures, metric
from ..outputs.examples import DRIFT, Drift
from ..reruns import Reruns
from . import verdicts
from .pairs import Incomparable, Pair, Pairs

_MEMORIES = ("peak_memory", "peak_device_memory")
_EXACT = ("model_size", "graph_breaks", "recompiles")
# The 99th percentile of fewer calls is little more than the slowest one.
_TAIL_CALLS = 200
# A figure that is within its limit after so many pairs will not turn out worse.
_HOPEFUL_PAIRS = 6
# A pair has too few calls that are longer than this to time their prompts well.
_LONG_CALL = 0.1
# A shared machine does not keep its speed for the length of two such calls.
_LONG_DECODING = 0.5
_PRECISIONS = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


class Earlier(NamedTuple):
    """`former` is what the ref's own version of the test packed, and `reruns` repeats the test that is compared."""

    former: Job
    reruns: Reruns


class OtherFigures:
    """Says what the next pair must measure, and decides each gated figure as soon as the pairs allow."""

    def __init__(self, measured: Measured, pairs: Pairs, items: int, earlier: Earlier | None = None) -> None:
        self._measured = measured
        self._items = items
        self._earlier = earlier
        self._pairs = pairs
        settings, phases = measured.experiment.settings, measured.result.phases
        # Either part can be so small a share of a call that throughput would hide its change.
        usual = {name: settings.max_regression for name, gated in GATED.items() if gated.phase in phases}
        self._limits = {**usual, **(settings.gate_on or {})}
        self._seen: list[Pair] = []
        self._found: dict[str, FigureChange | None] = {}
        noisy = [name for name in self._limits if GATED[name].noise != "none"]
        self.decisions = decisions(items, self._limits)
        self._open: dict[str, list[tuple[float, float]]] = {name: [] for name in noisy}
        if measured.experiment.conversion.is_eager and self._open.pop("conversion_time", None) is not None:
            self._found["conversion_time"] = figures.from_values(
                "conversion_time", None, None, self._limits["conversion_time"]
            )

    @property
    def undecided(self) -> bool:
        return bool(self._open)

    @property
    def has_slower_phase(self) -> bool:
        return any(found and found.outcome == "worse" for name, found in self._found.items() if GATED[name].phase)

    def settle_phases(self) -> None:
        """Decide them on the pairs that were taken so far."""
        for name in [name for name in self._open if GATED[name].phase]:
            self._found[name] = self._decided(name, self._open.pop(name), last=True)

    def is_open(self, *names: str) -> bool:
        return any(name in self._open for name in names)

    @property
    def need_fresh_builds(self) -> bool:
        return "conversion_time" in self._open

    @property
    def least_latencies(self) -> int:
        return _TAIL_CALLS if "p99" in self._open and not self.request_rate else 0

    @property
    def request_rate(self) -> float | None:
        """Both sides get the item's own. At a rate that each had searched for, each p99 would sit at the limit."""
        return self._measured.result.request_rate if "p99" in self._open else None

    def probes(self) -> list[Probe[Any]]:
        per_call = time_per_call(self._measured.result)
        has_few_prompts = "time_to_first_token" in self._open and per_call and per_call.p50 > _LONG_CALL
        timed: dict[Probe[Any], object] = {FIRST_TOKENS: has_few_prompts, CHUNKS: self._decodes_for_long()}
        timed |= {of_figure(name): name in (self._open if self._seen else self._limits) for name in PROBED}
        return [*self._untimed_probes(), *(probe for probe, wanted in timed.items() if wanted)]

    def _decodes_for_long(self) -> bool:
        """A pass in chunks has one caller, so it could not show what several do to each other."""
        result = self._measured.result
        per_call, prompt = time_per_call(result), result.phases.get("prompt")
        if not (per_call and prompt and "decoding" in result.phases) or self._measured.experiment.settings.callers > 1:
            return False
        return per_call.p50 - prompt.latency.p50 > _LONG_DECODING

    def _untimed_probes(self) -> list[Probe[Any]]:
        if not self._seen:
            wanted = self._measured.experiment.settings.check or "outputs" in self._limits
            return [DRIFT] if wanted else []
        # Never in the first pair, where only the ref's process holds what converting left behind.
        return [MEMORY] if len(self._seen) == 1 or any(name in self._open for name in _MEMORIES) else []

    def add(self, pair: Pair, *, last: bool) -> None:
        self._seen.append(pair)
        for name, values in list(self._open.items()):
            if name in _MEMORIES and MEMORY.of(pair.candidate) is None:
                continue
            phase = GATED[name].phase
            after, before = pair.seconds_of(phase) if phase else (_value(name, side) for side in pair)
            if name == "p99" and (rate := self.request_rate) and None in (before, after):
                sides = [(not _latencies(one.candidate), not _latencies(one.reference)) for one in self._seen]
                found = figures.from_overloads(sides, rate, self._limits[name], last=last)
            elif before is None or after is None:
                found = figures.from_values(name, before, after, self._limits[name])
            else:
                values.append((before, after))
                found = self._decided(name, values, last)
            if found:
                self._found[name] = found
                del self._open[name]

    def conclude(self) -> tuple[FigureChange, ...]:
        first, found = self._seen[0], dict(self._found)
        for name in [name for name in (*_EXACT, *_MEMORIES, *PROBED) if name in GATED and name not in found]:
            after, before = (_value(name, side) for side in (self._seen[1] if name in _MEMORIES else first))
            found[name] = figures.from_values(name, before, after, self._limits.get(name))
        if seen := DRIFT.of(first.reference):
            found["outputs"] = self._outputs(seen)
        if self._earlier:
            found["metric"] = self._metric(*self._earlier)
        return tuple(figure for name in GATED if (figure := found.get(name)))

    def _outputs(self, seen: Drift) -> FigureChange | None:
        result, limit = self._measured.result, self._limits.get("outputs")
        is_eager = self._measured.experiment.conversion.is_eager
        precision = result.precision if is_eager else _PRECISIONS.get(result.data_dtype or "")
        found = figures.from_drift(seen, limit, precision)
        if not (found and found.outcome in ("changed", "worse") and self._earlier):
            return found
        try:
            borrowed = self._earlier.reruns.drift(*self._pairs.jobs)
        except AlmaError as error:
            return replace(found, reason=f"and the weights could not be compared: {one_line(error)}")
        return figures.from_drift(borrowed, limit, precision) if borrowed else found

    def _metric(self, former: Job, reruns: Reruns) -> FigureChange | None:
        now, limit = self._measured.result.metric, self._limits.get("metric")
        if now is None and limit is None:
            return None
        try:
            before = self._pairs.metric_at_reference()
        except Incomparable as error:
            return FigureChange("metric", "incomparable", limit, after=now, reason=str(error))
        if before is None or now is None:
            return figures.from_values("metric", before, now, limit)
        settings = [self._measured.experiment.settings, *[former.settings] * former.has_metric]
        return metric.judged(before, now, settings, reruns.metrics(self._pairs.jobs[1]), self._items, of_earlier=True)

    def _decided(self, name: str, values: Sequence[tuple[float, float]], last: bool) -> FigureChange | None:
        gated, limit = GATED[name], self._limits[name]
        # As changes in speed, which is what the verdicts are about.
        changes = [1 / (1 + max(gated.worsening(before, after), -0.999)) - 1 for before, after in values]
        before = median(before for before, _ in values)
        change = _as_growth(verdicts.estimate(changes).change if len(changes) > 1 else changes[0])
        after = before + change * max(before, gated.floor)
        # In a single pair, a hiccup on the ref's side would hide any growth.
        is_steady = gated.noise == "slight" or (len(values) > 1 and all(new - old < gated.floor for old, new in values))
        outcome: FigureOutcome
        if is_steady and not any(gated.exceeds(*pair, limit / 2) for pair in values):
            outcome = "within"
        elif verdict := verdicts.decide(
            changes, limit / (1 + limit), self.decisions, last=last, scattered=not gated.phase
        ):
            outcome = "inconclusive" if verdict == "inconclusive" else "within"
            if verdict == "slower" and gated.exceeds(before, after, limit):
                outcome = "worse"
        elif len(values) >= _HOPEFUL_PAIRS and change <= limit / 2 and not gated.phase:
            outcome = "inconclusive"
        else:
            return None
        interval = None
        if len(changes) >= verdicts.LEAST_PAIRS:
            speed = verdicts.estimate(changes).interval
            interval = Interval(_as_growth(speed.high), _as_growth(speed.low))
        found = FigureChange(name, outcome, limit, before, after, change, interval)
        return replace(found, reason=self._few_calls()) if name == "p99" else found

    def _few_calls(self) -> str | None:
        calls = median(len(_latencies(pair.candidate)) for pair in self._seen)
        return f"from only {calls:.0f} calls in each process; raise max_time" if calls < _TAIL_CALLS / 2 else None


def _as_growth(speed_change: float) -> float:
    return 1 / max(1 + speed_change, 1e-9) - 1


def _latencies(side: Measurement) -> list[float]:
    if side.traffic:
        return side.traffic.reported.latencies
    return [latency for turn in (side.timing.turns if side.timing else ()) for latency in turn.latencies]


def _value(name: str, side: Measurement) -> float | None:
    if name == "p99":
        return statistics.latency(latencies).p99 if (latencies := _latencies(side)) else None
    if name in _MEMORIES:
        memory = MEMORY.of(side)
        return (memory.host if name == "peak_memory" else memory.device) if memory else None
    value: float | None = of_figure(name).of(side) if name in PROBED else getattr(side.facts, name)
    return value
