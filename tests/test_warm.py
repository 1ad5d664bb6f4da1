"""A warm start gives a process that the other tests can take for a new interpreter."""

import json
import os
import subprocess
import sys

import pytest
import warm

DESCRIBE = """
import json, os, sys, tempfile
path = [entry for entry in sys.path if not entry.startswith(os.path.join(tempfile.gettempdir(), "tmp"))]  # torch 2.9's
seen = [os.getppid(), os.getsid(0) == os.getpid(), os.getcwd(), os.environ["GIVEN"], sys.argv, path, input()]
print(json.dumps([__name__, *seen]))
print("torch" in sys.modules, file=sys.stderr)
sys.exit(3)
"""


def run(python, *arguments, variables=(), **options):
    variables = os.environ | {"GIVEN": "a value"} | dict(variables)
    return subprocess.run(
        [python, *arguments], env=variables, input="a line", capture_output=True, text=True, **options
    )


@pytest.mark.parametrize("program", [["-c", DESCRIBE], ["-m", "describe"], ["describe.py"]], ids=lambda one: one[0])
def test_it_differs_from_a_cold_one_only_in_having_torch(tmp_path, program):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    options = {"cwd": tmp_path, "start_new_session": True, "variables": {"PYTHONPATH": str(tmp_path / "more")}}
    cold, forked = (run(python, *program, "a word", **options) for python in (sys.executable, warm.PYTHON))
    assert json.loads(forked.stdout) == json.loads(cold.stdout)
    assert (forked.returncode, cold.returncode) == (3, 3)
    assert (forked.stderr, cold.stderr) == (f"{sys.platform == 'linux'}\n", "False\n")


def test_what_a_fork_cannot_honour_starts_cold(tmp_path):
    (tmp_path / "numpy.py").touch()
    for variables in ({"PYTHONHASHSEED": "7"}, {"PYTHONPATH": str(tmp_path)}):
        assert run(warm.PYTHON, "-c", DESCRIBE, variables=variables).stderr == "False\n"


def test_each_start_draws_other_random_numbers():
    program = "import numpy, random, torch; print(torch.rand(1).item(), numpy.random.rand(), random.random())"
    first, second = (run(warm.PYTHON, "-c", program).stdout.split() for _ in range(2))
    assert [one != other for one, other in zip(first, second, strict=True)] == [True] * 3
