"""A scenario is one folder."""

import ast
import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from report_samples import paired

import pytest_alma
from pytest_alma.reports import outputs, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import Latency, Phase, results_file
from pytest_alma.scenarios import SPECS

ROOT = Path(pytest_alma.__file__).parent


def files_with(is_telling):
    files = [file for file in ROOT.rglob("*.py") if "scenarios" not in file.relative_to(ROOT).parts]
    found = (file for file in files if any(map(is_telling, ast.walk(ast.parse(file.read_text())))))
    return {file.relative_to(ROOT).as_posix() for file in found}


def test_nothing_outside_its_folder_spells_its_name():
    found = files_with(lambda node: isinstance(node, ast.Constant) and node.value in SPECS)
    # Stored formats: the default of an older result, and a key of a saved model's manifest.
    others = {file for file in found if not file.startswith("saved/")} - {"results/__init__.py"}
    # It spells the attribute `training` of torch's modules.
    assert others <= {"parts/recording.py"}


def test_nothing_outside_its_folder_compares_its_spec():
    def compares(node):
        words = re.findall(r"\w+", ast.unparse(node)) if isinstance(node, ast.Compare) else ()
        return any(name.upper() in words for name in SPECS)

    assert not files_with(compares)


def test_the_specs_need_no_torch():
    code = "import sys, pytest_alma.scenarios; assert not {'torch', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def of_a_later_release(tmp_path):
    phases = {"denoising": Phase(Latency(*[0.02] * 4), 3.0)}
    written = tuple(
        paired(name, gain, scenario="diffusion", phases=phases) for name, gain in (("EAGER", 1), ("BF16", 2))
    )
    (tmp_path / "later.json").write_text(results_file.dumps(written))
    assert results_file.read(tmp_path / "later.json") == written
    return written


def test_results_of_an_unknown_scenario_open_and_are_reported(of_a_later_release):
    text = " ".join(" ".join(terminal.render(of_a_later_release)).split())
    assert "denoising speed-up" in text
    assert "BF16 20.0ms 3.00x" in text
    assert "samples/s" in repr(of_a_later_release[0])
    rendered = {name: render(Contents(of_a_later_release)) for name, render in outputs.FORMATS.items()}
    assert all("BF16" in document for document in rendered.values())
    assert [row["scenario"] for row in csv.DictReader(io.StringIO(rendered["csv"]))] == ["diffusion"] * 2
    assert json.loads(rendered["json"])["results"][0]["scenario"] == "diffusion"
