"""One model on two real ranks, over gloo."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import zoo
from torch import nn

from pytest_alma import register_step
from pytest_alma.conversions import registry
from pytest_alma.errors import ConversionError, OutputMismatch, Unavailable

slow = pytest.mark.slow
FAULTY = 1


def rank():
    return dist.get_rank() if dist.is_initialized() else None


class Faulty(nn.Module):
    """It communicates in each call, so the sound rank is left waiting."""

    def __init__(self, fault, folder):
        super().__init__()
        self.fault, self.folder = fault, folder

    def forward(self, x):
        if rank() is None:
            return x
        (self.folder / str(os.getpid())).touch()
        if rank() == FAULTY and self.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if rank() == FAULTY and self.fault == "hang":
            time.sleep(600)
        if rank() == FAULTY and self.fault == "error":
            raise ValueError("no such luck")
        dist.barrier()
        return x[:1] if rank() == FAULTY else x


@pytest.fixture
def own_steps(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("crash", ConversionError, "^rank 1 of 2 was killed by SIGSEGV while converting$"),
        pytest.param("error", ConversionError, "^on rank 1 of 2, a call .* no such luck", marks=slow),
        pytest.param("wrong", OutputMismatch, "^on rank 1 of 2, output has the shape", marks=slow),
        pytest.param(
            "hang", ConversionError, r"ing: rank 1 of 2 was still in forward at test_ranks.py:\d+\. ", marks=slow
        ),
    ],
)
def test_a_faulty_rank_is_named_and_no_process_is_left(measure, tmp_path, fault, error, words):
    with pytest.raises(error, match=words):
        measure("DDP", Faulty(fault, tmp_path), [torch.randn(2, 2)], processes=2, timeout=8 if fault == "hang" else 60)
    started = [int(file.name) for file in tmp_path.iterdir()]
    assert started
    assert not any(map(psutil.pid_exists, started))


class Uneven(nn.Module):
    """A call takes 5 ms, and 20 ms on the second rank. With `meets`, the first then waits for it."""

    def __init__(self, *, meets):
        super().__init__()
        self.meets = meets

    def forward(self, x):
        time.sleep(0.02 if rank() == 1 else 0.005)
        if self.meets and rank() is not None:
            dist.all_reduce(torch.ones(1))
        return x


@slow
@pytest.mark.parametrize("meets", [False, True])
def test_the_slowest_rank_sets_the_figures_and_only_waiting_for_it_is_communication(measure, meets):
    result = measure("DDP", Uneven(meets=meets), [torch.ones(4, 1)], processes=2, timed=True, max_time=0.5, warmup=2)
    assert result.latency.p50 >= 0.02
    assert result.throughput * result.latency.mean == pytest.approx(2 * 4)
    assert 0.1 < result.scaling_efficiency < 0.5
    first, second = (one.communication_share for one in result.ranks)
    assert first > max(0.4, second) if meets else first == second == 0
    assert f"{int(meets)} collective" in result.evidence[0]


@slow
@pytest.mark.parametrize(
    ("name", "collectives", "batches"),
    [("FSDP", "2 all-gather", 2), ("TENSOR_PARALLEL", "1 all-reduce", 1), ("PIPELINE", "4 send", 1)],
)
def test_each_way_to_spread_a_model(measure, tmp_path, name, collectives, batches):
    model, data = zoo.mlp()

    def metric(model):
        return model(data[0]).abs().mean()

    result = measure(name, model, data, processes=2, timed=True, metric=metric, save=tmp_path)
    assert result.output_error < 1e-5
    assert result.metric == pytest.approx(result.reference_metric)
    assert any(collectives in text for text in result.evidence)
    assert result.throughput * result.latency.mean == pytest.approx(4 * batches)
    assert result.model_size == 4 * sum(parameter.numel() for parameter in model.parameters())
    assert all(one.peak_memory and 0 < one.communication_share <= 1 for one in result.ranks)
    assert (result.artifact, len(result.ranks)) == (None, 2)


@slow
@pytest.mark.parametrize("name", ["BF16+TENSOR_PARALLEL", "PIPELINE"])
def test_a_language_model_with_tied_weights_and_a_cache_is_split(measure, name):
    result = measure(name, llama(heads=4), [{"input_ids": torch.randint(99, (2, 5))}], processes=2)
    assert result.output_error < 0.02
    assert not result.layers_unconverted


def llama(heads):
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": 8 * heads, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=heads, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


@slow
def test_heads_that_do_not_divide_are_named(measure):
    with pytest.raises(Unavailable, match=r"^the model has 9 attention heads .* among 2 ranks\. Use processes=3 or 9"):
        measure("TENSOR_PARALLEL", llama(heads=9), [torch.ones(1, 2, dtype=torch.long)], processes=2)


@slow
def test_a_plan_that_leaves_the_output_in_slices_fails(measure, own_steps):
    plan = {"0": "colwise_gather_output", "2": "colwise"}
    register_step("MY_PLAN", base="TENSOR_PARALLEL", options={"plan": plan})
    with pytest.raises(OutputMismatch, match=r"has the shape \[4, 2\], not \[4, 4\]"):
        measure("MY_PLAN", *zoo.mlp(), processes=2)


@slow
def test_the_blocks_of_a_plain_sequential_are_compiled(measure):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    result = measure("BF16+FSDP+COMPILE_INDUCTOR_DEFAULT", model, [torch.randn(2, 4)], processes=2)
    assert "inductor ran 2 compiled graphs per call" in result.evidence
