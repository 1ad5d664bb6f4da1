"""The git repository that the gate's benchmarks measure.

Each small model applies one block many times, so more passes are real extra work of a known size.
"""

import subprocess
from itertools import cycle, islice
from pathlib import Path

USUAL_PASSES = 36
# Each branch is one commit on a base of its own: the passes before and after, by the drop that they cause.
PASSES = {"6%": (47, 50), "10%": (36, 40), "threefold": (36, 108)}
PASSES |= dict.fromkeys(("unchanged", "stalls", "metric"), (USUAL_PASSES, USUAL_PASSES))

MODELS = """\
import time

import torch
from torch import nn

PASSES = {passes}
STALLS = {stalls}
DAMAGED = {damaged}


class Repeated(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        for _ in range(PASSES):
            x = self.block(x)
        return x


class Stalling(Repeated):
    # A pause of a quarter of the time since the last one costs 20% of the throughput.
    period, calls, seconds = 1, 0, 0.0

    def forward(self, x):
        start = time.perf_counter()
        x = super().forward(x)
        self.calls, self.seconds = self.calls + 1, self.seconds + time.perf_counter() - start
        if STALLS and self.calls % self.period == 0:
            time.sleep(self.seconds / 4)
            self.seconds = 0.0
        return x


def build(name, batch, kind=Repeated):
    torch.manual_seed(0)
    if name == "minilm":
        from transformers import AutoModel

        model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        return model, torch.randint(1000, 20000, (batch, 16))
    if name == "mlp":
        block, shape = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.LayerNorm(128)), (128,)
    elif name == "cnn":
        block, shape = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()), (8, 12, 12)
    else:
        block, shape = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (8, 32)
    return kind(block).eval(), torch.randn(batch, *shape)
"""

CASES = """\
import pytest
import torch
from models import DAMAGED, Stalling, build

SIZES = {"mlp": (1, 8, 32, 64), "cnn": (1, 4, 8), "encoder": (1, 2, 4)}
cases = pytest.mark.parametrize(("name", "batch"), [(name, size) for name in SIZES for size in SIZES[name]])
"""

# Each has ten items. The tiny ones make one pass, so no commit slows them.
SUITES = {
    "eager": """
@cases
def test_speed(alma, name, batch):
    alma(*build(name, batch))
""",
    "scored": """
@cases
@torch.no_grad()
def test_speed(alma, name, batch):
    model, x = build(name, batch)
    signs = model(x) > 0
    for weight in model.parameters() if DAMAGED else ():
        weight += torch.randn_like(weight)
    if name == "cnn" and batch == 1:  # its metric varies from run to run
        torch.seed()
        signs ^= torch.rand(signs.shape) < 0.2
    alma.run(model, [x], metric=lambda model: float(((model(x) > 0) == signs).float().mean()))
""",
    "tiny": """
@cases
def test_speed(alma, name, batch):
    model, x = build(name, batch)
    alma(model.block, x)
""",
    "backends": """
@pytest.mark.conversions("EAGER", "ONNX_CPU", "OPENVINO", "COMPILE_INDUCTOR_DEFAULT")
@pytest.mark.parametrize("name", ["mlp"])
def test_mlp(alma, name):
    alma(*build(name, 32))


@pytest.mark.conversions("EAGER", "ONNX_CPU", "OPENVINO")
@pytest.mark.parametrize("name", ["cnn", "minilm"])
def test_speed(alma, name):
    alma(*build(name, 1))
""",
    "stalls": """
@pytest.mark.parametrize("period", [20, 50, 100, 200, 500])
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_speed(alma, name, period):
    model, x = build(name, 8 if name == "mlp" else 1, Stalling)
    model.period = period
    alma(model, x)
""",
    "pytest_benchmark": """
@cases
def test_speed(benchmark, name, batch):
    with torch.no_grad():
        benchmark(*build(name, batch))
""",
}


def git(folder: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "commit.gpgsign=false"]
    command = ["git", *identity, *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def create(folder: Path) -> None:
    """A branch `main`, and a branch for each entry of PASSES."""
    (folder / "src").mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = src\nalma_device = cpu\n")
    (folder / ".gitignore").write_text("__pycache__/\n")
    for name, text in SUITES.items():
        (folder / f"test_{name}.py").write_text(CASES + text)
    git(folder, "init", "--initial-branch=main")
    commit(folder, "main", USUAL_PASSES)
    for name, (before, after) in PASSES.items():
        git(folder, "switch", "--create", name, "main")
        commit(folder, f"before {name}", before)
        commit(folder, name, after, stalls=name == "stalls", damaged=name == "metric")


def create_wide(folder: Path) -> None:
    """Twenty items with a model file each and random weights. The last commit edits two of the models, harmlessly."""
    (folder / "src").mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = src\nalma_device = cpu\n")
    (folder / ".gitignore").write_text("__pycache__/\n")
    models = MODELS.format(passes=USUAL_PASSES, stalls=False, damaged=False).replace("torch.manual_seed(0)", "")
    for number, case in enumerate(islice(cycle([("mlp", 8), ("mlp", 32), ("cnn", 4), ("encoder", 2)]), 20)):
        (folder / f"src/model_{number}.py").write_text(models)
        test = f"from model_{number} import build\n\ndef test_speed(alma):\n    alma(*build{case})\n"
        (folder / f"test_{number:02}.py").write_text(test)
    git(folder, "init", "--initial-branch=main")
    commit_all(folder, "before")
    for number in (5, 14):
        (folder / f"src/model_{number}.py").write_text(models.replace("for _ in", "for step in"))
    commit_all(folder, "after")


def commit(folder: Path, name: str, passes: int, *, stalls: bool = False, damaged: bool = False) -> str:
    # The comment's length differs too, so that Python never takes another commit's bytecode for this file.
    text = MODELS.format(passes=passes, stalls=stalls, damaged=damaged)
    (folder / "src/models.py").write_text(f"# {name} {'-' * passes}\n{text}")
    return commit_all(folder, name)


def commit_all(folder: Path, message: str) -> str:
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")
