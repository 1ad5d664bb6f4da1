"""Each format's file, through `load` and through its snippet, on the real runtimes."""

import json
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import zoo
from torch import nn

import pytest_alma
from pytest_alma.errors import UsageError
from pytest_alma.saved import loading

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]

TAKES_ARRAYS = ("onnx", "openvino", "tvm")


def manifest_of(result):
    return json.loads(Path(result.artifact, "manifest.json").read_text())


def run_snippet(result, batch, model):
    arrays = manifest_of(result)["format"] in TAKES_ARRAYS
    scope = {"model": model, **{name: x.numpy() if arrays else x for name, x in batch.items()}}
    exec(result.snippet, scope)
    outputs = scope["outputs"]
    listed = outputs.values() if hasattr(outputs, "values") else outputs
    return [torch.as_tensor(x if torch.is_tensor(x) or not hasattr(x, "numpy") else x.numpy()) for x in listed]


def worst_error(outputs, expected):
    return max(float((x.float() - y).norm() / y.norm()) for x, y in zip(outputs, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("ONNX_CPU", "model.onnx"),
        ("ONNX_INT8_TUNED", "model.onnx"),
        ("OPENVINO", "model.xml"),
        ("EXPORT", "model.pt2"),
        ("JIT_TRACE", "model.pt"),
        ("BF16", "model.safetensors"),
        *(
            pytest.param(name, file, marks=slow)
            for name, file in {
                "ONNX+DYNAMO_EXPORT": "model.onnx",
                "ONNX_INT8_DYNAMIC": "model.onnx",
                "ONNX_INT8_STATIC": "model.onnx",
                "OPENVINO_INT8": "model.xml",
                "FP16+ONNX_CPU": "model.onnx",
                "EXPORT+AOT_INDUCTOR": "model.pt2",
                "EXPORT+AI8WI8_FLOAT_QUANTIZED": "model.pt2",
                "TORCH_SCRIPT": "model.pt",
                "JIT_TRACE+OPTIMIZE_FOR_INFERENCE": "model.pt",
                "AUTOCAST_BF16": "model.safetensors",
                "TORCHAO_INT8_DYNAMIC": "model.safetensors",
                "OPTIMUM_QUANTO_WI8": "model.safetensors",
                "EXPORT+COMPILE_TVM": "model.so",
            }.items()
        ),
    ],
)
def test_the_file_and_its_snippet_give_the_outputs_that_were_checked(measure, tmp_path, name, file):
    model, (batch, *_) = zoo.scorer()
    result = measure(name, model, [batch], save=tmp_path)
    assert result.artifact, result.notes
    assert Path(result.artifact, file).is_file()
    with torch.no_grad():
        expected = model.eval()(**batch)

    def untrained():
        return zoo.Scorer() if file == "model.safetensors" else None

    at_once = 8 if name == "EXPORT" else 1  # torch's reader of these files is not made for threads
    with ThreadPoolExecutor(at_once) as threads:
        *_, saved = threads.map(lambda _: pytest_alma.load(result.artifact, untrained()), range(at_once))
    outputs = saved(**dict(reversed(batch.items())))
    assert list(outputs) == ["logits", "hidden"]
    # Another build of an int8 model, or the float model, would have another error.
    assert worst_error(outputs.values(), expected.values()) == pytest.approx(result.output_error, rel=0.01, abs=1e-6)
    assert len(result.snippet.splitlines()) <= 10
    torch.testing.assert_close(run_snippet(result, batch, untrained()), list(outputs.values()), check_dtype=False)
    assert loading.verify(Path(result.artifact), untrained())
    (build,) = manifest_of(result)["builds"]
    assert [port["name"] for port in (*build["inputs"], *build["outputs"])] == [*batch, "logits", "hidden"]


@pytest.mark.parametrize("name", ["ONNX_CPU", pytest.param("OPENVINO", marks=slow)])
def test_a_dynamic_file_has_the_models_names_and_takes_new_sizes_with_the_runtime_alone(measure, tmp_path, name):
    model, batches = zoo.scorer()
    result = measure(name, model, batches, dynamic_shapes=True, save=tmp_path)
    ports = "session.get_inputs() + session.get_outputs()" if name == "ONNX_CPU" else "model.inputs + model.outputs"
    program = f"""
import json, sys, numpy
sys.modules["torch"] = sys.modules["pytest_alma"] = None
input_ids = numpy.arange(44).reshape(4, 11)
token_type_ids = input_ids % 3
{result.snippet}
print(json.dumps([[getattr(port, "name", None) or port.any_name for port in {ports}], outputs[0].tolist()]))
"""
    names, logits = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert names == ["input_ids", "token_type_ids", "logits", "hidden"]
    ids = torch.arange(44).reshape(4, 11)
    torch.testing.assert_close(torch.tensor(logits), model(ids, ids % 3)["logits"].detach())


