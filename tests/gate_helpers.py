"""Git repositories and results for the gate's tests."""

import subprocess
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

from pytest_alma.results import Interval, Latency, Machine, Result, cautions

MACHINE = Machine("runner-1", "Linux", "x86_64", "Example CPU", 4)

# From its first use, a worker's clock moves only by `spend`, and by a tick when it is read. So a change of 10% shows as
# just that on any machine. Calls spend 0.1 s or more, beside which real waits for a CPU do not look like stalls.
CLOCK = """
    def spend(seconds):
        from pytest_alma.system import clock

        def now():
            clock.fake += 1e-7
            return clock.fake

        if not hasattr(clock, "fake"):
            clock.fake, clock.now = clock.now(), now
        clock.fake += seconds
"""
# `REPEATS` is real work, and the outputs do not depend on it. Only this one can be converted.
REAL_NETWORK = """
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
NETWORK = CLOCK + REAL_NETWORK.replace("for _", "spend(self.repeats / 10)\n            for _")
# Repeats that cost 4.8% and 9.1% of the throughput, against the default limit of 5%.
USUAL, WITHIN, SLOWER = 20, 21, 22
INI = """
    [pytest]
    alma_threads = 1
    alma_device = cpu
"""
# For models on the real clock, whose slowdowns are tenfold. So wide a limit decides quickly even on a loaded machine.
WIDE_INI = INI + "    alma_max_regression = 0.5\n"
ONE_TEST = """
    import torch
    from shop.net import Net

    def test_net(alma):
        alma(Net(), torch.ones(64, 128))
"""


def package(repeats=USUAL, folder="", network=NETWORK):
    return {f"{folder}shop/__init__.py": "", f"{folder}shop/net.py": network.format(repeats=repeats)}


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
