"""Git repositories and results for the gate's tests."""

import subprocess
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

from pytest_alma.results import Interval, Latency, Machine, Result, cautions

MACHINE = Machine("runner-1", "Linux", "x86_64", "Example CPU", 4)

# `REPEATS` is real work, and the outputs do not depend on it.
NETWORK = """
    import torch

    REPEATS = {repeats}

    class Net(torch.nn.Module):
        def __init__(self, repeats=REPEATS):
            super().__init__()
            self.repeats = repeats
            self.register_buffer("weight", torch.eye(128))

        def forward(self, x):
            for _ in range(self.repeats):
                x = torch.mm(x, self.weight)
            return x.relu()
"""
# So wide a limit decides quickly even on a loaded machine. The planted slowdowns are tenfold.
INI = """
    [pytest]
    alma_threads = 1
    alma_device = cpu
    alma_max_regression = 0.5
"""
ONE_TEST = """
    import torch
    from shop.net import Net

    def test_net(alma):
        alma(Net(), torch.ones(64, 128))
"""


def package(repeats, folder=""):
    return {f"{folder}shop/__init__.py": "", f"{folder}shop/net.py": NETWORK.format(repeats=repeats)}


def verdicts(outcome):
    return {name.partition("[")[0]: entry["verdict"] for name, entry in outcome.results.items()}


class Project:
    def __init__(self, root):
        self.root = Path(root).resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
        command = ["git", "--no-optional-locks", *(word for one in settings for word in ("-c", one)), *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(text))

    def commit(self, files=None, message="change"):
        self.write(files or {})
        self.git("add", "--", *(files or ["."]))
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def state(self):
        """All that a gated run has to leave as it was."""
        commands = (["diff"], ["stash", "list"], ["worktree", "list"], ["for-each-ref"])
        return [(self.root / ".git/index").read_bytes(), *(self.git(*command) for command in commands)]


def measured(throughput=1000.0, nodeid="test_speed.py::test_net[EAGER]", spread=0.005, **fields):
    result = Result(
        nodeid,
        "EAGER",
        "success",
        test=nodeid.partition("[")[0],
        device="cpu",
        threads=1,
        callers=1,
        batch_size=8,
        inputs=("8x128",),
        throughput=throughput,
        throughput_interval=Interval(throughput * (1 - spread), throughput * (1 + spread)),
        latency=Latency(*[8 / throughput] * 4),
        machine=MACHINE,
        machine_speed=5000.0,
        versions={"torch": "2.9.0"},
    )
    typed = cautions.from_words(fields.pop("warnings", ()), fields.pop("notes", ()))
    return replace(result, cautions=typed, **fields)
