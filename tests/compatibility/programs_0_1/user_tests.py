"""A project's benchmarks, written against release 0.1. They run beside user_conftest.py and user_pytest.ini."""

import os
import time

import pytest
import torch
from names_0_1 import read_every_member
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_alma import ConversionError, LimitExceeded, OutputMismatch, Result, ThroughputRegression, lazyload

X = torch.ones(4, 8)
EVERY_SETTING = {
    "device": "cpu",
    "allow_device_override": False,
    "batch_size": 3,
    "samples_per_call": 7,
    "n_samples": 700,
    "warmup": 2,
    "max_time": 0.01,
    "threads": 2,
    "callers": 2,
    "timer": "auto",
    "tf32": True,
    "dynamic_shapes": True,
    "cold_cache": True,
    "inputs": lambda batch: batch["features"],
    "check": False,
    "tolerance": 0.02,
    "min_throughput": {"*": 1e15, "EAGER": 0.01},
    "min_speedup": 0.5,
    "max_latency": 200,
    "max_memory": 2e12,
    "max_regression": 0.5,
    "timeout": 200,
    "isolate": True,
    "fail_on_error": False,
}


class Net(nn.Module):
    def __init__(self, width=8, *, outputs=2):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(width, outputs)

    def forward(self, x, model=None):
        return self.linear(x if model is None else x * model)

    def encode(self, x):
        return self.linear(x).relu()


def assert_every_setting_applied(result):
    assert (result.batch_size, result.threads, result.callers, result.error_budget) == (3, 2, 2, 0.02)
    assert result.total_samples >= 700
    assert result.total_samples % 7 == 0
    assert result.output_error is None
    assert result.comparison.max_regression == 0.5


def test_that_is_no_benchmark():
    pass


def test_ini_keys(alma):
    assert alma.device == "cpu"
    result = alma(Net(), X)
    assert isinstance(result, Result)
    assert alma.conversion == result.conversion
    assert result.nodeid == f"test_user.py::test_ini_keys[{alma.conversion}]"
    assert result.test == "test_user.py::test_ini_keys"
    assert (result.status, result.device, result.timer, result.precision) == ("success", "cpu", "wall", "fp32")
    assert (result.batch_size, result.threads, result.callers, result.error_budget) == (6, 1, 1, 0.003)
    assert (result.data_dtype, result.fell_back, result.output_error) == ("torch.float32", False, 0)
    assert result.total_samples % 30 == 0
    assert result.total_samples == sum(one.samples for one in result.rounds) >= 60
    assert result.total_elapsed_time > result.total_inference_time > 0
    assert result.throughput_interval.low <= result.throughput <= result.throughput_interval.high
    assert 0 < result.latency.p50 <= result.latency.p90 <= result.latency.p99
    assert len(result.latency.quantiles) == 21
    assert {"python", "pytest-alma", "torch"} <= set(result.versions)
    assert (result.verdict, result.comparison.max_regression) == ("new", 0.25)
    read = read_every_member(result)
    assert {"latency.mean", "machine.gpu", "source.dirty", "rounds.reference_seconds", "comparison.pairs"} <= read
    if alma.conversion == "EAGER":
        assert (result.speedup, result.conversion_time) == (1, 0)
    else:
        assert result.speedup_interval.low <= result.speedup <= result.speedup_interval.high
        assert result.evidence
        assert result.recipe is None  # the changelog has the upgrade step


@pytest.mark.conversions("EAGER", **EVERY_SETTING)
def test_settings_in_the_marker(alma):
    assert_every_setting_applied(alma.run(Net().encode, [{"features": X}]))


@pytest.mark.conversions("EAGER", batch_size=5, tolerance=0.4)
def test_settings_in_the_call(alma):
    assert_every_setting_applied(alma.run(Net(), [{"features": X}], **EVERY_SETTING))


@pytest.mark.conversions("EAGER", batch_size=None, samples_per_call=None)
class TestModelsAndBatches:
    def test_lazy_model_and_data_loader(self, alma):
        loader = DataLoader(TensorDataset(torch.ones(12, 3), torch.zeros(12)), batch_size=5)
        assert alma.run(lazyload(Net, 3, outputs=1), loader).batch_size == 5

    def test_callable_in_this_process(self, alma):
        here = os.getpid()

        def model(x):
            assert os.getpid() == here
            time.sleep(0.002)
            return x

        result = alma.run(model, [{"x": X, "labels": X}], isolate=False)
        assert 0.002 <= result.latency.p50 < 1
        assert 4 < result.throughput <= 2000


@pytest.mark.conversions("DESCRIBE+FROM_FUNCTION+FROM_MODULE+MY_TRACE", tolerance=None)
def test_own_steps(alma):
    result = alma(Net(), X, model=X)
    assert result.precision == "fp16"
    assert "hello cpu 1 ([(6, 8)], {'model': (6, 8)})" in result.notes
    assert {"from a function's entry point", "from a module's entry point"} <= set(result.notes)


@pytest.mark.conversions("NEARLY", tolerance={"*": 1e-6, "NEARLY": 0.1})
def test_tolerance(alma):
    assert alma(Net(), X).output_error == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        pytest.param({"min_throughput": 1e15}, ThroughputRegression, id="min_throughput"),
        pytest.param({"min_speedup": 1e6}, ThroughputRegression, id="min_speedup"),
        pytest.param({"max_latency": 1e-9}, LimitExceeded, id="max_latency"),
        pytest.param({"max_memory": 1}, LimitExceeded, id="max_memory"),
    ],
)
@pytest.mark.conversions("EAGER")
def test_limit(alma, limit, error):
    with pytest.raises(error) as caught:
        alma.run(Net(), [X], **limit)
    assert isinstance(caught.value, ThroughputRegression) == (error is ThroughputRegression)
    assert caught.value.result.status == "failed"


@pytest.mark.conversions("DOUBLE")
def test_wrong_outputs(alma):
    with pytest.raises(OutputMismatch):
        alma(Net(), X)


@pytest.mark.conversions("BROKEN")
def test_broken(alma):
    with pytest.raises(ConversionError, match="this step is broken") as caught:
        alma(Net(), X)
    assert "about to break" in caught.value.log


@pytest.mark.conversions(pytest.param("HANGS", marks=pytest.mark.xfail(raises=ConversionError, strict=True)))
def test_timeout(alma):
    alma.run(Net(), [X], timeout=0.5)


@pytest.mark.conversions("BROKEN", fail_on_error=False)
def test_tolerated(alma):
    alma(Net(), X)


@pytest.mark.conversions("NEEDS_PACKAGE")
def test_missing_package(alma):
    alma(Net(), X)


@pytest.mark.conversions("EAGER", device="cuda:63")
def test_missing_device(alma):
    alma(Net(), X)
