"""How a model is divided among ranks, which needs no ranks to find out."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import zoo
from torch import fx, nn

from pytest_alma.backends.distributed import data_parallel, linear_pairs, pipeline, stages
from pytest_alma.errors import Unavailable
from pytest_alma.jobs.calls import Call


class Layers(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.run = run

    def forward(self, x):
        return self.run(self, x)


EACH_ALONE = dict.fromkeys("ab", "colwise_gather_output")


@pytest.mark.parametrize(
    ("run", "plan"),
    [
        (lambda m, x: m.c(m.b(m.a(x).relu_() * 2)), {"a": "colwise", "b": "rowwise"}),
        (lambda m, x: x + m.c(nn.functional.silu(m.a(x)) * m.b(x)), {"a": "colwise", "b": "colwise", "c": "rowwise"}),
        (lambda m, x: m.b(m.a(x).softmax(-1)), EACH_ALONE),
        (lambda m, x: m.b(m.a(x) + x), EACH_ALONE),
        (lambda m, x: (hidden := m.a(x), m.b(hidden)), EACH_ALONE),
        (lambda m, x: m.b(hidden := m.a(x)) / hidden.shape[-1], EACH_ALONE),
        (lambda m, x: m.b(m.a(x)) + m.b(x), EACH_ALONE),
        (lambda m, x: m.b(m.a(x)) @ m.a.weight, {"b": "colwise_gather_output"}),
    ],
    ids=["stack", "gated", "softmax", "residual", "returned", "width-read", "called-twice", "weight-read"],
)
def test_layers_are_paired_only_where_nothing_else_sees_the_slices(run, plan):
    model = Layers(run)
    assert linear_pairs.plan(model, lambda: model(torch.ones(2, 8)), ranks=2) == plan


def test_a_width_that_does_not_divide_is_gathered():
    model = Layers(lambda m, x: m.b(m.a(x)))
    assert linear_pairs.plan(model, lambda: model(torch.ones(2, 8)), ranks=3) == EACH_ALONE


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

    def forward(self, x, scale):
        first = hidden = self.layers[0](x)
        for layer in self.layers[1:]:
            hidden = layer(hidden).tanh()
        return hidden * scale + first, first


@torch.no_grad()
@pytest.mark.parametrize("count", [1, 2, 3])
def test_stages_are_even_and_together_give_the_outputs(count):
    model, inputs = Skipping(), (torch.randn(4, 32), torch.randn(4, 1))
    parts, passed, found = stages.cut(fx.symbolic_trace(model), inputs, count), (), {}
    for part in parts:
        assert [tensor.shape for tensor in passed] == [tensor.shape for tensor in part.received]
        results = part.module(*passed, *inputs)
        passed = results[: len(part.sent)]
        found |= dict(zip(part.gives, results[len(part.sent) :], strict=True))
    torch.testing.assert_close((found[0], found[1]), model(*inputs))
    assert [len(list(part.module.parameters())) for part in parts] == [12 // count] * count
    assert 1 in parts[0].gives


def test_too_few_layers_for_the_stages_is_a_skip():
    with pytest.raises(Unavailable, match="cannot be cut into 2 stages"):
        stages.cut(fx.symbolic_trace(lambda x: (x.relu(),)), [torch.ones(2)], 2)


def test_blocks_that_share_a_weight_are_not_sharded_apart():
    model = nn.Sequential(zoo.mlp()[0], nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    model[3].weight = model[1].weight
    users = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    assert list(data_parallel._blocks(model, users)) == [model[0]]


def test_a_batch_stays_whole_if_the_model_fails_on_a_slice():
    """The mask has as many rows as the batch, by chance."""
    notes, example = [], Call((torch.ones(4, 4), torch.ones(4, 4)), {})
    slicing = pipeline._slicing(
        lambda x, mask: (x @ mask,), SimpleNamespace(adapter=SimpleNamespace(example=example), note=notes.append), 2
    )
    assert slicing.count == 1
    assert "fails on a slice" in notes[0]
