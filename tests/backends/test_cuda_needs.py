"""What TVM and AOT inductor need on CUDA, as far as a CPU can show it."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import tvm
from torch import nn
from torch.utils import cpp_extension

from pytest_alma.backends.inductor import ahead_of_time
from pytest_alma.backends.shared.graphs import Graph
from pytest_alma.backends.tvm import compiler, runtime
from pytest_alma.errors import Unavailable

ON_CUDA = SimpleNamespace(device=torch.device("cuda"))


def advice(convert):
    with pytest.raises(Unavailable) as skip:
        convert(nn.ReLU(), ON_CUDA)
    assert skip.value.fixable
    return str(skip.value)


@pytest.mark.parametrize("home", [None, "/no/such/toolkit"])
def test_aot_inductor_without_the_toolkit_is_a_skip(monkeypatch, home):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", home)
    assert "install it, or set CUDA_HOME" in advice(ahead_of_time.compile_ahead)


def test_tvm_names_each_thing_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(tvm.runtime, "enabled", lambda _: False)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "absent"))
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert "needs libcudart.so.13" in advice(runtime.compile_model)
    monkeypatch.setattr(tvm.runtime, "enabled", lambda _: True)
    assert "install it, or set CUDA_PATH" in advice(runtime.compile_model)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    assert "pip install cuda-bindings" in advice(runtime.compile_model)
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    runtime._require_cuda_software()
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE")
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", ModuleType("nvrtc"))
    runtime._require_cuda_software()


class OnACard(torch.Tensor):
    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def detach(self):
        raise AssertionError("TVM was given a weight that is not on the CPU")


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.scale = torch.ones(4)

    def forward(self, x):
        return super().forward(x) * self.scale + self.shift


@pytest.mark.filterwarnings("ignore")
def test_tvm_binds_only_weights_that_are_on_the_cpu(monkeypatch):
    fold, moved = compiler._fold_constants, []

    def fold_on_a_card(program):
        fold(program)
        for held in (program.state_dict, program.constants):
            held.update({name: value.as_subclass(OnACard) for name, value in held.items()})
            moved.extend(held)

    monkeypatch.setattr(compiler, "_fold_constants", fold_on_a_card)
    model = Scaled()
    module = compiler.relax_module(Graph("model", model, (torch.ones(2, 4),)).program())
    assert (len(moved), len(module["main"].params)) == (4, 1)
    assert type(model.weight) is nn.Parameter
