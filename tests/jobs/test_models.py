"""Real models as they are, through real workers."""

import copy
import dataclasses
import itertools
import random
import threading
import time
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import transformers
import zoo
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_alma import lazyload
from pytest_alma.errors import Unavailable, UsageError
from pytest_alma.jobs.calls import Call

CAPTURING = ["JIT_TRACE", "EXPORT", "ONNX_CPU"]
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Answer:
    scores: torch.Tensor
    extras: dict
    label: str = "fixed"
    absent: None = None


class Awkward(nn.Module):
    """Nested, keyword, integer and unused inputs; writes to one; returns a dataclass."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, pair, unused, *, options, repeat):
        pair.left.mul_(2)
        scores = self.linear(pair.left + pair.right) * options["scale"][0] * repeat
        return Answer(scores, {"best": scores.argmax(1), "parts": [scores[:, :2]]})


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("name", ["EAGER", "FP16", *CAPTURING])
def test_nested_inputs_and_outputs(measure, name):
    def call():
        return Call(
            (Pair(torch.randn(3, 4), torch.randn(3, 4)), torch.ones(3)),
            {"options": {"scale": [torch.rand(1)]}, "repeat": 3},
        )

    torch.manual_seed(0)
    result = measure(name, Awkward(), [call(), call()], timed=True, warmup=1)
    assert result.output_error < (0.01 if name == "FP16" else 1e-5)
    assert result.batch_size == 3


@pytest.mark.parametrize("name", ["EAGER", "BF16", *CAPTURING])
def test_a_kv_cache_goes_in_and_out_and_does_not_grow_during_timing(measure, name):
    model = tiny_gpt2()
    with torch.no_grad():
        cache = model(torch.randint(50, (2, 1020))).past_key_values  # 1024 positions exist
    result = measure(
        name, model, [{"input_ids": torch.randint(50, (2, 1)), "past_key_values": cache}], timed=True, n_samples=10
    )
    assert result.total_samples > 8
    assert cache.get_seq_length() == 1020


@pytest.mark.parametrize("name", ["TORCH_SCRIPT", "JIT_TRACE"])
def test_a_class_from_inside_the_test(measure, name):
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 2)

        def forward(self, x):
            assert x.dim() == 2
            return self.linear(x)

    assert "TorchScript graph" in measure(name, Local(), zoo.mlp()[1]).evidence[0]


@pytest.mark.parametrize("name", ["BF16", *CAPTURING])
@pytest.mark.parametrize("kind", ["method", "closure"])
def test_methods_and_plain_callables(measure, kind, name):
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))

        def encode(self, x):
            return self.layers(x)

    codec = Codec()
    model = codec.encode if kind == "method" else lambda x: codec.layers(x) + 1
    result = measure(name, model, zoo.mlp()[1])
    assert result.evidence
    assert result.recipe is None  # recipes are written for modules
    assert codec.training


@pytest.mark.parametrize("name", CAPTURING)
def test_torchs_encoder_with_padding_which_its_fused_path_sets_to_zero(measure, name):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    masks = [torch.arange(5) >= torch.tensor(lengths)[:, None] for lengths in ([5, 3], [2, 4])]
    batches = [{"src": torch.randn(2, 5, 8), "src_key_padding_mask": mask} for mask in masks]
    assert measure(name, model, batches).output_error < 1e-5


GLOBAL_NET = nn.Sequential(nn.Linear(8, 1), nn.Dropout())


def through_the_global(x):
    return sum(GLOBAL_NET(x) + GLOBAL_NET.training for _ in range(1))


def pipeline(x, expected):
    output = through_the_global(x)
    assert (output == expected).all()
    return output


def test_a_global_module_arrives_in_eval_mode_with_the_weights_that_the_test_gave_it(measure):
    nn.init.zeros_(GLOBAL_NET[0].weight)
    nn.init.constant_(GLOBAL_NET[0].bias, 7)
    assert measure("EAGER", partial(pipeline, expected=7), zoo.mlp()[1]).status == "success"


def test_a_list_of_tensors_says_how_samples_were_counted(measure):
    assert "set samples_per_call" in measure("EAGER", torch.stack, [Call(([torch.ones(3, 8)] * 5,), {})]).notes[0]


def test_a_conversion_that_cannot_take_a_method_skips(measure):
    with pytest.raises(Unavailable, match=r"TORCH_SCRIPT takes an nn\.Module or a plain callable, not a bound method"):
        measure("TORCH_SCRIPT", tiny_gpt2().generate, [torch.ones(1, 2).long()])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_parametrised_modules_reach_the_worker(measure):
    model, batches = zoo.mlp()
    scripted = torch.jit.script(model)
    assert measure("EAGER", scripted, [(batch, "label") for batch in batches]).output_error == 0
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))
    assert measure("JIT_TRACE", normed, batches).output_error < 1e-6


def endless():
    while True:
        yield torch.randn(4, 8)


LOADERS = {
    "pairs with a short last batch": (
        lambda: DataLoader(TensorDataset(torch.randn(10, 8), torch.arange(10)), 4),
        ("4x8",),
    ),
    "dicts with labels": (lambda: DataLoader([{"input": torch.randn(8), "label": 1}] * 8, 4), ("4x8",)),
    "fewer samples than a batch": (lambda: DataLoader(TensorDataset(torch.randn(3, 8)), 64), ("3x8",)),
    "varying shapes": (lambda: [torch.randn(2, length, 8) for length in (3, 5, 3)], ("2x3x8", "2x5x8")),
    "endless": (endless, ("4x8",)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders(measure, kind):
    loader, shapes = LOADERS[kind]
    result = measure("ONNX_CPU", zoo.mlp()[0], loader(), timed=True, warmup=1)
    assert result.inputs == shapes
    assert result.total_samples % result.batch_size == 0
    assert result.throughput == pytest.approx(result.total_samples / result.total_inference_time)
    assert any("short last batch" in note for note in result.notes) == ("short" in kind)


@pytest.mark.parametrize("name", CAPTURING)
def test_dynamic_shapes_make_one_conversion_serve_all(measure, name):
    batches = [torch.randn(2, length, 8) for length in (3, 5, 7, 9, 11)]
    static = measure(name, zoo.mlp()[0], batches)
    dynamic = measure(name, zoo.mlp()[0], batches, dynamic_shapes=True)
    assert (len(static.inputs), static.recompiles) == (4, 3)
    assert (len(dynamic.inputs), dynamic.recompiles) == (5, 0)


def test_a_sequence_gives_as_many_items_as_the_model_requires(measure):
    batch = (torch.ones(2, 3), torch.ones(2, 1), torch.ones(2, 7))
    assert measure("EAGER", lambda x, y, z=None: x + y, [batch]).inputs == ("2x3, 2x1",)
    assert measure("EAGER", lambda x: x, [batch], inputs=lambda b: {"x": b[2]}).inputs == ("2x7",)


@pytest.mark.parametrize("size", [1, 7])
def test_batch_size_cuts_or_repeats_only_batched_inputs(measure, size):
    result = measure(
        "EAGER", lambda x, bias: x + bias, [(torch.ones(4, 3), torch.ones(3))], batch_size=size, timed=True
    )
    assert (result.batch_size, result.inputs) == (size, (f"{size}x3, 3",))


def test_samples_per_call_sets_what_is_counted(measure):
    def model(x):
        time.sleep(0.001)  # a briefer one would get its latencies from other calls
        return x

    result = measure("EAGER", model, [torch.ones(4, 8)], samples_per_call=1000, timed=True)
    assert result.throughput * result.latency.mean == pytest.approx(1000)
    assert result.inputs == ("4x8 as 1000 samples",)


@pytest.mark.parametrize("isolate", [True, False])
def test_the_users_objects_and_state_are_the_same_afterwards(measure, isolate):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        )

    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Linear(8, 2))
    data = torch.randn(8, 8)
    weights, values, before = copy.deepcopy(model.state_dict()), data.clone(), state()
    measure(
        "FP16+JIT_TRACE",
        model,
        DataLoader(TensorDataset(data), 4, shuffle=True),
        timed=True,
        isolate=isolate,
        threads=2 if torch.get_num_threads() == 1 else 1,
        warmup=1,
    )
    measure("EAGER", model, [data], timed=True, isolate=isolate)
    assert state() == before
    assert model.training
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(data, values)


def test_lazyload_builds_the_same_random_weights_on_both_sides_and_none_here(measure):
    built = []

    def factory(width):
        built.append(width)
        return nn.Linear(8, width)

    assert measure("JIT_TRACE", lazyload(factory, width=3), zoo.mlp()[1]).output_error < 1e-6
    assert built == []


def locked_model():
    model = nn.Linear(8, 2)
    model.lock = threading.Lock()
    return model


def unseeded_model():
    model = nn.Linear(8, 2)
    model.weight.data.fill_(np.random.default_rng().random())
    return model


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (locked_model(), [torch.ones(2, 8)], "cannot be sent to a worker.*lazyload"),
        (nn.Linear(8, 2), [torch.ones(2, 5)], r"rejects its inputs \(2x5\).*cannot be multiplied"),
        (nn.Linear(8, 2), [{"inptu": torch.ones(2, 8)}], "unexpected keyword argument 'inptu'"),
        (nn.Linear(8, 2), [], "gave no batches"),
        (nn.Linear(8, 2), DataLoader(range(3), 4, drop_last=True), "drop_last=True"),
        (nn.Linear(8, 2), torch.ones(2, 8), "iterable of batches, not a Tensor"),
        (nn.Linear(8, 2), TensorDataset(torch.ones(2, 8)), "Wrap it in a DataLoader"),
        (nn.Linear(8, 2), [torch.ones(0, 8)], "no samples"),
        (nn.Linear, [torch.ones(2, 8)], "not the class Linear"),
        (lazyload(nn.Linear), [torch.ones(2, 8)], "factory raised TypeError"),
        (lazyload(unseeded_model), [torch.ones(2, 8)], "other weights each time"),
    ],
    ids=itertools.count(),
)
def test_bad_input_gets_one_clear_message(measure, model, batches, message):
    with pytest.raises(UsageError, match=message) as caught:
        measure("JIT_TRACE", model, batches)
    assert caught.value.result.status == "error"


def test_both_remedies_for_a_model_that_cannot_be_sent_work(measure):
    assert measure("JIT_TRACE", lazyload(locked_model), zoo.mlp()[1]).status == "success"
    assert measure("JIT_TRACE", locked_model(), zoo.mlp()[1], isolate=False).status == "success"
