"""A folder of weights, and the model that `load` fills with them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import pytest_alma
from pytest_alma.backends.pytorch import saved_weights
from pytest_alma.saved import self_check

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]


def test_a_method_with_tensors_outside_the_state_dict_loads_into_its_owner(measure, tmp_path):
    class Net(nn.Module):
        def __init__(self, activation=torch.tanh):
            super().__init__()
            self.layer, self.activation, self.late = nn.Linear(8, 8), activation, None
            self.basis, self.tables, self.hidden = torch.randn(8), {"shift": [torch.randn(8)]}, [nn.Linear(8, 8)]

        def predict(self, x):
            self.last_input = x
            if self.late is None:
                self.late = torch.randn(8)
            mixed = self.hidden[0](x.float() * self.basis + self.tables["shift"][0] + self.late)
            return self.activation(self.layer(mixed.to(x.dtype)))

    model, x = Net(), torch.randn(4, 8)
    expected = model.predict(x).detach()
    folder = measure("FP16", model.predict, [x], save=tmp_path).artifact
    for given in (Net(), Net().predict):
        torch.testing.assert_close(pytest_alma.load(folder, given)(x).float(), expected, atol=0.01, rtol=0)
    assert not [name for name in safetensors.torch.load_file(Path(folder, "model.safetensors")) if "last_input" in name]
    with pytest.raises(pytest_alma.UsageError, match=r"holds only weights.*load\(path, model\)"):
        pytest_alma.load(folder)
    narrower = Net()
    narrower.layer = nn.Linear(8, 3)
    with pytest.raises(pytest_alma.UsageError, match=r"not the one in .*layer.weight is \[3, 8\]"):
        pytest_alma.load(folder, narrower)
    with pytest.raises(pytest_alma.UsageError, match="has no method predict"):
        pytest_alma.load(folder, nn.Linear(8, 8))
    with pytest.raises(pytest_alma.UsageError, match=r"fails its self-check: output is off by .*code and settings"):
        pytest_alma.load(folder, Net(torch.relu))


def test_the_self_check_leaves_the_state_of_the_users_model():
    model = nn.Sequential(nn.BatchNorm1d(4))
    model.seen = torch.zeros(1)
    with self_check.state_kept(model.forward):
        model(torch.randn(8, 4))
        model.seen += 1
        model.cache = "of the generated input"
    assert (model[0].running_mean.tolist(), model.seen.tolist(), hasattr(model, "cache")) == ([0] * 4, [0], False)


@pytest.mark.parametrize(("rows", "columns"), [(16, 32), (80, 64), (128, 160)])
def test_int4_weights_are_stored_row_by_row(rows, columns):
    values = torch.randint(16, (rows, columns), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    packed = torch._convert_weight_to_int4pack_for_cpu(values, 1)
    stored = saved_weights.int4_in_rows(packed)
    assert stored.tolist() == (values[:, ::2] + 16 * values[:, 1::2]).tolist()
    assert torch.equal(saved_weights.int4_for_this_processor(stored), packed)


@pytest.mark.slow
def test_int4_weights_are_right_with_other_vector_instructions(measure, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(256, 128), torch.randn(4, 256)
    names = ("TORCHAO_QUANT_I4_WEIGHT_ONLY", "BF16+OPTIMUM_QUANTO_WI4")
    folders = [measure(name, model, [x], save=tmp_path, tolerance=0.2).artifact for name in names]
    assert [self_check.read(Path(folder))[0].outputs[0].tolerance for folder in folders] == [0.1, 0.1]
    torch.save((x, model(x).detach()), tmp_path / "call.pt")
    program = """
import sys, torch, pytest_alma
x, expected = torch.load(sys.argv[1])
for folder in sys.argv[2:]:
    print(float((pytest_alma.load(folder, torch.nn.Linear(256, 128))(x) - expected).norm() / expected.norm()))
"""
    command = [sys.executable, "-c", program, tmp_path / "call.pt", *folders]
    printed = subprocess.check_output(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"})
    assert list(map(float, printed.split())) == pytest.approx([0.065, 0.065], abs=0.02)
