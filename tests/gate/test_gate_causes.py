from dataclasses import replace
from statistics import median

from gate_helpers import measured

from pytest_alma.gate import causes
from pytest_alma.probes import profiling
from pytest_alma.results import Part
from pytest_alma.worker.observations import BuildReport
from pytest_alma.worker.observations import OperatorCost as Cost

BEFORE = {"aten::conv2d": Cost(5e-3, 4), "aten::relu": Cost(2e-4, 4), "aten::view": Cost(1e-6, 1)}


def test_operators_are_ranked_by_the_time_that_they_added():
    after = {
        "aten::conv2d": Cost(5.2e-3, 4),  # noise
        "aten::relu": Cost(6e-4, 4),
        "aten::view": Cost(9e-6, 9),  # more calls, at no cost
        "aten::copy_": Cost(2e-3, 8),
    }
    operators, remarks = causes.explain(BEFORE, after, 6e-3, 8.6e-3)
    assert [(one.name, one.calls_before, one.calls_after) for one in operators] == [
        ("aten::copy_", 0, 8),
        ("aten::relu", 4, 4),
    ]
    assert remarks == []


def test_time_outside_the_operators_is_named():
    operators, (remark,) = causes.explain(BEFORE, BEFORE, 6e-3, 9e-3)
    assert operators == ()
    assert "from 6.00 ms to 9.00 ms, mostly outside" in remark


def test_many_small_operators_are_not_blamed_on_python():
    before = {"aten::add": Cost(20e-6, 20)}
    after = {**before, **{f"aten::op{number}": Cost(4e-6, 4) for number in range(10)}}
    assert causes.explain(before, after, 200e-6, 600e-6)[1] == []


def test_equal_eager_models_point_to_the_conversion():
    assert "look at ONNX_CPU itself" in causes.explain_by_eager(BEFORE, BEFORE, "ONNX_CPU")[1][0]


def test_one_disturbed_pass_does_not_count():
    disturbed = {**BEFORE, "aten::relu": Cost(1.0, 4)}
    assert profiling.combined([disturbed, BEFORE, BEFORE], median) == BEFORE


def test_a_runtime_or_compiled_graph_hides_its_operators():
    assert causes.shows_operators(BEFORE, 6e-3)
    assert not causes.shows_operators({"aten::detach": Cost(1e-6, 1)}, 6e-3)
    assert not causes.shows_operators({**BEFORE, "Torch-Compiled Region: 0/0": Cost(1e-4, 1)}, 6e-3)


def test_changes_in_the_conversion_are_listed():
    before = BuildReport(graph_breaks=0, layers_unconverted=0, precision="int8")
    after = replace(measured(), graph_breaks=3, layers_unconverted=2, precision="int8", recompiles=1)
    assert causes.differences(before, after) == ["layers left unconverted: 0 -> 2"]


def test_other_parts_are_listed():
    unet, vae, half = (Part(name, "OPENVINO", 0.4) for name in ("unet", "vae", "vae.decoder"))
    after = replace(measured(), parts=(replace(unet, share=0.5), Part("vae", "EAGER", 0.1), half))
    assert causes.differences(BuildReport(parts=(unet, half)), after) == []
    assert causes.differences(BuildReport(parts=(unet, vae)), after) == [
        "no longer converted in one piece: vae (OPENVINO)",
        "newly converted in one piece: vae.decoder (OPENVINO)",
    ]
    assert causes.differences(BuildReport(), after)[0] == "no longer converted in one piece: the whole model"
