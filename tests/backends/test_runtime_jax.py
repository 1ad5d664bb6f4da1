"""JAX. These need torchax, and so a torch before 2.13. Only workers may import it, as it changes torch."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, register_step
from pytest_alma.conversions import registry
from pytest_alma.errors import Unavailable
from pytest_alma.worker.timing import scheduling

pytestmark = pytest.mark.xla


@pytest.fixture(autouse=True)
def _no_steps_left_behind(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class Awkward(nn.Linear):
    def forward(self, x, ids):
        y = super().forward(x.mul_(2))
        return {"y": y.t(), "wide": ids * 2**33 + 1, "ratio": ids / 3 + y[:, 0], "half": y.bfloat16(), "mask": y > 0}


def test_types_layouts_and_shapes_are_kept_and_so_are_executables(measure, tmp_path):
    batches = [{"x": torch.randn(8, rows).t(), "ids": torch.arange(rows)} for rows in (4, 1)]

    def count_executables(model, context):
        context.verify(lambda _: f"{len(list(context.store.cache('jax').glob('*/jit_function-*')))} kept")
        return model

    register_step("COUNT", count_executables)
    result = measure("COUNT+JAX", Awkward(8, 3), batches, dynamic_shapes=True, cold_cache=True, save=tmp_path)
    assert "JAX runs one XLA executable per call on the CPU, with 1 matmul and 0 convolutions" in result.evidence
    assert "2 kept" in result.evidence
    assert "converted once for each of 2 input shapes, as JAX has no dynamic shapes" in result.notes
    assert any(note.startswith("not saved: JAX has no file form") for note in result.notes)


def on_one_core(model, context):
    @contextmanager
    def watch():
        before = scheduling.thread_times()
        yield
        ran = [times.ran for times in scheduling.since(before).values()]
        assert len(set().union(*map(os.sched_getaffinity, scheduling.thread_times()))) == 1, "several cores"
        assert max(ran) > 0.75 * sum(ran), "several threads in the pool"

    import jax

    jax.devices()  # as a user's module may, which starts a pool for all cores
    context.guard(watch)
    return model


def test_timing_waits_for_the_result_and_keeps_to_the_items_threads(measure):
    register_step("WATCH", on_one_core)
    result = measure("WATCH+JAX", nn.Linear(2048, 2048), [torch.randn(512, 2048)], timed=True)
    operations = 2 * 2048**2 * result.throughput
    assert 0 < operations < 1e12  # beyond any single core


def test_an_operator_that_torchax_lacks_is_an_error(measure):
    with pytest.raises(ConversionError, match=r"torchax cannot run aten\.special_airy_ai"):
        measure("JAX", torch.special.airy_ai, [torch.randn(4, 8)])


def tanh_in_numpy(model, context):
    import jax
    import numpy
    from torchax.ops import jaten

    jaten.op(torch.ops.aten.tanh)(lambda x: jax.pure_callback(numpy.tanh, x, x))
    return model


def test_an_operator_that_calls_back_into_python_is_an_error(measure):
    register_step("CALLBACK", tanh_in_numpy)
    with pytest.raises(ConversionError, match="would run in Python"):
        measure("CALLBACK+JAX", nn.Tanh(), [torch.randn(4, 8)])


def test_torchax_stays_out_of_the_tests_own_process(measure):
    with pytest.raises(Unavailable, match="needs isolate=True"):
        measure("JAX", *zoo.mlp(), isolate=False)
    assert "torchax" not in sys.modules


def test_the_recipe_and_the_handover_for_gpus_in_a_process_of_their_own(measure):
    program = f"""
import torch, zoo
model, (kwargs, *_) = zoo.encoder()
args, expected = (), model.eval()(**kwargs)["pooled"].detach()
{measure("JAX", *zoo.encoder()).recipe}
torch.testing.assert_close(torch.from_dlpack(output[1]), expected)

from pytest_alma.backends.jax import runtime
for dtype in (torch.float32, torch.bfloat16, torch.bool):
    tensor = torch.randn(4, 16).relu().to(dtype)[:, ::2]
    assert (runtime.through_dlpack(tensor) == runtime.through_numpy(tensor)).all()
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(zoo.__file__).parent, check=True)
