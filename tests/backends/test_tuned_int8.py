"""int8 that keeps quality, on ONNX Runtime and on OpenVINO."""

import time
from pathlib import Path

import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, LimitExceeded
from pytest_alma.backends.shared.processor import sums_can_overflow
from pytest_alma.conversions import selectors
from pytest_alma.results import cautions

slow = pytest.mark.slow
BOTH = ["ONNX_INT8_TUNED", "OPENVINO_INT8"]
# NNCF takes seconds to import.
QUICK_ON_ONNX = ["ONNX_INT8_TUNED", pytest.param("OPENVINO_INT8", marks=slow)]


class Planted(nn.Module):
    """The fragile layer's output is a small difference of large terms, which no smoothing can save."""

    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fragile, self.third, self.last = layer(16, 32), layer(64, 32), layer(32, 32), layer(32, 8)
        for one in self.children():
            one.bias.data /= 10  # these would decide every label
        large = 30 * torch.randn_like(self.fragile.weight[:, :32])
        self.fragile.weight.data += torch.cat([large, -large], 1)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last(self.third(self.fragile(torch.cat([hidden, hidden], 1)).relu()).relu())


def convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def samples(seed, *shape):
    return list(torch.randn(4, 16, 16, *shape, generator=torch.Generator().manual_seed(seed)))


def agreement_with(model):
    data = torch.cat(samples(3))
    labels = model(data).argmax(1)

    def agreement(model):
        return torch.cat([model(part).argmax(1) for part in data.split(24)]).eq(labels).float().mean()

    return agreement


def said(result, words):
    return [note for note in result.notes if words in note]


def optimism(result):
    return " ".join(cautions.of_kind(result.cautions, cautions.OPTIMISTIC))


def test_both_are_quantised_rows():
    assert set(BOTH) <= {conversion.name for conversion in selectors.select("@quantized")}


@pytest.mark.parametrize("name", QUICK_ON_ONNX)
@pytest.mark.parametrize("model", [zoo.cnn, zoo.encoder])
def test_a_harmless_model_runs_every_layer_on_an_int8_kernel(measure, name, model):
    result = measure(name, *model())
    assert (result.precision, result.layers_converted, result.layers_unconverted) == ("int8", 4, 0)
    assert "4 of 4 layers on int8 kernels" in result.evidence
    assert 1e-4 < result.output_error < 0.05
    assert not said(result, "in float")
    assert "error is optimistic" in optimism(result)


@pytest.mark.parametrize("name", QUICK_ON_ONNX)
def test_a_harmful_convolution_is_found_by_the_error_budget(measure, name):
    result = measure(name, Planted(convolution), samples(1, 6, 6), calibration=samples(2, 6, 6))
    assert said(result, "left 1 of 4 layers in float to meet the error budget of 0.05, the worst first: fragile")
    assert (result.layers_converted, result.layers_unconverted) == (3, 1)
    assert 1e-4 < result.output_error < 0.05
    assert not optimism(result)


@pytest.mark.parametrize("name", BOTH)
def test_a_harmful_matmul_is_found_by_the_metric_which_is_then_optimistic(measure, name):
    model = Planted(nn.Linear)
    result = measure(name, model, samples(1), calibration=samples(2), metric=agreement_with(model), min_metric=0.9)
    assert said(result, "left 1 of 4 layers in float to meet the metric's limit of 0.9, the worst first: fragile")
    assert (result.layers_converted, result.layers_unconverted) == (3, 1)
    assert result.metric >= 0.9
    assert "metric is optimistic" in optimism(result)


def test_a_metric_without_a_limit_decides_nothing(measure):
    model = Planted(nn.Linear)
    result = measure("ONNX_INT8_TUNED", model, samples(1), calibration=samples(2), metric=agreement_with(model))
    assert said(result, "to meet the error budget")
    assert not optimism(result)


@pytest.mark.parametrize("name", QUICK_ON_ONNX)
def test_outliers_are_smoothed_so_that_no_layer_returns_to_float(measure, name):
    torch.manual_seed(0)
    model, sizes = nn.Linear(16, 8, bias=False), torch.tensor([50.0] + [1] * 15)  # NNCF divides by at most 100
    model.weight.data /= sizes
    result = measure(name, model, [x * sizes for x in samples(1)])
    assert result.layers_converted == 1
    assert result.output_error < 0.05


