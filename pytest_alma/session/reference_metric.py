"""The unconverted model's metric, which the items of one test share if they packed the very same things."""

from __future__ import annotations

import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from ..jobs import pickling
from ..jobs.job import EXAMPLES_FILE, METRIC_FILE, MODEL_FILE, Job
from ..measure.measurement import raise_any_error
from ..measure.measuring import Bench, measure
from ..probes.metric import METRIC
from ..saved.manifest import checksum_of


def added_to(job: Job, bench: Bench, test: str | None = None) -> Job:
    """The job, ready to be judged by its metric. Without a `test`, nothing is shared."""
    if not job.has_metric:
        return job
    examples, key = job.folder / EXAMPLES_FILE, _key(job, test)
    if key in bench.pool.reference_metrics:
        value, kept = bench.pool.reference_metrics[key]
        shutil.copyfile(kept, examples)
        return replace(job, reference_metric=value)
    value = score(job.as_eager().with_settings(batch_size=None, callers=1), bench)
    if key:
        bench.pool.reference_metrics[key] = value, Path(shutil.copy(examples, bench.pool.new_folder("metric")))
    return replace(job, reference_metric=value)


def score(job: Job, bench: Bench) -> float:
    """The job's metric, from a fresh worker."""
    (side,) = measure([job], None, bench, [METRIC])
    raise_any_error([side])
    found = METRIC.of(side)
    assert found is not None
    return found.value


def _key(job: Job, test: str | None) -> str | None:
    files = [job.folder / MODEL_FILE, job.folder / METRIC_FILE]
    if test is None or any(file in pickling.kept_in_process for file in files):
        return None
    variables = {name: value for name, value in job.origin.environment.items() if name != "PYTEST_CURRENT_TEST"}
    state = sorted((one.slot, one.fingerprint) for one in job.carried)
    conditions = job.as_eager().device, job.settings.tf32, job.origin.torch_settings, job.origin.folder
    described = test, conditions, variables, state, list(map(checksum_of, files))
    return sha256(repr(described).encode(errors="replace")).hexdigest()
