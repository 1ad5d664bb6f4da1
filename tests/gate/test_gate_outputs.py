"""The outputs of one model at two commits, where each side drew its own weights."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn

from pytest_alma.gate.outputs import examples, weights
from pytest_alma.jobs.calls import Call
from pytest_alma.worker import models


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.register_buffer("scale", scale)

    def forward(self, x):
        return self.layer(x)[:, : len(self.scale)] * self.scale.float()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn(8, 16))

    def forward(self, x):
        return self.state.add_(x / 10).clone()


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = [torch.randn(16, 16), torch.randn(16, 16).to(torch.float8_e4m3fn)]

    def forward(self, x):
        return nn.functional.dropout(x.mul_(2) @ self.tables[0] @ self.tables[1].float())


@dataclass
class Pipeline:
    network: nn.Module
    table: torch.Tensor

    def __call__(self, x):
        return self.network(x) @ self.table


def drift(folder, after, before, again):
    """`again` is the model of a second run of the ref."""
    ours, theirs, second = (models.as_module(model)[0] for model in (after, before, again))
    repeated = weights.samples(second)
    samples = {name: replace(one, again=repeated[name].values) for name, one in weights.samples(theirs).items()}
    with torch.no_grad():
        examples.leave(ours, [Call((torch.randn(8, 16),), {})], samples, folder / "example.pt")
        return examples.follow(theirs, [Call((torch.randn(8, 16),), {})], folder / "example.pt", None)


@pytest.mark.parametrize(
    "build",
    [
        Remembering,
        Listed,
        lambda: Pipeline(nn.Linear(16, 16), torch.randn(16, 16)),
        lambda: Scaled(torch.randn(3)),
        lambda: Scaled(torch.tensor([1.0, -1.0]).repeat(8)[torch.randperm(16)]),
    ],
    ids=["state", "list", "dataclass", "small", "signs"],
)
def test_unchanged_code_with_other_random_weights_gives_the_same_outputs(tmp_path, build):
    torch.manual_seed(0)
    found = drift(tmp_path, build(), build(), build())
    assert (found.error, found.borrowed) == (0, True)


@pytest.mark.parametrize(
    ("after", "before"),
    [
        (torch.tensor([0.229, 0.224, 0.225]), torch.tensor([0.5, 0.4, 0.5])),
        (5e5 ** -torch.linspace(0, 1, 16), 1e4 ** -torch.linspace(0, 1, 16)),
    ],
    ids=["typed", "frequencies"],
)
def test_a_changed_constant_is_not_borrowed_with_the_random_weights(tmp_path, after, before):
    torch.manual_seed(0)
    found = drift(tmp_path, Scaled(after), Scaled(before), Scaled(before))
    assert found.borrowed
    assert found.error > 0.01


def trained(seed, noise=0.0, scale=1.0):
    weight = scale * torch.randn(16, 16, generator=torch.Generator().manual_seed(seed))
    return partial(torch.matmul, other=weight + noise * torch.randn(16, 16))


@pytest.mark.parametrize(
    "build",
    [
        lambda: (trained(1), trained(0), trained(0)),
        lambda: (trained(1, noise=0.01), trained(0, noise=0.01), trained(0, noise=0.01)),
        lambda: (trained(1, scale=2), trained(2), trained(3)),
    ],
    ids=["checkpoint", "checkpoint with noise", "initialisation"],
)
def test_weights_that_no_second_run_explains_are_not_borrowed(tmp_path, build):
    torch.manual_seed(0)
    found = drift(tmp_path, *build())
    assert not found.borrowed
    assert found.error > 0.5
