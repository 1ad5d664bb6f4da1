"""The docs, extras and examples agree with the code."""

import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pytest_alma.conversions.registry import known_steps
from pytest_alma.settings import DEFINITIONS

ROOT = Path(__file__).parent.parent


def test_the_catalogue_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_catalogue.py"))
    assert script["page"](script["read_runs"]()) == (ROOT / "docs/catalogue.md").read_text()


def test_every_setting_is_documented():
    text = (ROOT / "docs/reference/settings.md").read_text()
    assert [name for name in DEFINITIONS if f"`{name}`" not in text] == []


def test_each_extra_installs_what_its_steps_ask_for_in_the_tested_range():
    declared = [Requirement(line) for line in metadata.requires("pytest-alma")]
    for package in {package for step in known_steps().values() for package in step.packages}:
        wanted = Requirement(package.name + package.tested)
        offered = [
            r for r in declared if r.name == wanted.name and r.marker and r.marker.evaluate({"extra": package.extra})
        ]
        assert [requirement.specifier for requirement in offered] == [wanted.specifier], package


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "options", "passed"),
    [
        ("test_cnn.py", ["--alma-select=@quick,EXPORT,CHANNELS_LAST"], 5),
        ("own_step", [], 4),
        ("test_jax.py", [], 1),
        ("test_deployment.py", ["-k", "best and EAGER or bs8"], 5),
        ("test_arrivals.py", ["-k", "rate100-ONNX"], 1),
        ("test_ranks.py", ["-k", "embed and FSDP"], 1),
        ("test_minilm.py", ["--alma-select=JIT_TRACE"], 1),
        ("test_sentiment.py", ["--alma-select=ONNX_CPU"], 1),
        ("test_encoder.py", ["--alma-select=OPENVINO_INT8", "--alma-save=models"], 1),
        ("test_diffusion.py", ["--alma-select=EAGER"], 1),
        ("test_whisper.py", ["--alma-select=EAGER"], 1),
        ("test_resnet.py", ["--alma-select=ONNX_CPU"], 1),
        ("test_train.py", ["--alma-select=ACTIVATION_CHECKPOINTING"], 1),
        ("test_generate.py", ["--alma-select=EAGER"], 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_examples_run(run_pytest, example, options, passed):
    # Beside another test, a model's threads would spend most of their time waiting for each other.
    brief = ["--alma-device=cpu", "--alma-threads=1", "--alma-max-time=0.1"]
    outcome = run_pytest(str(ROOT / "examples" / example), *brief, *options, timeout=900)
    outcome.assert_outcomes(passed=passed)
    assert all(entry["throughput"] and entry["output_error"] is not None for entry in outcome.results.values())


@pytest.mark.slow
def test_the_example_without_pytest_runs(pytester):
    outcome = pytester.run(sys.executable, ROOT / "examples/without_pytest.py")
    assert outcome.ret == 0
    outcome.stdout.fnmatch_lines(["*ONNX_CPU*"])
