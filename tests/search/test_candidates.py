"""Which conversions AUTO tries, and on which batches."""

import ast

import pytest
import torch

from pytest_alma import UsageError, register_step
from pytest_alma.conversions import selectors
from pytest_alma.jobs import data
from pytest_alma.scenarios import GENERATION, INFERENCE
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.search import auto, batches
from pytest_alma.search.candidates import Situation, lined_up
from pytest_alma.settings import Settings, checked, resolve
from pytest_alma.system import machine

TEXT, IMAGES = frozenset({"weights", "linear"}), frozenset({"weights", "convolution", "vnni", "bf16"})


def obstacles(monkeypatch, *situation, missing=(), **more):
    monkeypatch.setattr(machine, "has_device", lambda _: True)
    monkeypatch.setattr(machine, "installed_version", lambda name: None if name in missing else "2.13")
    return {one.name: one.obstacle for one in lined_up(Situation(*situation, **more))}


def test_candidates_follow_the_layers_the_instructions_and_what_is_installed(monkeypatch):
    text = obstacles(monkeypatch, INFERENCE, "cpu", TEXT, missing=["nncf"])
    assert text["ONNX_INT8_DYNAMIC"] is None
    assert "convolutions" in text["ONNX_INT8_STATIC"]
    assert "bfloat16" in text["BF16+OPENVINO"]
    assert "VNNI" in text["EXPORT+PT2E_INT8"]
    assert 'pip install "pytest-alma[nncf]". That may be worth it' in text["OPENVINO_INT8"]
    images = obstacles(monkeypatch, INFERENCE, "cpu", IMAGES)
    assert "linear" in images["ONNX_INT8_DYNAMIC"]
    assert images["ONNX_INT8_STATIC"] is images["BF16+OPENVINO"] is None


@pytest.mark.parametrize(("features", "first"), [(TEXT, "ONNX_INT8_TUNED"), (TEXT | {"wide sums"}, "OPENVINO_INT8")])
def test_the_int8_that_suits_the_processor_is_tuned_first(monkeypatch, features, first):
    names = obstacles(monkeypatch, INFERENCE, "cpu", features)
    assert next(name for name in names if name in ("ONNX_INT8_TUNED", "OPENVINO_INT8")) == first


@pytest.mark.parametrize("device", ["cpu", "cuda:1", "mps"])
@pytest.mark.parametrize("spec", [INFERENCE, GENERATION])
def test_only_lossless_ones_with_a_file_stay_if_that_is_asked(monkeypatch, spec, device):
    found = obstacles(monkeypatch, spec, device, IMAGES, saves=True, against_loss="lossy")
    assert found
    assert all(selectors.parse(name).name == name for name in found)
    for conversion in (selectors.parse(name) for name, obstacle in found.items() if obstacle is None):
        assert conversion.has_file
        assert conversion.precision is None
        assert conversion.suits(spec)


def test_only_its_name_selects_auto_and_it_is_no_step():
    assert [one.name for one in selectors.select("auto")] == ["AUTO"]
    assert not any(one.name == "AUTO" for text in ("*", "AUTO*", "@lossless") for one in selectors.select(text))
    assert not selectors.matches("*", "AUTO")
    assert not selectors.matches("@lossless", "AUTO")
    assert resolve("AUTO", [{"max_latency": {"*": 1, "@lossless": 2}}], {}, {}).max_latency == 1
    for misuse in (
        lambda: selectors.parse("FP16+AUTO"),
        lambda: checked({"parts": {"unet": "AUTO"}}),
        lambda: register_step("auto", base="EAGER"),
    ):
        with pytest.raises(UsageError, match="AUTO"):
            misuse()


def test_the_pin_is_a_marker_with_the_settings_that_shaped_the_winner():
    given = checked({"max_metric_drop": 0.01, "dynamic_shapes": True, "keep": ["head"], "max_time": 1})
    call = ast.parse(auto.marker("OPENVINO_INT8", Settings(**given))[1:]).body[0].value
    assert ast.literal_eval(call.args[0]) == "OPENVINO_INT8"
    assert checked({one.arg: ast.literal_eval(one.value) for one in call.keywords}) | {"max_time": 1} == given


def test_the_pin_does_not_name_the_gpu_of_one_xdist_worker():
    assert auto.marker("EAGER", Settings(device="cuda:1")) == '@pytest.mark.conversions("EAGER", device="cuda")'


def divided(values, calibration=None, affordable=99):
    made = [None if one is None else [torch.full((2,), value) for value in one] for one in (values, calibration)]
    return batches.divided(
        data.of(made[0], Settings(max_batches=24, calibration=made[1]), calibrates=True), 8, affordable
    )


def values(drawn):
    return {int(batch[0]) for batch in drawn.batches}


@pytest.mark.parametrize(("count", "affordable", "timed"), [(6, 99, 4), (12, 99, 8), (100, 99, 8), (100, 0, 4)])
def test_no_timed_batch_calibrates(count, affordable, timed):
    division = divided(range(count), affordable=affordable)
    used = division.confirming
    assert division.shortage is None
    assert division.holds_back
    assert len(used.timing.batches) == timed
    assert len(used.calibration.batches) >= 2
    assert not values(used.timing) & values(used.calibration)


@pytest.mark.parametrize(
    ("given", "calibration", "shortage"),
    [
        (range(5), None, "6 different batches, and this has 5"),
        ([1] * 20, None, "6 different batches, and this has 1"),
        (range(3), [9], "4 different batches, and this has 3"),
        (range(4), [9], None),
        (range(4), range(4), "batches that do not calibrate, and calibration holds 4 timed ones"),
    ],
)
def test_too_few_batches_are_counted(given, calibration, shortage):
    assert divided(given, calibration).shortage == shortage


def test_prompts_that_chose_do_not_confirm():
    prompts = Prompts(None, [[number] * number for number in range(1, 7)], 64).as_data(Settings(), calibrates=False)
    division = batches.divided(prompts, 8, 99)
    assert not values(division.screening.timing) & values(division.confirming.timing)
    assert (division.screening.new_tokens, division.confirming.new_tokens, division.ratio) == (32, 64, 4)
