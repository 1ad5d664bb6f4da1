"""Run one commit's test again, to tell what is random from what a change did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..conversions.selectors import parse
from ..errors import AlmaError
from ..jobs.job import METRIC_FILE, MODEL_FILE, Job
from ..measure.measuring import Bench
from ..processes.workers import Worker
from ..session import reference_metric
from ..worker.protocol import Side
from . import metric
from .commits.client import Rerunner
from .commits.protocol import Request
from .job_contents import Contents
from .outputs import examples
from .outputs.examples import Drift
from .outputs.weights import WeightSample

# A metric may draw random numbers of its own, and give the same value twice by chance.
_SCORINGS = 2


@dataclass(frozen=True)
class Reruns:
    rerunner: Rerunner
    request: Request
    bench: Bench

    def job(self, *, fresh: bool = False) -> AbstractContextManager[Job | None]:
        return self.rerunner.job(self.request, self.bench.deadline, fresh=fresh)

    def drift(self, candidate: Job, reference: Job) -> Drift | None:
        """With the ref borrowing the weights that a second run of it draws anew. None if there are none."""
        self.bench.deadline.phase = examples.DRIFT.phase
        with _loaded([candidate, reference], self.bench) as (ours, theirs):
            samples = theirs.run(examples.weight_samples)
            if list(samples.values()) == list(ours.run(examples.weight_samples).values()):
                return None
            again = self._weight_samples()
            if all(again.get(name, one) == one for name, one in samples.items()):
                return None
            samples = {name: replace(one, again=again.get(name, one).values) for name, one in samples.items()}
            return examples.drift(ours, theirs, samples)

    def metrics(self, first: Job) -> Iterator[float]:
        """The metric of each further run. Session fixtures and modules draw their numbers once in a process."""
        for number in range(metric.MOST_RUNS - 1):
            values: list[float] = []
            with self._aside() as bench, self.job(fresh=number > 0) as job, suppress(AlmaError):
                if job is None or not job.has_metric:
                    return
                job = job.with_settings(batch_size=first.settings.batch_size)
                is_same = packed_alike(job, first)
                values = [score(job, bench) for _ in range(_SCORINGS if is_same else 1)]
            yield from values
            if not values or (is_same and len(set(values)) == 1):
                return

    def _weight_samples(self) -> dict[str, WeightSample]:
        with self._aside() as bench, self.job() as job, suppress(AlmaError):
            if job:
                with _loaded([job.as_eager().with_settings(batch_size=None)], bench) as (worker,):
                    return worker.run(examples.weight_samples)
        return {}

    @contextmanager
    def _aside(self) -> Iterator[Bench]:
        """The item's timeout is for its own work."""
        deadline = self.bench.deadline
        with deadline.excused("running the test again"):
            yield Bench(self.bench.pool, deadline.beside(deadline.timeout))


@contextmanager
def _loaded(jobs: Sequence[Job], bench: Bench) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        workers = [stack.enter_context(bench.pool.worker(job, bench.deadline)) for job in jobs]
        for answer in [worker.start(Side.load) for worker in workers]:
            answer()
        yield workers


def score(job: Job, bench: Bench) -> float:
    """The metric of a job that has one."""
    if job.reference_metric is None:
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
