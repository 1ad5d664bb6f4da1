"""Trust in a figure: the output check, the evidence, limits, load and memory, through real workers."""

import os
import threading
import time

import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, LimitExceeded, OutputMismatch, ThroughputRegression, register_step
from pytest_alma.conversions import registry
from pytest_alma.errors import UsageError


@pytest.fixture(autouse=True)
def _own_steps_are_forgotten(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def sleeper(seconds):
    return lambda x: (time.sleep(seconds), x)[1]


def test_a_timed_result_is_complete(measure):
    result = measure("ONNX_CPU", *zoo.cnn(), timed=True)
    assert result.speedup_interval.low <= result.speedup <= result.speedup_interval.high
    assert result.latency.p50 <= result.latency.p90 <= result.latency.p99
    assert result.total_inference_time + result.conversion_time < result.total_elapsed_time
    assert 0 < result.first_call_time < result.conversion_time
    assert (result.precision, result.timer, result.threads, result.peak_device_memory) == ("fp32", "wall", 1, None)
    assert {"torch", "onnxruntime"} <= result.versions.keys()


def test_the_speedup_is_over_the_unconverted_model(measure):
    register_step("SKIP_THE_SLEEP", lambda model, context: sleeper(0.002))
    result = measure("SKIP_THE_SLEEP", sleeper(0.05), [torch.ones(2)], timed=True)
    assert 4 < result.speedup < 100
    assert result.throughput < 2 / 0.002


@pytest.mark.parametrize(("count", "size"), [(1, None), (2, None), (1, 1)])
def test_a_value_baked_in_by_tracing_is_caught_even_with_one_batch(measure, count, size):
    batches = [torch.randn(4, 8) for _ in range(count)]

    def model(x):
        # As an extension in C reads a tensor, which no watch on the trace sees.
        return {"y": x * torch._C.TensorBase.item(x[0, 0])}

    with pytest.raises(OutputMismatch, match=r"output\.y has a relative error of") as caught:
        measure("JIT_TRACE", model, batches, timed=True, batch_size=size)
    assert (caught.value.result.status, caught.value.result.throughput) == ("error", None)


def test_the_tolerance_follows_the_precision_and_the_setting(measure):
    assert 1e-4 < measure("BF16", *zoo.mlp()).output_error < 0.05
    with pytest.raises(OutputMismatch, match="the tolerance is 1e-05"):
        measure("BF16", *zoo.mlp(), tolerance=1e-5)
    assert measure("BF16", *zoo.mlp(), tolerance=1e-5, check=False, timed=True).output_error is None


def test_eager_outputs_are_checked_too(measure):
    with pytest.raises(OutputMismatch, match="NaN"):
        measure("EAGER", lambda x: x / 0 * 0, [torch.ones(2)])


def test_a_model_that_draws_random_numbers_can_be_checked(measure):
    assert measure("JIT_TRACE", lambda x: x + torch.rand_like(x), [torch.ones(2, 8)]).output_error == 0


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("CHANNELS_LAST", "2 weights are channels-last"),
        ("AUTOCAST_BF16", "operators per call give bfloat16"),
        ("TORCH_SCRIPT+OPTIMIZE_FOR_INFERENCE", "frozen into"),
        ("EXPORT+JIT_TRACE", "TorchScript graph"),
    ],
)
def test_steps_give_evidence(measure, name, evidence):
    assert evidence in measure(name, *zoo.cnn()).evidence[-1]


def test_a_compile_that_ran_no_graph_is_a_failure(measure):
    with pytest.raises(ConversionError, match="fell back to eager"):
        measure("COMPILE_INDUCTOR_DEFAULT", lambda x: x, [torch.ones(2)])


def test_the_fallback_conversion_says_when_it_fell_back(measure):
    def broken_compiler(model, context):
        def fail(*_, **__):
            raise RuntimeError("injected")

        import torch._inductor.compile_fx

        torch._inductor.compile_fx.compile_fx = fail
        return model

    register_step("BREAK_INDUCTOR", broken_compiler)
    result = measure("BREAK_INDUCTOR+COMPILE_INDUCTOR_EAGER_FALLBACK", *zoo.mlp())
    assert (result.fell_back, result.notes) == (True, ("fell back to eager entirely",))
    with pytest.raises(ConversionError, match="injected"):
        measure("BREAK_INDUCTOR+COMPILE_INDUCTOR_DEFAULT", *zoo.mlp())


class Broken(nn.Module):
    """Breaks its graph, and changes what a guard reads after `calm` calls."""

    def __init__(self, calm):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.calls, self.calm, self.late = 0, calm, False

    @torch.compiler.disable
    def count(self):
        self.calls += 1
        self.late = self.calls > self.calm

    def forward(self, x):
        self.count()
        return self.linear(x) if not self.late else self.linear(x).clone()


def test_graph_breaks_are_recorded_and_a_recompile_during_timing_fails(measure):
    result = measure("COMPILE_INDUCTOR_DEFAULT", Broken(calm=10**9), zoo.mlp()[1], timed=True)
    assert (result.graph_breaks, result.recompiles) == (1, 0)
    assert result.evidence == ("inductor ran 1 compiled graph per call",)
    with pytest.raises(ConversionError, match="recompiled during timing"):
        measure("COMPILE_INDUCTOR_DEFAULT", Broken(calm=12), zoo.mlp()[1], timed=True)


def test_a_compiled_model_is_refused(measure):
    model, batches = zoo.mlp()
    with pytest.raises(UsageError, match="already compiled"):
        measure("EAGER", torch.compile(model), batches)


