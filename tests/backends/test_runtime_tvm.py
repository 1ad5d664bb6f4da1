"""TVM's CPU kernels and their schedule."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_alma.backends.shared.graphs import Graph
from pytest_alma.backends.tvm import compiler, scheduling


class Convolutions(nn.Module):
    """Sizes that fill no whole tile, and every kind of convolution."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 20, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
        self.norm = nn.BatchNorm2d(20)
        self.norm.running_var.uniform_(0.5, 2)
        self.norm.running_mean.normal_()
        self.depthwise = nn.Conv2d(20, 20, 3, padding=1, groups=20)
        self.last = nn.Conv2d(20, 7, 1, bias=False)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.last(x + self.depthwise(x)), functional.max_pool2d(x, 2).mean((2, 3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 21)

    def forward(self, x, visible):
        y = self.linear(x)[:, None]
        cached = torch.cat([y.new_empty(0), y], dim=-2)  # as a KV cache begins
        attended = functional.scaled_dot_product_attention(y, cached, cached, visible)
        return attended, functional.gelu(y * 4), functional.gelu(y * 4, approximate="tanh"), y.tanh(), y.erf()


def test_convolutions_of_odd_sizes(measure):
    assert measure("COMPILE_TVM", Convolutions(), [torch.randn(2, 3, 13, 11)]).output_error < 2e-6


def test_attention_with_a_row_that_sees_nothing_and_the_polynomial_functions(measure):
    visible = torch.ones(2, 1, 13, 13).tril(-1).bool()
    batches = [{"x": torch.randn(2, 13, 10), "visible": visible}]
    # A worker would take three seconds to import TVM, which this process has.
    assert measure("COMPILE_TVM", Attention(), batches, isolate=False).output_error < 2e-6


class Offset(nn.Linear):
    def forward(self, x):
        x = x.flatten()[1:9]
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.slow
def test_an_input_that_is_not_aligned(measure):
    assert measure("COMPILE_TVM", Offset(8, 8), [torch.randn(4, 8)], threads=2).output_error < 2e-6


@pytest.mark.filterwarnings("ignore")
def test_products_are_tiled_vectorised_and_spread_over_threads(monkeypatch, tmp_path):
    """A rule that stops fitting leaves the plain loops, which are right but many times slower."""
    scripts, schedule = [], scheduling.scheduled

    def recorded(module):
        module = schedule(module)
        scripts.extend(function.script() for function in module.functions.values())
        return module

    monkeypatch.setattr(scheduling, "scheduled", recorded)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 10)).eval()
    with torch.no_grad():
        program = Graph("model", model, (torch.randn(7, 3, 8, 8),)).program()
        compiler.build(program, compiler.target_for(torch.device("cpu")), tmp_path / "model.so")
    products = [script for script in scripts if "packed_product" in script]
    assert len(products) == 2
    for script in products:
        assert all(mark in script for mark in (".parallel(", ".unroll(", ".vectorized(", '"local"'))


class MergedHeads(nn.Module):
    def forward(self, x):
        heads = x.view(2, 5, 3, 4).transpose(1, 2)
        merged = nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return merged.reshape(2, 5, 12).view(-1, 12)


def test_a_view_of_attention_survives_decomposition(measure):
    assert measure("COMPILE_TVM", MergedHeads(), [torch.randn(2, 5, 12)], isolate=False).output_error < 1e-5
