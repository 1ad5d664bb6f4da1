"""Each command, with an awkward input or place for its output."""

import os
import subprocess
import sys

import pytest
from gate_helpers import measured

from pytest_alma import cli
from pytest_alma.results import results_file

COMPARE = ["compare", "old.json", "new.json"]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "old.json").write_text(results_file.dumps([measured(), measured(nodeid="t.py::test_größe[EAGER]")]))
    (tmp_path / "new.json").write_text(results_file.dumps([measured()]))

    def run(arguments, stdout, **variables):
        words, environment = [sys.executable, "-m", "pytest_alma", *arguments], {**os.environ, **variables}
        return subprocess.run(words, cwd=tmp_path, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)

    return run


@pytest.mark.parametrize("arguments", [["report", "old.json"], COMPARE, ["--help"]], ids=lambda words: words[0])
def test_a_reader_that_left_causes_no_traceback(command, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = command(arguments, writing, PYTHONUNBUFFERED="")
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_full_disk_is_named(command):
    with open("/dev/full", "w") as full:
        done = command(COMPARE, full)
    assert (done.returncode, done.stderr) == (2, "pytest-alma: [Errno 28] No space left on device\n")


def test_an_ascii_locale_gets_escapes(command):
    done = command(COMPARE, subprocess.PIPE, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert (done.returncode, done.stderr) == (0, "")
    assert "test_gr\\xf6\\xdfe" in done.stdout


def test_an_interrupted_run_is_reported_as_such_and_never_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "whole.json").write_text(results_file.dumps([measured()]))
    (tmp_path / "part.json").write_text(results_file.dumps([measured()], interrupted=True))
    assert cli.main(["report", "part.json"]) == cli.main(["report", "part.json", "--output=merged.json"]) == 0
    assert "part.json was interrupted" in capsys.readouterr().out
    for files in (["whole.json", "part.json"], ["merged.json", "whole.json"]):
        assert cli.main(["compare", *files]) == 2
        assert "is from an interrupted run" in capsys.readouterr().err
