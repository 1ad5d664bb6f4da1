"""What ONNX Runtime, OpenVINO and TVM have in common, directly and behind torch.compile."""

import os

import pytest
import torch
import zoo
from torch import nn

from pytest_alma import ConversionError, register_step
from pytest_alma.conversions import registry

slow = pytest.mark.slow
DIRECT = ["ONNX_CPU", "OPENVINO", pytest.param("ONNX+DYNAMO_EXPORT", marks=slow)]
COMPILED = ["COMPILE_ONNXRT", pytest.param("COMPILE_OPENVINO", marks=slow), pytest.param("COMPILE_TVM", marks=slow)]


class Awkward(nn.Module):
    """An unused input, one that is given back, one that is written to, and the same output twice."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, unused, x, passed, scratch):
        y = self.linear(x) + scratch.mul_(2)
        return {"y": y, "again": y, "passed": passed, "positive": y > 0}


@pytest.mark.parametrize("name", DIRECT + COMPILED)
def test_unused_returned_and_overwritten_inputs(measure, name):
    batches = [{key: torch.randn(4, 8) for key in ("unused", "x", "passed", "scratch")} for _ in range(2)]
    assert measure(name, Awkward(), batches).output_error < 1e-5


@pytest.mark.parametrize("name", [*DIRECT, pytest.param("EXPORT+ONNX_CPU", marks=slow)])
def test_dynamic_shapes_need_one_conversion(measure, name):
    model = nn.Sequential(nn.Linear(8, 8), nn.Flatten())
    result = measure(name, model, [torch.randn(2, 3, 8), torch.randn(5, 7, 8)], dynamic_shapes=True)
    assert result.recompiles == 0
    assert result.output_error < 1e-5


@pytest.mark.parametrize("name", ["OPENVINO", "COMPILE_ONNXRT", pytest.param("COMPILE_TVM", marks=slow)])
def test_callers_keep_their_own_outputs(measure, name):
    result = measure(name, *zoo.mlp(), callers=3, timed=True)
    assert result.output_error < 1e-5
    assert result.throughput > 0


class Broken(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.parametrize("name", COMPILED)
def test_layers_that_share_a_captured_graph_keep_their_own_weights(measure, name):
    result = measure(name, nn.Sequential(*(Broken(8, 8) for _ in range(3))), [torch.randn(4, 8)])
    assert result.output_error < 1e-5
    assert result.graph_breaks
    assert any("ran 6 graphs per call" in line for line in result.evidence)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(4, 8))

    def forward(self, x):
        self.last.copy_(x * 2)
        torch._dynamo.graph_break()
        return self.last + 1


def test_a_buffer_that_the_model_writes_is_no_constant(measure):
    assert measure("COMPILE_ONNXRT", Stateful(), [torch.randn(4, 8) for _ in range(3)]).output_error < 1e-6


class Escapes(nn.Linear):
    def forward(self, x):
        return torch.compiler.disable(super().forward)(x).relu()


def test_a_matmul_left_to_pytorch_is_an_error(measure):
    with pytest.raises(ConversionError, match=r"ran in PyTorch, not in ONNX Runtime \(aten::addmm"):
        measure("COMPILE_ONNXRT", Escapes(8, 8), [torch.randn(4, 8)])


def test_a_model_that_is_never_captured_is_an_error(measure):
    with pytest.raises(ConversionError, match="OpenVINO ran no graph"):
        measure("COMPILE_OPENVINO", Uncaptured(), [torch.randn(4, 8)])


class Uncaptured(nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        return x.relu()


def zeta(x):
    return torch.special.zeta(x.abs() + 2, 3)


@pytest.mark.parametrize("name", COMPILED)
def test_an_operator_that_the_runtime_lacks_is_named_in_one_line(measure, name):
    with pytest.raises(ConversionError, match="zeta") as caught:
        measure(name, zeta, [torch.randn(4, 8)])
    assert "\n" not in str(caught.value)


def test_openvino_reports_the_precision_of_its_kernels(measure):
    """The CPU's features do not tell: with AVX-512 and no bfloat16 instructions, OpenVINO emulates those."""
    model = nn.Linear(64, 64, bias=False)
    nn.init.eye_(model.weight)
    # bfloat16 has no number between 256 and 258, so the sum of 256 and 1 shows what the second layer was given.
    model.weight.data[:, 0] = 1
    second = nn.Linear(64, 64, bias=False)
    second.weight.data = torch.eye(64) - torch.eye(64)[:1]
    batch = torch.ones(8, 64).index_fill(1, torch.tensor(0), 256)
    result = measure("BF16+OPENVINO", nn.Sequential(model, nn.ReLU(), second), [batch], tolerance=2)
    rounded = result.output_error > 0.5
    assert result.precision == ("bf16" if rounded else "fp32")
    assert any("in fp32" in note for note in result.notes) != rounded


def test_openvino_takes_properties_as_options(measure, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_step("MISSPELT", base="OPENVINO", options={"NO_SUCH_PROPERTY": 1})
    with pytest.raises(ConversionError, match="NO_SUCH_PROPERTY"):
        measure("MISSPELT", *zoo.mlp())


@slow
def test_no_runtime_leaves_telemetry_files_in_the_home_folder(measure, monkeypatch, tmp_path):
    for variable in ("CI", "NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("OPENVINO", "OPENVINO_INT8", "ONNX_CPU"):
        measure(name, *zoo.mlp(), cold_cache=True)
    assert list(tmp_path.rglob("*")) == []


@slow
@pytest.mark.parametrize("name", ["COMPILE_ONNXRT", "COMPILE_OPENVINO", "COMPILE_TVM"])
def test_in_process_runs_leave_no_state_and_share_no_weights(measure, name):
    variables = {key: value for key, value in os.environ.items() if key.startswith(("TVM", "CI"))}
    for seed in range(2):
        torch.manual_seed(seed)
        assert measure(name, nn.Linear(8, 8), [torch.randn(4, 8)], isolate=False).output_error < 1e-5
    assert torch.backends.mha.get_fastpath_enabled()
    assert {key: value for key, value in os.environ.items() if key.startswith(("TVM", "CI"))} == variables


class StartsACache(nn.Module):
    def forward(self, x):
        return torch.cat([torch.tensor([]), x * 2], dim=-2)


@slow
def test_an_exported_cache_that_starts_empty(measure):
    assert measure("EXPORT+COMPILE_OPENVINO", StartsACache(), [torch.randn(2, 3, 4)]).output_error == 0
