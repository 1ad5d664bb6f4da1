"""A conversion runs the code, and gets the inputs, that its name promises."""

import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional

from pytest_alma import ConversionError, register_step
from pytest_alma.backends.shared import dynamo, evidence
from pytest_alma.conversions import registry

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_steps_left_behind(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_compilers_of_one_backend_share_no_code():
    compilers = [dynamo.Compiler("eager"), dynamo.Compiler("eager")]
    for compiler in compilers * 2:
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    assert [compiler.graphs for compiler in compilers] == [1, 1]


@slow
def test_inductor_compiles_anew_for_each_conversion_in_one_process(measure):
    register_step("BROKEN", base="COMPILE_INDUCTOR_DEFAULT", options={"post_grad_custom_post_pass": lambda _: 1 / 0})
    assert measure("COMPILE_INDUCTOR_DEFAULT", *zoo.mlp(), isolate=False).evidence
    with pytest.raises(ConversionError, match="ZeroDivisionError"):
        measure("BROKEN", *zoo.mlp(), isolate=False)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: torch._int_mm(*[torch.ones(32, 32, dtype=torch.int8)] * 2),
        lambda: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[torch.ones(1, 1, 4, 8)] * 3),
        lambda: torch._weight_int8pack_mm(torch.ones(4, 32), torch.ones(8, 32, dtype=torch.int8), torch.ones(8)),
    ],
    ids=["int8", "attention", "int8-weights"],
)
def test_private_kernels_count_as_work_left_to_pytorch(kernel):
    with pytest.raises(ConversionError, match="ran in PyTorch"):
        evidence.require_no_torch_kernels("TensorRT", kernel)


class Pixels(nn.Module):
    """With channels-last inputs, `contiguous` does nothing, and a captured `view` relies on their strides."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return functional.relu(self.convolution(x)), x.permute(0, 2, 3, 1).contiguous().view(-1, 3) * 2


def watch_layout(model, context):
    context.verify(lambda _: f"channels-last: {not context.calls[0].args[0].is_contiguous()}")
    return model


@pytest.mark.parametrize(
    ("chain", "kept"),
    [
        ("EXPORT+WATCH", True),
        ("EXPORT+WATCH+JIT_TRACE+OPTIMIZE_FOR_INFERENCE", True),
        ("EXPORT+WATCH+ONNX_CPU", False),
        ("EXPORT+WATCH+COMPILE_ONNXRT", False),
        pytest.param("EXPORT+WATCH+OPENVINO", False, marks=slow),
        pytest.param("EXPORT+WATCH+COMPILE_TVM", False, marks=slow),
        pytest.param("EXPORT+WATCH+AOT_INDUCTOR", True, marks=slow),
    ],
)
def test_channels_last_inputs_reach_the_runtimes_that_take_them_without_a_copy(measure, chain, kept):
    register_step("WATCH", watch_layout)
    result = measure(f"CHANNELS_LAST+{chain}", Pixels(), [torch.randn(2, 3, 8, 8) for _ in range(2)])
    assert f"channels-last: {kept}" in result.evidence
    assert result.output_error < 1e-4


@slow
def test_ahead_of_time_code_takes_channels_last_inputs_of_any_size(measure):
    batches = [torch.randn(2, 3, 8, 8), torch.randn(3, 3, 10, 12)]
    result = measure("CHANNELS_LAST+EXPORT+AOT_INDUCTOR", nn.Conv2d(3, 4, 3), batches, dynamic_shapes=True)
    assert result.output_error < 1e-4


def test_inputs_of_mixed_layouts_are_made_alike(measure):
    register_step("WATCH", watch_layout)
    batches = [torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)]
    result = measure("EXPORT+WATCH", Pixels(), batches)
    assert "channels-last: False" in result.evidence
    assert result.output_error < 1e-4
