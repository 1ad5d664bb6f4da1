"""Users' own steps: entry points, variants of built-in steps, and chains."""

import os
import subprocess
import sys

import pytest
import torch
import zoo

from pytest_alma import register_step
from pytest_alma.conversions import registry
from pytest_alma.conversions.selectors import parse, select
from pytest_alma.errors import ConversionError, LimitExceeded, Unavailable, UsageError

DECORATED = """
from pytest_alma import register_step
register_step("VARIED", base="PLAIN", options={"level": 2})
@register_step("MINE", precision="fp16")
def convert(model, context):
    return model
"""


@pytest.fixture(autouse=True)
def _no_steps_left_behind(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def run_with_package(tmp_path):
    (tmp_path / "decorated.py").write_text(DECORATED)
    (tmp_path / "plain.py").write_text("def convert(model, context, level=1):\n    return model\n")
    info = tmp_path / "steps-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: steps\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pytest_alma.steps]\nMINE = decorated:convert\nPLAIN = plain:convert\n")

    def run(code):
        prelude = "from pytest_alma import register_step\nfrom pytest_alma.conversions.selectors import parse\n"
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", prelude + code], env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("first", ["pass", "import decorated"])
def test_an_entry_point_may_name_a_decorated_function(run_with_package, first):
    code = f"{first}\nprint(parse('MINE').precision, parse('VARIED').steps[0].options)"
    assert run_with_package(code) == "fp16 {'level': 2}"


def test_a_projects_steps_and_a_packages_do_not_displace_each_other(run_with_package):
    code = (
        "import plain\nregister_step('MINE', plain.convert, precision='bf16')\n"
        "print(parse('MINE').precision, parse('PLAIN').name)"
    )
    assert run_with_package(code) == "bf16 PLAIN"


@pytest.mark.parametrize(
    ("base", "options", "precision"),
    [
        ("FP16", {"dtype": "bfloat16"}, "bf16"),
        ("AUTOCAST_BF16", {"dtype": "float16"}, "fp16"),
        ("OPTIMUM_QUANTO_WI8", {"weights": "qfloat8_e5m2"}, "fp8"),
        ("OPTIMUM_QUANTO_WI8", {"activations": "qint8"}, "int8"),
        ("OPTIMUM_QUANTO_AI8WI8", {"activations": None}, "int8-weights"),
        ("TORCHAO_QUANT_I4_WEIGHT_ONLY", {"scheme": "int8_dynamic"}, "int8"),
        ("TORCHAO_AUTOQUANT_DEFAULT", {"schemes": ["int8_dynamic", "int4_weight_only"]}, "int4"),
        ("CTRANSLATE2", {"int8": True}, "int8"),
    ],
)
def test_a_variants_precision_follows_its_options(base, options, precision):
    register_step("VARIANT", base=base, options=options)
    assert parse("VARIANT").precision == precision


def test_a_variant_with_its_bases_options_has_its_precision():
    for step in registry.known_steps().values():
        register_step("VARIANT", base=step.name, options=step.options)
        assert registry.known_steps()["VARIANT"].precision == step.precision


def test_an_option_of_unknown_precision_is_refused():
    with pytest.raises(UsageError, match=r"dtype of VARIANT must be among .*'bfloat16'.*not 'int8'"):
        register_step("VARIANT", base="FP16", options={"dtype": "int8"})


@pytest.mark.parametrize(
    ("following", "evidence"),
    [("BF16", "5 weights and inputs are bfloat16"), ("JIT_TRACE", "TorchScript"), ("COMPILE_ONNXRT", "ran 1 graph")],
)
def test_a_step_that_returns_a_plain_callable_chains(measure, following, evidence):
    register_step("WRAP", lambda model, context: lambda *args: model(*args))
    result = measure(f"WRAP+{following}", *zoo.mlp())
    assert any(evidence in line for line in result.evidence)


