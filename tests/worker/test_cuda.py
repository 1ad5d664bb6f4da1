"""What only a real GPU can show."""

import time

import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, register_step
from pytest_alma.conversions import registry
from pytest_alma.errors import Unavailable, UsageError
from pytest_alma.jobs.calls import Call
from pytest_alma.results import cautions
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.system import torch_state
from pytest_alma.worker.timing.timers import CudaEventTimer, Request

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(measure):
    return lambda *arguments, **settings: measure(*arguments, **{"device": "cuda", "timed": True, **settings})


def square(x):
    return x @ x


def test_events_and_the_wall_clock_agree_and_include_the_queued_work(on_gpu):
    x = torch.randn(4096, 4096, device="cuda")  # the parent has used CUDA
    events, wall = on_gpu("EAGER", square, [x]), on_gpu("EAGER", square, [x], timer="wall")
    assert (events.timer, wall.timer) == ("cuda-events", "wall")
    assert events.throughput == pytest.approx(wall.throughput, rel=0.2)
    assert 2 * 4096**3 / events.latency.p50 < 200e12  # beyond any card's fp32 rate
    assert events.machine.gpu == torch.cuda.get_device_name()


def on_a_side_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        x @ x
    return x


def test_work_on_another_stream_is_timed_by_the_wall_clock(on_gpu):
    x = torch.randn(4096, 4096)
    result = on_gpu("EAGER", on_a_side_stream, [x])
    assert result.timer == "wall"
    assert 2 * 4096**3 / result.latency.p50 < 200e12
    with pytest.raises(UsageError, match="another stream"):
        on_gpu("EAGER", on_a_side_stream, [x], timer="cuda-events")


def test_events_that_were_chosen_too_early_still_count_the_other_stream():
    x, stream = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()

    def aside(x):
        with torch.cuda.stream(stream):
            x @ x

    seconds, latencies = CudaEventTimer().time([Request(aside, Call((x,), {}))], passes=6)
    assert 2 * 4096**3 / min(seconds / 6, *latencies) < 200e12


def test_tf32_is_one_recorded_policy(on_gpu):
    x = torch.randn(4096, 4096)
    exact, fast = on_gpu("EAGER", square, [x]), on_gpu("EAGER", square, [x], tf32=True)
    assert (exact.precision, fast.precision) == ("fp32", "tf32")
    assert fast.throughput > 1.3 * exact.throughput