@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [
        (
            {"min_throughput": 1e6},
            ThroughputRegression,
            r"throughput is [\d,.]+ samples/s, below min_throughput=1000000",
        ),
        ({"min_speedup": 2}, ThroughputRegression, "speed-up over eager is 1x, below min_speedup=2"),
        ({"max_latency": 1e-4}, LimitExceeded, r"p99 latency is [\d.]+ ms, above max_latency=0.0001"),
    ],
)
def test_a_missed_limit_gives_both_figures(measure, limit, error, message):
    with pytest.raises(error, match=message) as caught:
        measure("EAGER", sleeper(0.002), [torch.ones(2)], timed=True, warmup=0, **limit)
    assert type(caught.value) is error
    assert caught.value.result.status == "failed"
    assert caught.value.result.throughput


def test_a_limit_is_measured_again_in_a_fresh_worker(measure, tmp_path):
    first = tmp_path / "first"

    def slow_in_the_first_worker(x):
        if not first.exists():
            first.write_text(str(os.getpid()))
        time.sleep(0.1 if first.read_text() == str(os.getpid()) else 0)
        return x

    result = measure("EAGER", slow_in_the_first_worker, [torch.ones(1)], timed=True, min_throughput=20, warmup=0)
    assert result.notes[0].startswith("passed on a second measurement")


def test_workers_get_the_thread_count_and_the_users_default_dtype(measure):
    def model(x):
        assert (torch.get_num_threads(), torch.empty(0).dtype, torch.is_grad_enabled()) == (3, torch.float64, False)
        return x

    torch.set_default_dtype(torch.float64)
    try:
        assert measure("EAGER", model, [torch.ones(1)], threads=3).precision == "fp64"
    finally:
        torch.set_default_dtype(torch.float32)


def test_callers_overlap_and_throughput_comes_from_the_wall_clock(measure):
    result = measure("EAGER", sleeper(0.02), [torch.ones(1)], timed=True, callers=4)
    assert result.latency.p50 >= 0.02
    assert 1.5 / 0.02 < result.throughput <= 4 / 0.02


def test_a_buffer_shared_between_callers_is_caught(measure):
    def reuse_buffer(model, context):
        buffer, lock = torch.empty(4, 4), threading.Lock()

        def call(x):
            with lock:
                return buffer.copy_(model(x))

        return call

    register_step("ONE_BUFFER", reuse_buffer)
    assert measure("ONE_BUFFER", *zoo.mlp()).output_error == 0
    with pytest.raises(OutputMismatch, match="with 2 callers at once"):
        measure("ONE_BUFFER", *zoo.mlp(), callers=2)


def test_memory_counts_inference_apart_from_conversion(measure):
    def wasteful(model, context):
        torch.ones(75_000_000).sum()
        return model

    register_step("WASTEFUL", wasteful)
    model = lambda x: torch.ones(25_000_000).sum() * x  # noqa: E731
    result = measure("WASTEFUL", model, [torch.ones(1)], timed=True, warmup=0)
    assert result.peak_memory == pytest.approx(100e6, rel=0.15)
    assert result.eager_peak_memory == pytest.approx(100e6, rel=0.15)
    assert result.conversion_peak_memory == pytest.approx(300e6, rel=0.15)
    with pytest.raises(LimitExceeded, match=r"peak memory is [\d.]+ MB, above max_memory=50000000"):
        measure("EAGER", model, [torch.ones(1)], timed=True, warmup=0, max_memory=50e6)


@pytest.mark.parametrize(
    "exhaust", [lambda: os.kill(os.getpid(), 9), lambda: torch.empty(2**60)], ids=["killed", "refused"]
)
def test_auto_batch_size_survives_running_out_of_memory(measure, exhaust):
    def model(x):
        if len(x) > 4:
            exhaust()
        time.sleep(0.02)
        return x

    result = measure("EAGER", model, [torch.ones(1)], timed=True, warmup=0, batch_size="auto")
    assert (result.batch_size, result.notes) == (4, ("chose batch size 4: 8 ran out of memory",))


def test_auto_batch_size_steps_down_when_the_full_measurement_misses_a_limit(measure, tmp_path):
    def model(x):
        if len(x) > 2:
            torch.empty(2**60)
        (tmp_path / f"{len(x)}-{os.getpid()}").touch()
        if len(x) == 2 and len(list(tmp_path.glob("2-*"))) > 1:  # in any worker but the probe's
            return torch.ones(50_000_000).sum() * x
        time.sleep(0.02)
        return x

    result = measure("EAGER", model, [torch.ones(1)], timed=True, warmup=0, batch_size="auto", max_memory=100e6)
    (note,) = result.notes
    assert note.startswith("chose batch size 1: at 2, peak memory is")
    assert (result.status, result.batch_size) == ("success", 1)


def test_a_cold_cache_is_empty_and_private(measure):
    def mark(model, context):
        marker = context.store.cache("test") / "marker"
        context.note("warm" if marker.exists() else "cold")
        marker.touch()
        return model

    register_step("MARK", mark)
    measure("MARK", *zoo.mlp())
    assert measure("MARK", *zoo.mlp()).notes == ("warm",)
    assert measure("MARK", *zoo.mlp(), cold_cache=True).notes == ("cold",)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("EAGER", len), {}, "built-in step"),
        (("A+B", len), {}, "letters, digits"),
        (("MINE",), {"base": "ONXX_CPU"}, "Did you mean 'ONNX_CPU'"),
        (("MINE", len), {"precision": "int3"}, "must be one of"),
        (("MINE", len), {"devices": ["gpu"]}, "must be among"),
    ],
)
def test_a_bad_step_is_refused(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        register_step(*arguments, **options)


def test_a_step_that_forgets_to_return_is_told(measure):
    register_step("FORGETFUL", lambda model, context: None)
    with pytest.raises(ConversionError, match="must return the converted model"):
        measure("FORGETFUL", *zoo.mlp())