def test_patterns_select_a_variant_behind_the_step_that_it_needs():
    register_step("MY_AOT", base="AOT_INDUCTOR")
    register_step("MY_FROZEN", base="OPTIMIZE_FOR_INFERENCE")
    assert [conversion.name for conversion in select("*MY_*")] == ["EXPORT+MY_AOT", "JIT_TRACE+MY_FROZEN"]
    assert parse("EXPORT+MY_AOT") in select("@lossless")


def my_trace(model, context, log):
    def build(path):
        with open(log, "a") as file:
            print(list(context.args[0].shape), file=file)
        torch.jit.trace(flat, context.args).save(str(path))

    flat = context.flatten(model)
    path = context.artifact("model.pt", build)
    context.verify(lambda call_model: f"{len(call_model())} output from {path.name} at level {os.environ['LEVEL']}")
    return torch.jit.load(path)


def test_a_third_party_step_can_do_what_a_built_in_one_does(measure, tmp_path):
    log = tmp_path / "builds"
    traits = {"produces": "script", "fixes_shapes": True, "environment": {"LEVEL": "2"}}
    register_step("MY_TRACE", my_trace, options={"log": str(log)}, **traits)
    batches = [torch.randn(2, length, 8) for length in (3, 5)]
    # The missed limit brings a second worker, which must find the files of the first.
    with pytest.raises(LimitExceeded, match="confirmed in a fresh worker") as caught:
        measure("MY_TRACE+OPTIMIZE_FOR_INFERENCE", zoo.mlp()[0], batches, timed=True, min_throughput=1e15)
    assert caught.value.result.evidence[0] == "1 output from model.pt at level 2"
    assert log.read_text().splitlines() == ["[2, 3, 8]", "[2, 5, 8]"]


def test_a_third_party_step_is_told_which_dimensions_vary(measure):
    def convert(model, context):
        context.note(f"varying: {context.dynamic_dimensions}")
        return model

    register_step("MINE", convert, fixes_shapes=True, supports_dynamic_shapes=True)
    batches = [torch.randn(2, length, 8) for length in (3, 5)]
    assert measure("MINE", zoo.mlp()[0], batches, dynamic_shapes=True, isolate=False).notes[-1] == "varying: [[1]]"


def test_a_third_party_steps_forms_decide_its_chains():
    register_step("MY_RUNTIME", lambda model, context: model, accepts="exported", produces="finished")
    assert [conversion.name for conversion in select("*MY_RUNTIME")] == ["EXPORT+MY_RUNTIME"]
    with pytest.raises(UsageError, match=r"not a compiled model \(which MY_RUNTIME gives\)"):
        parse("EXPORT+MY_RUNTIME+JIT_TRACE")


def test_a_missing_program_is_a_skip(measure):
    register_step("MINE", lambda model, context: model, programs="no-such-compiler")
    with pytest.raises(Unavailable, match="needs the program no-such-compiler"):
        measure("MINE", *zoo.mlp())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda context: context.verify(lambda _: {}["kernel"]), "proof that it took effect failed: KeyError"),
        (lambda context: context.verify(lambda _: False), "returned False"),
        (lambda context: context.artifact("model.bin", lambda path: None), "wrote nothing"),
        (lambda context: context.artifact("deep/model.bin", print), "is a file name"),
    ],
)
def test_a_failed_proof_or_build_fails_the_item(measure, use, message):
    register_step("MINE", lambda model, context: use(context) or model)
    with pytest.raises(ConversionError, match=message):
        measure("MINE", *zoo.mlp(), isolate=False)


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"accepts": ["module", "onnx"]}, "takes the words module, .* not 'onnx'"),
        ({"accepts": []}, "takes the words"),
        ({"produces": ["script"]}, "produces of MINE takes the words"),
        ({"fixes_shapes": "yes"}, "True or False"),
        ({"supports_dynamic_shapes": True}, "only to a step with fixes_shapes"),
        ({"environment": {"LEVEL": 2}}, "maps names to text"),
    ],
)
def test_wrong_traits_are_refused(traits, message):
    with pytest.raises(UsageError, match=message):
        register_step("MINE", lambda model, context: model, **traits)
