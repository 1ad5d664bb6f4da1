"""What the core can express: several sides, data by role, new batches, and results that the limits have judged."""

import dataclasses
import os
import time
from contextlib import ExitStack

import pytest
import torch
import zoo
from gate_helpers import measured
from torch import nn

from pytest_alma import ConversionError
from pytest_alma.conversions.selectors import parse
from pytest_alma.gate.baseline import confirming
from pytest_alma.measure.measuring import Bench
from pytest_alma.measure.measuring import measure as measure_jobs
from pytest_alma.measure.stability import UntilStable
from pytest_alma.probes.memory import MEMORY
from pytest_alma.processes.deadline import Deadline
from pytest_alma.results import Comparison, statistics
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings
from pytest_alma.worker.side import ModelSide

SETTINGS = Settings(device="cpu", threads=1, max_time=0.3, warmup=1)


def by_rows(x):
    if len(x) == 3:
        raise ValueError("three rows")
    time.sleep(0.004 * len(x) ** 2)
    return x


def test_three_sides_are_measured_together(pool):
    with Experiment(parse("EAGER"), SETTINGS, by_rows, [torch.ones(1)]).packed(pool) as job:
        jobs = [job.with_settings(batch_size=size) for size in (1, 2, 4)]
        first, second, third = measure_jobs(jobs, UntilStable(SETTINGS), Bench(pool, Deadline(120)), [MEMORY])
    assert 1 < statistics.speedup(first.rounds(second)) < statistics.speedup(first.rounds(third))
    assert all(MEMORY.of(side) for side in (first, second, third))
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.timing = None


def test_a_failure_is_returned_on_the_side_that_had_it(pool):
    with Experiment(parse("EAGER"), SETTINGS, by_rows, [torch.ones(1)]).packed(pool) as job:
        jobs = [job, job.with_settings(batch_size=3)]
        sound, broken = measure_jobs(jobs, UntilStable(SETTINGS), Bench(pool, Deadline(120)))
    assert (sound.error, sound.timing, broken.loaded.batch_size) == (None, None, 3)
    assert "three rows" in str(broken.error)


@pytest.mark.parametrize("name", ["ONNX_INT8_STATIC", "NATIVE_CONVERT_AI8WI8_STATIC_QUANTIZED"])
def test_calibration_data_sets_the_ranges(measure, name):
    model, batches = zoo.mlp()
    tiny = [batch / 1000 for batch in batches]
    assert measure(name, model, batches, tolerance=10).output_error < 0.1
    assert measure(name, model, batches, calibration=tiny, tolerance=10).output_error > 0.3


class Named(nn.Linear):
    def forward(self, first, *, second):
        return {"sum": super().forward(first) + 2 * second}


def test_a_converted_model_takes_new_batches_as_the_original_does(pool):
    model = Named(4, 4)
    seen, new = ({"first": torch.randn(2, 4), "second": torch.randn(2, 4)} for _ in range(2))
    with Experiment(parse("BF16+EXPORT"), SETTINGS, model, [seen]).packed(pool) as job, ExitStack() as resources:
        side = ModelSide(job, resources)
        side.convert(seconds_left=600)
        converted = side.runnable.converted
        torch.testing.assert_close(converted(**new)["sum"].float(), model(**new)["sum"], atol=0.05, rtol=0.05)
        with pytest.raises(ConversionError, match="not built for inputs of the shapes 3x4, 3x4"):
            converted(first=torch.ones(3, 4), second=torch.ones(3, 4))


def against_stored(throughput):
    def judge(benchmark):
        same = {name: getattr(benchmark.result, name) for name in ("machine", "inputs", "threads")}
        entry = measured(throughput, machine_speed=None, latency=None, **same)
        return confirming.judge(benchmark, entry, Comparison("base.json", 0.05), items=1)

    return judge


def by_worker(folder, first_seconds, later_seconds):
    def model(x):
        (folder / str(os.getpid())).touch()
        time.sleep(first_seconds if len(list(folder.iterdir())) == 1 else later_seconds)
        return x

    return model


def test_a_second_look_for_the_baseline_does_not_replace_what_the_limits_judged(measure, tmp_path):
    model = by_worker(tmp_path, 0.001, 0.3)
    result = measure("EAGER", model, [torch.ones(1)], timed=True, warmup=0, max_latency=0.2, judge=against_stored(1e5))
    assert len(list(tmp_path.iterdir())) > 1
    assert result.latency.p99 <= 0.2


def test_the_measurement_that_clears_a_suspicion_is_the_one_reported(measure, tmp_path):
    model = by_worker(tmp_path, 0.1, 0.001)
    result = measure("EAGER", model, [torch.ones(1)], timed=True, warmup=0, judge=against_stored(20))
    assert result.verdict in ("unchanged", "faster")
    assert result.throughput > 20
