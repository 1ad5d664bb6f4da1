"""A conversion measured beside the unconverted model, and the figures that follow from that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from ..jobs.job import Job
from ..measure.arrivals import figures as arrivals
from ..measure.measurement import Measurement, Timing
from ..measure.measuring import Bench, Vet, measure
from ..measure.stability import Rule, UntilStable
from ..probes import Probe, communication, of_figure
from ..probes.communication import COMMUNICATION
from ..probes.files import MODEL_FILES
from ..probes.memory import MEMORY
from ..probes.metric import METRIC
from ..results import Latency, Phase, cautions, statistics
from ..results.cautions import Caution
from ..results.figures import PROBED
from ..system import machine

_NOT_FIGURES = ("device_allocator", "exceeds_threads", "restarts_threads", "notes", "cautions")


@dataclass(frozen=True)
class Trial:
    """Without a `reference`, the conversion is eager, or the trial was for something else than a speed-up.

    `one_rank` is the same conversion on a single rank, where the candidate has several.
    """

    candidate: Measurement
    reference: Measurement | None = None
    paired: bool = True
    one_rank: Measurement | None = None

    @classmethod
    def take(
        cls,
        job: Job,
        bench: Bench,
        *,
        paired: bool,
        timed: bool = True,
        probes: Collection[Probe[Any]] = (),
        rule: Rule = UntilStable,
        vet: Vet | None = None,
    ) -> Trial:
        """In fresh workers. The unconverted model gets one if the trial is `paired` and has a use for it."""
        checked = job.settings.check
        wanted = {*probes, *([MEMORY] if timed else [])}
        if timed and not job.is_rough:
            wanted.update(map(of_figure, PROBED))
        if paired and job.has_metric:
            wanted.add(METRIC)
        if job.saves:
            wanted.add(MODEL_FILES)
        jobs = [job, job.as_eager()] if paired and (timed or checked) else [job]
        if paired and timed and len(job.devices) > 1:
            jobs.append(job.on_one_rank())
            wanted.add(COMMUNICATION)
        is_first = not job.built_folder.exists()
        sides = measure(jobs, rule(job.settings) if timed else None, bench, wanted, vet, checked=checked)
        reference, one_rank = [*sides[1:], None, None][:2]
        candidate = _without_leftovers(sides[0], bench) if is_first and timed else sides[0]
        return cls(candidate, reference, paired, one_rank)

    def succeeded(self) -> Trial:
        """Itself, or else its error is raised."""
        if error := self.candidate.error or (self.reference and self.reference.error):
            raise error
        if self.one_rank and (error := self.one_rank.error):
            error.args = (f"on one rank alone, which scaling is measured against, {error}",)
            raise error
        return self

    def figures(self) -> dict[str, Any]:
        """The fields of a result, as far as the trial got."""
        job, check = self.candidate.job, self.candidate.check
        return {
            **self._inputs(),
            **self._facts(),
            **(self._speed() | job.spec.figures(self.candidate) | arrivals.of(self.candidate)),
            **self._memory(),
            **self._quality(),
            **communication.figures(self.candidate, self.one_rank),
            "probed": {name: one for name in PROBED if (one := of_figure(name).of(self.candidate)) is not None},
            "threads": job.threads_per_process,
            "cold_cache": job.settings.cold_cache,
            "output_error": check.error if check else None,
            "worst_output": check.worst_output if check else None,
        }

    def _inputs(self) -> dict[str, Any]:
        if (loaded := self.candidate.loaded) is None:
            return {}
        return {
            "batch_size": loaded.batch_size,
            "inputs": loaded.inputs,
            "arguments": loaded.arguments,
            "data_dtype": loaded.data_dtype,
            "machine": replace(machine.describe(), gpu=loaded.gpu),
        }

    def _facts(self) -> dict[str, Any]:
        if (facts := self.candidate.facts) is None:
            return {}
        fields = {name: value for name, value in vars(facts).items() if name not in _NOT_FIGURES}
        return fields | {"device": facts.device or self.candidate.job.device, "evidence": tuple(facts.evidence)}

    def _speed(self) -> dict[str, Any]:
        if (timing := self.candidate.timing) is None:
            return {}
        rounds = self.candidate.rounds(self.reference)
        return {
            "rounds": rounds,
            "throughput": statistics.throughput(rounds),
            "throughput_interval": statistics.throughput_interval(rounds),
            "speedup": statistics.speedup(rounds) if self.reference else 1.0,
            "speedup_interval": statistics.speedup_interval(rounds) if self.reference else None,
            "latency": statistics.latency([latency for turn in timing.turns for latency in turn.latencies]),
            "latency_by_shape": self._latency_by_shape(timing),
            "phases": {name: self._phase(name, seconds) for name, seconds in self.candidate.phases().items()},
            "timer": timing.timer,
            "total_samples": sum(turn.samples for turn in timing.turns),
            "total_inference_time": sum(turn.seconds for turn in timing.turns),
            "machine_speed": timing.machine_speed,
        }

    def _phase(self, name: str, seconds: list[float]) -> Phase:
        latency = statistics.latency(seconds)
        if self.reference is None:
            return Phase(latency, 1.0)
        if rounds := self.candidate.phase_rounds(name, self.reference):
            return Phase(latency, statistics.speedup(rounds), statistics.speedup_interval(rounds))
        return Phase(latency)

    def _memory(self) -> dict[str, Any]:
        own, eager = MEMORY.of(self.candidate), MEMORY.of(self.reference or self.candidate)
        if own is None or eager is None:
            return {}
        return {
            "peak_memory": own.host,
            "peak_device_memory": own.device,
            "eager_peak_memory": eager.host,
            "eager_peak_device_memory": eager.device,
        }

    def _quality(self) -> dict[str, Any]:
        job, score = self.candidate.job, METRIC.of(self.candidate)
        value = score.value if score else None if self.paired else job.reference_metric
        return {"metric": value, "reference_metric": job.reference_metric, "metric_limit": job.metric_limit}

    def _latency_by_shape(self, timing: Timing) -> dict[str, Latency]:
        """Where shapes differ, one caller's turn is whole passes over the calls, in their order."""
        labels = self.candidate.loaded.labels if self.candidate.loaded else ()
        if len(set(labels)) < 2 or self.candidate.job.settings.callers > 1:
            return {}
        found: dict[str, list[float]] = {label: [] for label in labels}
        for turn in timing.turns:
            for label, latency in zip(cycle(labels), turn.latencies):
                found[label].append(latency)
        return {label: replace(statistics.latency(own), quantiles=()) for label, own in found.items()}

    def cautions(self) -> list[Caution]:
        own = self.candidate
        texts = [text for part in (own.facts, own.check) if part for text in part.notes]
        found = [*(own.loaded.cautions if own.loaded else ()), *cautions.notes(texts)]
        found += [
            caution
            for part in (own.facts, own.timing, own.traffic, MEMORY.of(own), METRIC.of(own))
            if part
            for caution in part.cautions
        ]
        # How the unconverted model had to be timed bears on the speed-up.
        theirs = self.reference.timing.cautions if self.reference and self.reference.timing else ()
        return found + [caution for caution in theirs if caution.kind == cautions.NOTE]


def _without_leftovers(builder: Measurement, bench: Bench) -> Measurement:
    """A worker that exports or compiles keeps much that the model does not need. One that reuses its work does not."""
    job, facts, memory = builder.job, builder.facts, MEMORY.of(builder)
    if builder.error or not (memory and facts) or not job.settings.isolate:
        return builder
    has_built = job.built_folder.exists() or facts.graph_breaks is not None
    # A search's probe needs its memory only for a limit.
    if not has_built or (job.is_rough and job.settings.max_memory is None):
        return builder
    job.built_folder.mkdir(exist_ok=True)  # a compiler keeps its work elsewhere, and later trials find it there
    if 2 * (facts.conversion_time or 0) < bench.deadline.left:
        (again,) = measure([replace(job, saves=False)], None, bench, [MEMORY])
        if again.found:
            return replace(builder, found={**builder.found, **again.found})
    doubt = Caution(cautions.NOTE, "peak memory includes what converting left, as no further worker could measure it")
    return replace(builder, found={**builder.found, MEMORY: replace(memory, cautions=(*memory.cautions, doubt))})