@slow
@pytest.mark.parametrize("name", ["EXPORT", "JIT_TRACE", "EXPORT+AOT_INDUCTOR"])
def test_a_fresh_process_loads_the_file_without_the_models_source(measure, tmp_path, name):
    model, batches = zoo.scorer()
    result = measure(name, model, batches, dynamic_shapes=True, save=tmp_path)
    program = f"""
import sys, torch, pytest_alma
sys.modules["zoo"] = None
saved, batches = pytest_alma.load({result.artifact!r}), [torch.arange(4 * n).reshape(4, n) for n in (11, 1)]
print([saved(ids, ids % 3)["logits"].tolist() for ids in batches])
"""
    answers = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    for length, logits in zip((11, 1), answers, strict=True):
        ids = torch.arange(4 * length).reshape(4, length)
        torch.testing.assert_close(torch.tensor(logits), model(ids, ids % 3)["logits"].detach())


def test_each_fixed_shape_has_a_file_and_any_other_call_is_refused(measure, tmp_path):
    model, batches = zoo.scorer()
    saved = pytest_alma.load(measure("JIT_TRACE", model, batches, save=tmp_path).artifact)
    for batch in batches:
        torch.testing.assert_close(saved(*batch.values()), model(**batch))
    ids = torch.zeros(4, 11, dtype=torch.long)
    with pytest.raises(UsageError, match=r"built for input_ids \[4, 6\].*is \[4, 11\].*dynamic_shapes=True"):
        saved(ids, ids)
    with pytest.raises(UsageError, match="token_type_ids is missing"):
        saved(ids)
    with pytest.raises(UsageError, match="input_ids must be int64, not float32"):
        saved(ids.float(), ids)
    with pytest.raises(UsageError, match="converted without scale"):
        saved(**batches[0], scale=2.0)


def test_nested_arguments_and_outputs_keep_their_structure(measure, tmp_path):
    Pair = namedtuple("Pair", "total parts")

    class Nested(nn.Module):
        def forward(self, pair, options):
            return Pair(pair[0] - pair[1] * options["weight"], [pair[0].relu(), None])

    pair, options = [torch.randn(2, 3), torch.randn(2, 3)], {"weight": torch.randn(2, 3)}
    result = measure("ONNX_CPU", Nested(), [{"pair": pair, "options": options}], save=tmp_path)
    outputs = pytest_alma.load(result.artifact)(pair, options=options)
    torch.testing.assert_close(outputs.total, pair[0] - pair[1] * options["weight"])
    assert outputs.parts[1] is None
    assert '"pair_0": pair_0, "pair_1": pair_1, "options_weight": options_weight' in result.snippet


@slow
def test_channels_last_weights_run_with_torch_alone(measure, tmp_path):
    model, (images, *_) = zoo.cnn()
    result = measure("CHANNELS_LAST", model, [images], save=tmp_path)
    scope = {"model": zoo.cnn()[0], "input": images}
    nn.init.zeros_(scope["model"][0].weight)
    exec(result.snippet, scope)
    assert "pytest_alma" not in scope
    assert scope["model"][0].weight.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(scope["outputs"], model.eval()(images))


@slow
@pytest.mark.parametrize(
    ("name", "relative"), [("COMPILE_INDUCTOR_DEFAULT", "EXPORT+AOT_INDUCTOR"), ("COMPILE_ONNXRT", "ONNX_CPU")]
)
def test_a_compiled_model_names_its_nearest_relative_with_a_file(measure, tmp_path, name, relative):
    result = measure(name, *zoo.mlp(), save=tmp_path)
    assert (result.artifact, list(tmp_path.iterdir())) == (None, [])
    hint = f"it ran as one graph, and its nearest relative with a file is {relative} (not tried)"
    assert f"not saved: torch.compile has no file form; {hint}" in result.notes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ONNX_GPU", "EXPORT+COMPILE_TENSORRT", "EXPORT+AOT_INDUCTOR", "JIT_TRACE", "FP16"])
def test_a_file_for_the_gpu_and_its_snippet_give_the_models_outputs(measure, tmp_path, name):
    model, (batch, *_) = zoo.scorer()
    result = measure(name, model, [batch], device="cuda", save=tmp_path)
    assert result.artifact, result.notes
    expected = [x.detach() for x in model(**batch).values()]
    loaded = pytest_alma.load(result.artifact, zoo.Scorer())(**batch).values()
    given = batch if name == "ONNX_GPU" else {key: x.cuda() for key, x in batch.items()}
    for outputs in (loaded, run_snippet(result, given, zoo.Scorer())):
        assert worst_error([x.cpu() for x in outputs], expected) < 0.005
