"""From end to end, on models of a few layers."""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import pytest_alma
from pytest_alma import ConversionError, OutputMismatch, UnsupportedInput, UsageError, cli
from pytest_alma.conversions import registry
from pytest_alma.jobs.calls import Call
from pytest_alma.parts.weights import Freed
from pytest_alma.results.cautions import PARTIAL, of_kind

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

TEXTS = ["a SECRET cat", "two dogs", "no"]


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = (
            nn.Embedding(256, 64),
            nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64)),
        )

    def forward(self, ids, scale=1.0):
        return {"hidden": self.layers(self.table(ids)) * scale}


class Encoder:
    """No module, as pipelines are not. It spells one call in two ways, and reads a weight of its part."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.body, self.unused = Body(), nn.Linear(2, 2)

    def encode(self, texts, scale=1.0):
        ids = torch.tensor([list(text.encode().ljust(max(map(len, texts)))) for text in texts])
        hidden = self.body(ids, scale)["hidden"] + self.body.forward(scale=scale, ids=ids.flip(1))["hidden"]
        assert hidden.dtype == next(self.body.layers.parameters()).dtype == torch.float32
        return (hidden.mean(1) + self.body.table.weight[0]).detach().numpy()


def converted(result):
    return {part.name: part.conversion for part in result.parts if part.conversion != "EAGER"}


@pytest.mark.parametrize(("name", "tolerance"), [("ONNX_CPU", 1e-5), ("BF16", 0.02)])
def test_a_pipeline_is_converted_by_parts_saved_and_loaded(measure, tmp_path, name, tolerance):
    result = measure(name, Encoder().encode, [(TEXTS,)], save=tmp_path, timed=name == "ONNX_CPU")
    (part,) = result.parts
    assert (part.name, part.conversion, part.reason) == ("body", name, None)
    assert min(part.share, part.speedup) > 0
    assert part.output_error < tolerance
    assert result.evidence[0].startswith("body: ")
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())

    original = Encoder()
    encode, others = pytest_alma.load(result.artifact, original), ["a far longer text than any before"] * 5
    for texts in (others, ["x"]):
        np.testing.assert_allclose(encode(texts), Encoder().encode(texts), atol=tolerance)
    freed = [name for name, weight in original.body.named_parameters() if isinstance(weight, Freed)]
    assert freed == [f"layers.{number}.{kind}" for number in (0, 2) for kind in ("weight", "bias")]
    with pytest.raises(UnsupportedInput, match=r"body\.layers\.0\.\w+, which was freed"):
        original.body.layers(torch.ones(64))
    for wrong, message in [(None, "needs the rest"), (Encoder(1), "other values"), (original, "already holds")]:
        with pytest.raises(UsageError, match=message):
            pytest_alma.load(result.artifact, wrong)
    with original.body.table.register_forward_hook(print), pytest.raises(UnsupportedInput, match=r"^body: the hook"):
        encode(TEXTS)
    if name == "ONNX_CPU":
        other = Encoder()
        other.body.layers[1] = nn.Tanh()
        with pytest.raises(UnsupportedInput, match=r"^body: .*other values in layers\.1"):
            pytest_alma.load(result.artifact, other)(TEXTS)
        with pytest.raises(UnsupportedInput, match=r"^body: .*scale"):
            encode(TEXTS, scale=2.0)
        assert cli.main(["verify", result.artifact]) == 0
        damaged = shutil.copytree(result.artifact, tmp_path / "copy")
        next(damaged.glob("*/model.onnx")).write_bytes(b"")
        assert cli.main(["verify", str(damaged)]) == 2
        own = json.loads(next(Path(result.artifact).glob("*/manifest.json")).read_text())
        assert "onnxruntime" in own["versions"]


class Block(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.layer, self.fault = nn.Linear(256, 256), fault

    def forward(self, x):
        hidden = self.layer(x)
        if self.fault == "operator":
            hidden = hidden.cummax(-1).values
        if self.fault == "overflow":
            hidden = hidden * 1000
            hidden = hidden * hidden.pow(2).mean(-1, keepdim=True).rsqrt()
        return x + hidden.relu()


def net(fault=None):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(fault), Block())


X = torch.randn(32, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("name", "fault", "said"), [("ONNX_CPU", "operator", "cummax"), ("FP16", "overflow", "error")])
def test_auto_goes_around_a_module_that_fails_or_is_wrong(measure, name, fault, said):
    result = measure(name, net(fault), [X], parts="auto")
    assert converted(result) == {"0": name, "1.layer": name, "2": name}
    (left,) = [part for part in result.parts if part.reason]
    assert left.name == "1"
    assert said in left.reason
    assert result.recipe is None


def test_auto_leaves_a_sound_model_whole(measure):
    assert measure("FP16", net(), [X], parts="auto").parts == ()


def test_what_is_kept_stays_at_its_precision_and_the_label_is_honest(measure, tmp_path):
    result = measure("FP16", net("overflow"), [X], keep=("[01]",), save=tmp_path)
    assert converted(result) == {"2": "FP16"}
    assert "FP16 runs only" in of_kind(result.cautions, PARTIAL)[0]
    loaded = pytest_alma.load(result.artifact, net("overflow"))
    torch.testing.assert_close(loaded(X[:5]), net("overflow")(X[:5]), atol=0.01, rtol=0.01)
    assert loaded[1].layer.weight.dtype == torch.float32
    with pytest.raises(UnsupportedInput, match=r"^2: a converted part has no gradient"):
        (loaded(given := X.clone().requires_grad_()) + given).sum().backward()


def test_a_mapping_gives_a_part_its_own_conversion(measure):
    result = measure("JIT_TRACE", net(), [X], parts={"1": "BF16", "2": "EAGER"})
    assert converted(result) == {"0": "JIT_TRACE", "1": "BF16"}
    assert result.precision == "bf16"


def test_a_named_part_that_fails_is_an_error_and_so_is_a_wrong_name(measure):
    with pytest.raises(ConversionError, match=r"^1\b.*cummax"):
        measure("ONNX_CPU", net("operator"), [X], parts=("1",))
    with pytest.raises(UsageError, match=r"keep names '1\.layr', which is no module.*Did you mean '1\.layer'"):
        measure("FP16", net(), [X], keep=("1.layr",))


def test_a_broken_part_fails_although_the_labels_around_it_stay(measure):
    body = net("overflow")

    def classify(x):
        return ["large" if row.norm() > 1 else "small" for row in body(x)]

    with pytest.raises(OutputMismatch, match=r"^body: its output has a relative error"):
        measure("FP16", classify, [X], parts=("body",))


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(1, 8)

    def forward(self, x, length=None):
        if length is None:
            return self.layer(x) + torch.tensor([step**0.5 for step in range(len(x))])[:, None]
        return self.layer(x).repeat(length, 1)


@pytest.mark.parametrize("passes_length", [True, False])
def test_a_module_whose_graph_would_fix_a_size_gives_way(measure, tmp_path, passes_length):
    def pipeline():
        body = Sized()
        return lambda text: body(torch.ones(len(text), 1), len(text) if passes_length else None).detach().numpy()

    result = measure("JIT_TRACE", pipeline(), ["a"], save=tmp_path, isolate=False)
    assert converted(result) == {"body.layer": "JIT_TRACE"}
    np.testing.assert_allclose(pytest_alma.load(result.artifact, pipeline())("a dog"), pipeline()("a dog"), rtol=1e-5)
    named = measure("JIT_TRACE", pipeline(), ["a"], parts=("body",), isolate=False)
    assert any(note.startswith("body: some sizes are fixed as recorded") for note in named.notes)


def test_only_a_sound_parts_rounding_may_be_magnified(measure, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    body = net()

    def run(off, levels, **settings):
        pytest_alma.register_step(name := f"OFF_{len(registry._registered)}", lambda model, _: lambda x: model(x) * off)

        def quantise(text):
            return (body(X) * levels).round().numpy()

        return measure(name, quantise, ["cat"], parts=("body",), isolate=False, **settings)

    result = run(1 + 5e-5, 20)
    assert 1e-4 < result.output_error < 0.01
    assert any("the pipeline's own code magnifies rounding" in note for note in result.notes)
    for off, levels, settings in [(1 + 5e-4, 20, {}), (1 + 5e-5, 20, {"tolerance": 1e-4})]:
        with pytest.raises(OutputMismatch, match=r"the tolerance is 0\.0001"):
            run(off, levels, **settings)


def test_tuning_calibrates_on_what_the_pipeline_feeds_and_aims_at_its_metric(measure):
    held_out = [["one more", "and a much longer one than those"], ["tiny"]]
    right = [Encoder().encode(texts) for texts in held_out]

    def closeness(encode):
        return -max(np.abs(encode(texts) - wanted).max() for texts, wanted in zip(held_out, right, strict=True))

    calibration = [(["the quick brown fox", "jumps"],), (["over the lazy dog"] * 3,)]
    given = {"metric": closeness, "max_metric_drop": 0.05, "calibration": calibration}
    result = measure("ONNX_INT8_TUNED", Encoder().encode, [(TEXTS,)], **given)
    assert (converted(result), result.precision) == ({"body": "ONNX_INT8_TUNED"}, "int8")
    assert -0.05 < result.metric < 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ONNX_CPU", "OPENVINO", "BF16"])
def test_a_diffusion_pipeline_takes_other_steps_batches_and_seeds(measure, tmp_path, name):
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    def painter():
        torch.manual_seed(0)
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        unet = UNet2DModel(sample_size=8, block_out_channels=(32, 32), layers_per_block=1, **blocks)
        return LDMPipeline(VQModel(block_out_channels=(32,), latent_channels=3), unet, DDIMScheduler())

    def paint(pipe):
        images = pipe(batch_size=3, num_inference_steps=5, generator=torch.Generator().manual_seed(1)).images
        return np.stack(images).astype(float)

    call = Call((), {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)})
    result = measure(name, painter(), [call], save=tmp_path)
    assert converted(result)["unet"] == name
    (manifest,) = tmp_path.glob("*/*unet/manifest.json")
    assert ("usual_shapes" in manifest.read_text()) == (name == "OPENVINO")
    assert abs(paint(pytest_alma.load(result.artifact, painter())) - paint(painter())).mean() < 5


class OnAllCores(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.cores = nn.Linear(4, 4), psutil.Process().cpu_affinity()

    def forward(self, x):
        sum(range(1_000_000))  # the one busy thread would be pinned
        if not isinstance(self.body.forward, types.MethodType) and psutil.Process().cpu_affinity() != self.cores:
            raise RuntimeError("the converted call is pinned")
        return self.body(x)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_a_call_that_restarts_torchs_threads_is_not_pinned_to_the_core_that_they_would_share(measure):
    result = measure("OPENVINO", OnAllCores(), [torch.ones(2, 4)], parts=("body",), threads=2, timed=True)
    assert [(part.name, part.conversion) for part in result.parts if part.speedup] == [("body", "OPENVINO")]
