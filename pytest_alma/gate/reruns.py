"""Run one commit's test again, to tell what is random from what a change did."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..conversions.selectors import parse
from ..errors import AlmaError
from ..jobs.job import METRIC_FILE, MODEL_FILE, Job
from ..measure.measuring import Bench
from ..session import reference_metric
from ..worker.protocol import Side
from . import metric
from .job_contents import Contents
from .outputs import examples
from .outputs.weights import WeightSample

# A metric may draw random numbers of its own, and give the same value twice by chance.
_SCORINGS = 2


@dataclass(frozen=True)
class Reruns:
    """`job(fresh)` runs the test in a second pytest process, or in one that is `fresh`. None means that it failed."""

    job: Callable[[bool], AbstractContextManager[Job | None]]
    bench: Bench

    def weight_samples(self) -> dict[str, WeightSample]:
        with self._aside() as bench, self.job(False) as job, suppress(AlmaError):
            if job:
                with bench.pool.worker(job.as_eager().with_settings(batch_size=None), bench.deadline) as worker:
                    worker.ask(Side.load)
                    return worker.run(examples.weight_samples)
        return {}

    def metrics(self, first: Job) -> Iterator[float]:
        """The metric of each further run. Session fixtures and modules draw their numbers once in a process."""
        for number in range(metric.MOST_RUNS - 1):
            values: list[float] = []
            with self._aside() as bench, self.job(number > 0) as job, suppress(AlmaError):
                if job is None or not job.has_metric:
                    return
                job = job.with_settings(batch_size=first.settings.batch_size)
                is_same = packed_alike(job, first)
                values = [_score(job, bench) for _ in range(_SCORINGS if is_same else 1)]
            yield from values
            if not values or (is_same and len(set(values)) == 1):
                return

    @contextmanager
    def _aside(self) -> Iterator[Bench]:
        """The item's timeout is for its own work."""
        deadline = self.bench.deadline
        with deadline.excused("running the test again"):
            yield Bench(self.bench.pool, deadline.beside(deadline.timeout))


def _score(job: Job, bench: Bench) -> float:
    job = reference_metric.added_to(job, bench)
    assert job.reference_metric is not None
    if parse(job.conversion).is_eager:
        return job.reference_metric
    return reference_metric.score(job, bench)


def packed_alike(one: Job, other: Job) -> bool:
    try:
        return _digests(one) == _digests(other)
    except Exception:  # the user's objects are pickled as they see fit
        return False


def _digests(job: Job) -> dict[object, object]:
    """Two processes write other bytes for the same objects, such as a set of texts or a model of transformers."""
    files: dict[object, Path] = {name: job.folder / name for name in (MODEL_FILE, METRIC_FILE)}
    files |= {one.slot: one.file for one in job.carried if one.file}
    found: dict[object, object] = {one.slot: one.fingerprint for one in job.carried}
    for name, file in files.items():
        if file.exists():
            contents = Contents.of(file, str)
            found[name] = contents.outline, [array.digest for array in contents.arrays]
    return found
