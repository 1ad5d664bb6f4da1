"""Folders that 0.1.0 saved. Each holds the layer below, except `generator`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import pytest_alma
from pytest_alma.saved import hosts

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]

SAMPLES = Path(__file__).parents[1] / "samples/folders-0.1.0"
WEIGHT, BIAS = torch.arange(512.0).sin().reshape(16, 32) / 4, torch.arange(16.0).cos()
X = torch.arange(64.0).sin().reshape(2, 32)


def sample(name, tmp_path):
    """Without the versions of its runtimes, which the checksum leaves out, so that older ones open it too."""
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["pytest_alma_manifest"] == 1
    (folder / "manifest.json").write_text(json.dumps(stored | {"versions": {}}))
    return folder


def error_of(model):
    expected = X @ WEIGHT.T + BIAS
    return float((model(X) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("name", "runtime", "error"),
    [("onnx", "onnxruntime", 1e-5), ("openvino", "openvino", 1e-5), ("fp16", "torch", 2e-3)],
)
def test_a_folder_loads_even_after_git_changed_its_line_endings(tmp_path, name, runtime, error):
    pytest.importorskip(runtime)
    folder = sample(name, tmp_path)
    for file in folder.glob("*.xml"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert error_of(pytest_alma.load(folder, nn.Linear(32, 16))) < error


def test_packed_int4_weights_load_only_on_their_kind_of_processor(tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    folder = sample("int4", tmp_path)
    if hosts.instructions() == ("x86_64", "AVX512"):
        assert error_of(pytest_alma.load(folder, nn.Linear(32, 16))) < 0.1
    monkeypatch.setattr(hosts, "instructions", lambda: ("x86_64", "AVX2"))
    with pytest.raises(pytest_alma.UsageError, match="packed for AVX512, and this machine uses AVX2"):
        pytest_alma.load(folder, nn.Linear(32, 16))


@pytest.mark.slow
def test_a_generator_writes_the_tokens_that_it_wrote(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    untrained = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    model = pytest_alma.load(sample("generator", tmp_path), untrained)
    assert model.generate(torch.tensor([[1, 17, 20, 9]]), max_new_tokens=4).tolist() == [[1, 17, 20, 9, 16, 14, 6, 23]]
