"""The harness's figures and costs, as ratios to another commit's: python benchmarks/beside_commit.py COMMIT [ROUNDS]"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from engine import in_turns, python_seconds, ratio

ROOT = Path(__file__).parents[1]
ITEMS = """
import pytest, torch
from torch import nn

pytestmark = pytest.mark.parametrize("number", range(5))

def throughput(alma, width, rows):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    alma.run(model, [torch.randn(rows, width)], threads=1, max_time=0.25)

@pytest.mark.conversions("EAGER", "JIT_TRACE", warmup=0, max_time=0.001)
def test_cost(alma, number):
    alma(nn.Linear(8, 8), torch.ones(4, 8))

def test_small(alma, number):
    throughput(alma, 32, 4)

def test_large(alma, number):
    throughput(alma, 512, 230)
"""
# Both versions time the same models, so the ratio of what they report is that of reported / true.
ROWS = {
    "reported throughput, small model": ("test_small", "EAGER", "throughput"),
    "reported throughput, large model": ("test_large", "EAGER", "throughput"),
    "seconds of an EAGER item": ("test_cost", "EAGER", "total_elapsed_time"),
    "seconds of a JIT_TRACE item": ("test_cost", "JIT_TRACE", "total_elapsed_time"),
}


def pytest_seconds(source, folder, *arguments):
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(source)}
    return python_seconds("-m", "pytest", "-p", "alma", "-p", "no:cacheprovider", *arguments, cwd=folder, env=variables)


def figures_of_items(source, folder):
    pytest_seconds(source, folder, "test_items.py", "--alma-output=results.json")
    results = json.loads((folder / "results.json").read_text())["results"]
    return {
        row: [one[field] for one in results if test in one["nodeid"] and one["conversion"] == conversion]
        for row, (test, conversion, field) in ROWS.items()
    }


def main(commit, rounds="4"):
    with tempfile.TemporaryDirectory() as name:
        sources, folder = {"now": Path(name, "now"), "then": Path(name, "then")}, Path(name, "tests")
        subprocess.run(["git", "archive", f"--output={name}/then.zip", commit, "pytest_alma"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{name}/then.zip", sources["then"])
        shutil.copytree(ROOT / "pytest_alma", sources["now"] / "pytest_alma")
        compileall.compile_dir(name, quiet=1)
        folder.mkdir()
        (folder / "test_items.py").write_text(ITEMS)
        (folder / "test_plain.py").write_text("def test_plain(): pass\n")
        idle = in_turns({side: partial(pytest_seconds, sources[side], folder, "test_plain.py") for side in sources}, 16)
        runs = in_turns({side: partial(figures_of_items, sources[side], folder) for side in sources}, int(rounds))
    print("seconds of a run without benchmarks:", ratio(idle["now"], idle["then"]))
    for row in ROWS:
        print(f"{row}:", ratio(*([median(run[row]) for run in runs[side]] for side in sources)))


if __name__ == "__main__":
    main(*sys.argv[1:])
