"""The git repository that benchmarks/gate.py measures: three small models in ten items.

Each model applies one block many times, so more passes are real extra work of a known size.
"""

import subprocess
from pathlib import Path

# The passes at each commit, by the drop in throughput that they cause.
PASSES = {"unchanged": 36, "10%": 40, "20%": 45, "threefold": 108}

MODELS = """\
import torch
from torch import nn

PASSES = {passes}


class Repeated(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        for _ in range(PASSES):
            x = self.block(x)
        return x


def build(name, batch):
    torch.manual_seed(0)
    if name == "mlp":
        block, shape = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.LayerNorm(128)), (128,)
    elif name == "cnn":
        block, shape = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()), (8, 12, 12)
    else:
        block, shape = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (8, 32)
    return Repeated(block).eval(), torch.randn(batch, *shape)
"""

CASES = """\
import pytest
import torch
from models import build

SIZES = {"mlp": (1, 8, 32, 64), "cnn": (1, 4, 8), "encoder": (1, 2, 4)}
cases = pytest.mark.parametrize(("name", "batch"), [(name, size) for name in SIZES for size in SIZES[name]])
"""

ALMA_TEST = """

@cases
def test_speed(alma, name, batch):
    alma(*build(name, batch))
"""

PYTEST_BENCHMARK_TEST = """

@cases
def test_speed(benchmark, name, batch):
    with torch.no_grad():
        benchmark(*build(name, batch))
"""


def git(folder: Path, *arguments: str) -> None:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def create(folder: Path) -> None:
    """A branch `main`, and a branch for each entry of PASSES."""
    (folder / "src").mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = src\nalma_device = cpu\n")
    (folder / ".gitignore").write_text("__pycache__/\n")
    (folder / "test_alma.py").write_text(CASES + ALMA_TEST)
    (folder / "test_pytest_benchmark.py").write_text(CASES + PYTEST_BENCHMARK_TEST)
    git(folder, "init", "--initial-branch=main")
    _commit(folder, "main", PASSES["unchanged"])
    for name, passes in PASSES.items():
        git(folder, "switch", "--create", name, "main")
        _commit(folder, name, passes)


def _commit(folder: Path, name: str, passes: int) -> None:
    # The comment's length differs too, so that Python never takes another commit's bytecode for this file.
    (folder / "src/models.py").write_text(f"# {name} {'-' * passes}\n" + MODELS.format(passes=passes))
    git(folder, "add", ".")
    git(folder, "commit", "--message", name)