@slow
def test_openvino_does_not_cut_off_channels_that_were_quiet_in_calibration(measure):
    torch.manual_seed(0)
    calibration = [x * torch.tensor([0.01] * 8 + [1] * 8) for x in samples(2)]
    assert measure("OPENVINO_INT8", nn.Linear(16, 64), samples(1), calibration=calibration).output_error < 0.1


def test_a_limit_that_cannot_be_met_is_missed_by_a_model_that_is_still_int8(measure):
    model, (batch, *_) = zoo.mlp()
    exact = model(batch).detach()
    with pytest.raises(LimitExceeded, match="metric"):
        measure("ONNX_INT8_TUNED", model, [batch], metric=lambda m: -(m(batch) - exact).norm(), max_metric_drop=1e-5)


def test_an_error_budget_that_cannot_be_met_is_named(measure):
    layer = Planted(nn.Linear).fragile
    layer.bias.data += 1
    result = measure("ONNX_INT8_TUNED", layer, [torch.randn(16, 32).repeat(1, 2) / 4])
    assert result.output_error > 0.05
    assert said(result, "tuning cannot meet the error budget of 0.05: with only 1 of 1 layer in int8")


@slow
def test_a_slow_metric_ends_the_search_and_not_the_item(measure):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)))  # the whole search would run the metric five times
    measure("ONNX_INT8_TUNED", model, samples(1))  # the workers' start must not use up the timeout
    batch = samples(1)[0]
    exact = model(batch).detach()

    def slow_closeness(model):
        time.sleep(3)
        return -(model(batch) - exact).norm()

    with pytest.raises(LimitExceeded, match="metric"):
        measure("ONNX_INT8_TUNED", model, samples(1), metric=slow_closeness, max_metric_drop=1e-9, timeout=15)


class Masked(nn.Module):
    """Attention whose hidden positions hold noise that int8 cannot follow."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.noise = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, attention_mask):
        shown, hidden = attention_mask.bool(), self.inner(x)[:, None]
        attended = nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, shown[:, None, None])[:, 0]
        return attended + ~shown[..., None] * (1000 * self.noise(x)).sin()


def masked_batch(*lengths):
    torch.manual_seed(1)
    return torch.randn(len(lengths), 6, 16), (torch.arange(6) < torch.tensor(lengths)[:, None]).long()


def test_tuning_leaves_out_what_the_output_check_does(measure):
    result = measure("ONNX_INT8_TUNED", Masked(), [masked_batch(6, 2, 4)])
    assert result.layers_unconverted == 0
    assert result.output_error < 0.05


class Attention(Masked):
    def forward(self, x, shown):
        hidden = self.inner(x)[:, None]
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, shown.bool()[:, None, None])


def test_a_row_that_is_masked_entirely_still_gives_zeros(measure):
    assert measure("ONNX_INT8_TUNED", Attention(), [masked_batch(6, 0, 4)]).output_error < 0.05


@pytest.mark.parametrize("name", QUICK_ON_ONNX)
def test_a_model_without_a_layer_is_an_error(measure, name):
    with pytest.raises(ConversionError, match="no layer was quantised"):
        measure(name, nn.LayerNorm(8), [torch.randn(2, 8)])


class Projected(Attention):
    def forward(self, x, shown):
        return self.noise(super().forward(x, shown))


@slow
@pytest.mark.parametrize(("length", "is_long"), [(8, False), (64, True)])
def test_openvino_rounds_only_long_attention_and_counts_it_as_no_layer(measure, tmp_path, length, is_long):
    batches = [(torch.randn(2, size, 16), torch.ones(2, size)) for size in (length, length + 1)]
    result = measure("OPENVINO_INT8", Projected(), batches, dynamic_shapes=True, save=tmp_path)
    roundings = Path(result.artifact, "model.xml").read_text().count('type="FakeQuantize"')
    assert (roundings > 2) == (is_long and not sums_can_overflow())
    assert (result.layers_converted, result.layers_unconverted) == (2, 0)