def test_an_import_that_asks_for_tf32_does_not_get_it_under_the_label_fp32(on_gpu, tmp_path, monkeypatch):
    code = "import torch\ntorch.set_float32_matmul_precision('high')\ndef product(x, y): return x @ y"
    (tmp_path / "asks_for_tf32.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    # TF32 rounds these inputs to 1.
    batch = {"x": torch.full((1024, 1024), 1 + 2**-13), "y": torch.eye(1024)}

    def kept(model):
        return (model(**batch) > 1).float().mean()

    with torch_state.applied(torch_state.current(), "cpu"):
        from asks_for_tf32 import product

        exact, fast = (on_gpu("EAGER", product, [batch], metric=kept, tf32=tf32) for tf32 in (False, True))
    assert (exact.precision, exact.metric, fast.precision, fast.metric) == ("fp32", 1, "tf32", 0)
    assert 2 * 1024**3 / exact.latency.p50 < 200e12
    assert any("full precision" in note for note in exact.notes)


@pytest.mark.parametrize("name", ["FP16+EAGER", "JIT_TRACE", "COMPILE_CUDAGRAPHS"])
def test_a_metric_written_for_the_cpu_scores_a_model_on_the_gpu(on_gpu, name):
    model, batches = zoo.mlp()
    held_out = [torch.randn(rows, 8) for rows in (4, 4, 3)]

    def total(model):
        return abs(torch.cat([model(x) for x in held_out]).detach().numpy()).sum()

    result = on_gpu(name, model, batches, metric=total, max_metric_drop=0.1)
    assert result.device == "cuda"
    assert result.reference_metric == pytest.approx(total(model), rel=1e-5)
    assert result.metric == pytest.approx(result.reference_metric, rel=2e-3 if "FP16" in name else 1e-5)


def test_calibration_batches_set_the_scales_on_the_gpu(on_gpu):
    pytest.importorskip("optimum.quanto")
    model, batches = zoo.mlp()
    fitting, narrow = (
        on_gpu("OPTIMUM_QUANTO_AI8WI8", model, batches, calibration=[torch.randn(64, 8) * scale], tolerance=10)
        for scale in (1, 0.01)
    )
    assert fitting.device == "cuda"
    assert not cautions.of_kind(fitting.cautions, cautions.OPTIMISTIC)
    assert fitting.output_error < narrow.output_error / 2


def test_device_memory(on_gpu):
    result = on_gpu("EAGER", lambda x: torch.ones(50_000_000, device=x.device).sum() * x, [torch.ones(1)])
    assert result.peak_device_memory == pytest.approx(200e6, rel=0.1)


def test_memory_that_another_allocator_takes_is_counted(on_gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(registry, "_registered", {})

    def foreign(model, context):
        context.report.device_allocator = True
        held = cupy.cuda.Memory(500_000_000)
        return lambda x: (held, model(x))[1]

    register_step("FOREIGN", foreign)
    assert 500e6 <= on_gpu("FOREIGN", lambda x: x + 1, [torch.ones(1)]).peak_device_memory < 700e6


@pytest.mark.parametrize("name", ["COMPILE_CUDAGRAPHS", "COMPILE_INDUCTOR_REDUCE_OVERHEAD"])
def test_cuda_graphs_really_replay(on_gpu, name):
    assert "CUDA graph replays per call" in on_gpu(name, *zoo.cnn()).evidence[-1]
    with pytest.raises(Unavailable, match="callers"):
        on_gpu(name, *zoo.cnn(), callers=2)


class ThroughTheHost(nn.Module):
    def forward(self, x):
        return x.cpu().exp().to(x.device)


def test_skipped_cuda_graphs_are_a_failure(on_gpu):
    with pytest.raises(ConversionError, match="no CUDA graph was replayed"):
        on_gpu("COMPILE_CUDAGRAPHS", ThroughTheHost(), [torch.ones(4)])


def test_callers_and_a_model_that_is_on_the_gpu_already(on_gpu):
    model, batches = zoo.encoder()
    assert on_gpu("JIT_TRACE", model.cuda(), batches, callers=2).timer == "wall"
    moved = on_gpu("ONNX_CPU", model, batches)
    assert (moved.device, moved.notes[0]) == ("cpu", "ran on cpu, because it does not support cuda")


def test_auto_batch_size_survives_a_full_gpu(on_gpu):
    def hungry(x):
        total = torch.cuda.get_device_properties(x.device).total_memory
        torch.empty(len(x) * total // 3, dtype=torch.uint8, device=x.device)
        time.sleep(0.01)  # a fixed cost, so that a larger batch is clearly faster
        return x + 1

    result = on_gpu("EAGER", hungry, [torch.ones(1)], batch_size="auto")
    assert (result.batch_size, result.notes) == (2, ("chose batch size 2: 4 ran out of memory",))


@pytest.mark.parametrize("name", ["EAGER", "STATIC_CACHE", "STATIC_CACHE+COMPILE_INDUCTOR_REDUCE_OVERHEAD"])
def test_generation_times_the_first_token_and_the_rest_apart(on_gpu, name):
    result = on_gpu(name, zoo.llama(), Prompts(None, [[3, 4, 5, 6]], 16), scenario="generation")
    assert (result.timer, result.token_agreement) == ("wall", 1)
    parts = result.time_to_first_token.mean + 15 * result.time_per_token.mean
    assert parts == pytest.approx(result.latency.mean, rel=0.1)


def squares(model, batch):
    output = model(**batch)["pooled"] if isinstance(batch, dict) else model(batch)
    return (output - 1).square().mean()


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("CHANNELS_LAST", "cnn"),
        ("AUTOCAST_FP16", "cnn"),
        ("AUTOCAST_BF16", "encoder"),
        ("ACTIVATION_CHECKPOINTING", "encoder"),
        ("COMPILE_INDUCTOR_DEFAULT", "encoder"),
        ("COMPILE_INDUCTOR_REDUCE_OVERHEAD", "cnn"),
        ("COMPILE_CUDAGRAPHS", "cnn"),
    ],
)
def test_training_steps_pass_their_check(on_gpu, name, model):
    model, batches = getattr(zoo, model)()
    result = on_gpu(name, Trainee(model, squares, None), batches, scenario="training")
    assert (result.device, list(result.phases)) == ("cuda", ["forward", "backward", "optimizer"])
    assert result.output_error is not None
    assert result.evidence


def test_training_phases_include_the_queued_work_and_checkpointing_saves_memory(on_gpu):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)) for _ in range(8)))
    eager, checkpointed = (
        on_gpu(name, Trainee(model, squares, None), [torch.randn(16384, 256)], scenario="training")
        for name in ("EAGER", "ACTIVATION_CHECKPOINTING")
    )
    forward, backward, optimizer = (phase.latency.mean for phase in eager.phases.values())
    assert optimizer < forward < backward
    assert forward + backward + optimizer == pytest.approx(eager.latency.mean, rel=0.1)
    assert checkpointed.peak_device_memory < eager.peak_device_memory / 2
