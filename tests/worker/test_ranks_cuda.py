"""Ranks over NCCL. With one GPU, only the items with a single rank run."""

import pytest
import torch
import zoo

from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.system import machine

pytestmark = pytest.mark.gpu
COMPILE = "COMPILE_INDUCTOR_DEFAULT"


@pytest.fixture(params=[1, 2])
def processes(request):
    if machine.device_count("cuda") < request.param:
        pytest.skip("needs two CUDA devices")
    return request.param


@pytest.mark.parametrize("name", ["DDP", "FSDP", "TENSOR_PARALLEL", "PIPELINE", f"FP16+FSDP+{COMPILE}"])
def test_each_rank_infers_on_its_own_gpu(measure, name, processes):
    result = measure(name, *zoo.cnn(), device="cuda", processes=processes, timed=True)
    assert [rank.device for rank in result.ranks] == [f"cuda:{number}" for number in range(processes)]
    assert all(rank.peak_device_memory for rank in result.ranks)
    assert any("over nccl" in text for text in result.evidence)
    if processes > 1:
        assert (result.communication_share > 0) == (name != "DDP")


def test_the_time_includes_the_work_that_a_rank_has_queued(measure, processes):
    layers = [torch.nn.Linear(4096, 4096) for _ in range(4)]
    batches = [torch.randn(4096, 4096)]
    result = measure(
        "TENSOR_PARALLEL", torch.nn.Sequential(*layers), batches, device="cuda", processes=processes, timed=True
    )
    assert result.speedup < 1.2 * processes


@pytest.mark.parametrize("name", ["DDP", "FSDP", "TENSOR_PARALLEL", "AUTOCAST_FP16+FSDP", f"DDP+{COMPILE}"])
def test_each_rank_trains_on_its_own_gpu(measure, name, processes):
    model, batches = zoo.mlp()
    trainee = Trainee(model, lambda model, batch: model(batch).square().mean(), None)
    result = measure(name, trainee, batches, scenario="training", device="cuda", processes=processes, timed=True)
    assert result.output_error < (0.01 if "FP16" in name else 1e-4)
    assert list(result.phases) == ["forward", "backward", "optimizer"]
    assert any("over nccl" in text for text in result.evidence)
    assert all(rank.peak_device_memory for rank in result.ranks)
    if processes > 1:
        assert 0 < result.communication_share < 1
