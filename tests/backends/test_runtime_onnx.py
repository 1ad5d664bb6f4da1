"""ONNX Runtime, directly."""

from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, lazyload, register_step
from pytest_alma.backends.onnx import sessions
from pytest_alma.conversions import registry, selectors


@pytest.fixture(autouse=True)
def _forget_steps(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize("cast", ["FP16", "BF16"])
def test_half_precision_on_a_cpu_says_that_it_ran_in_float32(measure, cast):
    result = measure(f"{cast}+ONNX_CPU", *zoo.mlp())
    assert result.precision == "fp32"
    assert f"ONNX Runtime computes this {cast.lower()} model in fp32 here" in result.notes
    assert result.output_error > 1e-5  # the weights were rounded all the same


def lower_triangle(x):
    return x.tril()


def test_options_reach_the_exporter(measure):
    register_step("OLD_OPSET", base="ONNX_CPU", options={"opset_version": 13})
    assert measure("ONNX_CPU", lower_triangle, [torch.randn(4, 4)]).output_error == 0
    with pytest.raises(ConversionError, match=r"tril.* opset version 13"):
        measure("OLD_OPSET", lower_triangle, [torch.randn(4, 4)])


@pytest.mark.slow
def test_an_opset_that_the_exporter_cannot_write_is_refused(measure):
    for opset in (9, 20):
        register_step(f"OPSET_{opset}", base="ONNX+DYNAMO_EXPORT", options={"opset_version": opset})
    assert measure("OPSET_20", lower_triangle, [torch.randn(4, 4)]).output_error == 0
    with pytest.raises(ConversionError, match=r"gave opset \d+, as it cannot convert this model to opset_version=9"):
        measure("OPSET_9", lower_triangle, [torch.randn(4, 4)])


@pytest.mark.slow
def test_the_exported_file_holds_no_path_of_the_sources(measure):
    def with_path(path):
        namespace = {}
        exec(compile("def double(x): return 2 * x.relu()", path, "exec"), namespace)
        return measure("ONNX+DYNAMO_EXPORT", namespace["double"], [torch.randn(4, 4)], cold_cache=True).model_size

    assert with_path("/a.py") == with_path(f"/{'long' * 20}/a.py")


def test_int8_counts_its_layers_and_shrinks_the_model(measure):
    plain, int8 = (measure(name, *zoo.cnn()) for name in ("ONNX_CPU", "ONNX_INT8_DYNAMIC"))
    assert (int8.precision, int8.layers_converted, int8.layers_unconverted) == ("int8", 2, 2)
    assert 1e-4 < int8.output_error < 0.05
    assert int8.model_size < 0.6 * plain.model_size


def test_int8_without_a_matmul_is_an_error(measure):
    with pytest.raises(ConversionError, match="quantised nothing"):
        measure("ONNX_INT8_DYNAMIC", nn.Conv2d(3, 4, 3), [torch.randn(1, 3, 8, 8)])


@pytest.mark.parametrize("name", ["ONNX_INT8_STATIC", "FP16+ONNX_INT8_STATIC"])
def test_static_int8_runs_every_layer_on_an_integer_kernel(measure, name):
    result = measure(name, *zoo.cnn())
    assert (result.precision, result.layers_converted, result.layers_unconverted) == ("int8", 4, 0)
    assert 1e-4 < result.output_error < 0.05


def test_static_int8_leaves_an_attention_mask_alone(measure):
    result = measure("ONNX_INT8_STATIC", *zoo.encoder())
    assert (result.layers_converted, result.layers_unconverted) == (4, 0)
    assert result.output_error < 0.05


def test_static_int8_keeps_the_weights_whose_sums_do_not_overflow(measure):
    layer = nn.Conv2d(64, 4, 1, bias=False)
    nn.init.ones_(layer.weight)
    model = nn.Sequential(nn.ReLU(), layer)
    assert measure("ONNX_INT8_STATIC", model, [torch.rand(2, 64, 4, 4) / 4 + 0.75]).output_error < 0.01


def test_static_int8_without_a_layer_is_an_error(measure):
    with pytest.raises(ConversionError, match="no layer was quantised"):
        measure("ONNX_INT8_STATIC", nn.LayerNorm(8), [torch.randn(2, 8)])


def test_autocast_on_a_cpu_says_that_it_ran_in_float32(measure):
    assert measure("AUTOCAST_FP16+ONNX_CPU", *zoo.mlp()).precision == "fp32"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_layer_on_another_provider_is_an_error(tmp_path):
    model, batches = zoo.mlp()
    torch.onnx.export(model, (batches[0],), tmp_path / "model.onnx", dynamo=False)
    settings, inputs = SimpleNamespace(tf32=False), SimpleNamespace(is_part=False)
    context = SimpleNamespace(threads=1, device=torch.device("cpu"), settings=settings, inputs=inputs)
    session = sessions.open_file(tmp_path / "model.onnx", context)
    with pytest.raises(ConversionError, match="has no kernel for 2 Gemm"):
        sessions.require_heavy_work_on("CUDAExecutionProvider", session, context)


def test_a_runtime_that_cannot_list_its_providers_work_says_so():
    notes = []
    sessions.require_heavy_work_on("CUDAExecutionProvider", object(), SimpleNamespace(note=notes.append))
    assert ["cannot say whether it left operators to the CPU" in note for note in notes] == [True]


def test_each_device_needs_one_extra():
    for device, extra in (("cpu", "onnx"), ("cuda", "onnx-gpu")):
        assert {package.extra for package in selectors.parse("COMPILE_ONNXRT").packages(device)} == {extra}


class Scores(nn.Module):
    def forward(self, unused, x, keep):
        return x.t() * 2, (x > 0) & keep, x.argmax(1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_binding_by_pointer_gives_fresh_outputs_of_the_right_types(tmp_path):
    """The GPU's route, on the CPU."""
    inputs = torch.zeros(1), torch.randn(5, 3).t(), torch.rand(3, 5) > 0.5
    path = tmp_path / "model.onnx"
    torch.onnx.export(Scores(), inputs, path, dynamo=False, input_names=["input_0", "input_1", "input_2"])
    assert len(onnx.load(path).graph.input) == 2
    run = sessions.through_pointers(onnxruntime.InferenceSession(path), torch.device("cpu"))
    first = run(*inputs)
    run(inputs[0], -inputs[1], ~inputs[2])
    torch.testing.assert_close(first, Scores()(*inputs))


class Huge(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(2**18, 1100, _weight=torch.empty(2**18, 1100)) for _ in range(2))
        for number, table in enumerate(self.tables):
            table.weight.data.fill_(number + 1)[:8].normal_()

    def forward(self, ids):
        return self.tables[0](ids) * self.tables[1](ids)


@pytest.mark.slow
def test_a_model_over_two_gigabytes(measure):
    result = measure("ONNX_CPU", lazyload(Huge), [torch.tensor([[1, 5, 2**18 - 1]])])
    assert result.model_size > 2**31
    assert result.output_error < 1e-6
