"""ONNX Runtime, TVM, TensorRT and JAX on CUDA. Each test skips where its runtime is not installed."""

import pytest
import torch
import zoo
from torch import nn

from pytest_alma.conversions.selectors import select
from pytest_alma.errors import Unavailable

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(measure):
    def run(*arguments, **settings):
        try:
            return measure(*arguments, device="cuda", **settings)
        except Unavailable as missing:
            if not missing.fixable:
                raise
            pytest.skip(str(missing))

    return run


@pytest.mark.parametrize("build", [zoo.cnn, zoo.encoder])
@pytest.mark.parametrize("name", ["ONNX_GPU", "FP16+ONNX_GPU", "COMPILE_ONNXRT", "BF16+COMPILE_ONNXRT"])
def test_onnx_runtime_uses_its_cuda_provider(on_gpu, name, build):
    result = on_gpu(name, *build(), timed=True)
    assert any("CUDAExecutionProvider" in line for line in result.evidence)
    if name.startswith("FP16"):
        assert result.precision == "fp16"


def test_onnx_runtime_follows_the_tf32_setting(on_gpu):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    model, batches = nn.Linear(1024, 1024), [torch.randn(256, 1024)]
    assert on_gpu("ONNX_GPU", model, batches, tf32=False).output_error < 1e-5
    assert on_gpu("ONNX_GPU", model, batches, tf32=True).precision == "tf32"


@pytest.mark.parametrize("name", ["ONNX_GPU", "COMPILE_TVM"])
def test_callers_keep_their_own_outputs(on_gpu, name):
    assert on_gpu(name, *zoo.mlp(), callers=3, timed=True).output_error < 1e-4


@pytest.mark.parametrize("build", [zoo.cnn, zoo.encoder])
@pytest.mark.parametrize("name", ["COMPILE_TVM", "FP16+EXPORT+COMPILE_TVM"])
def test_tvm_runs_on_the_gpu(on_gpu, name, build):
    result = on_gpu(name, *build(), timed=True)
    assert result.device == "cuda"
    assert any("TVM ran 1 graph" in line for line in result.evidence)


@pytest.mark.parametrize("build", [zoo.cnn, zoo.encoder])
@pytest.mark.parametrize("conversion", select("*COMPILE_TENSORRT"), ids=lambda conversion: conversion.name)
def test_tensorrt_builds_engines(on_gpu, conversion, build):
    result = on_gpu(conversion.name, *build(), timed=True)
    assert any("TensorRT engine" in line for line in result.evidence)
    assert result.model_size


@pytest.mark.parametrize("build", [zoo.cnn, zoo.encoder])
def test_jax_runs_on_the_gpu_without_tf32(on_gpu, build):
    result = on_gpu("JAX", *build(), tf32=False, timed=True)
    assert any("one XLA executable per call on the GPU" in line for line in result.evidence)
    assert result.output_error < 1e-5
