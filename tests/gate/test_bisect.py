"""The search for the first slow commit, and the command around it."""

import math
import subprocess

import pytest
import warm
from gate_helpers import INI, ONE_TEST, Project, package
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.gate.bisect import search


@given(st.integers(2, 64).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n - 1))), st.sets(st.integers(1, 62)))
def test_the_step_is_found_among_commits_that_do_not_run(history, broken):
    (length, step), asked = history, []
    broken -= {length - 1}

    def is_slow(commit):
        asked.append(commit)
        return None if commit in broken else commit >= step

    found = search.first_slow(list(range(length)), is_slow)
    assert found.commit == min(set(range(step, length)) - broken)
    assert found.before == max(set(range(step)) - broken)
    assert found.skipped == list(range(found.before + 1, found.commit))
    assert len(asked) == len(set(asked))
    assert broken or len(asked) <= math.ceil(math.log2(length))


def test_a_step_that_is_a_small_part_of_the_whole_is_spread():
    assert search.is_spread(-0.06, -0.3)
    assert not search.is_spread(-0.28, -0.3)
    assert search.threshold(-0.06, 0.03) == pytest.approx(0.03, abs=0.001)
    assert search.threshold(-0.6, 0.03) == 0.05


def bisect(project, *arguments):
    command = [warm.PYTHON, "-m", "pytest_alma", "bisect", *arguments]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True, timeout=600)
    print(done.stdout, done.stderr)
    return done


@pytest.mark.slow
def test_a_slow_commit_inside_a_merged_branch(tmp_path):
    project = Project(tmp_path)
    good = project.commit(package(2))
    project.git("switch", "--create", "topic")
    project.commit({"a.txt": ""})
    slow = project.commit(package(40), "Repeat more")
    project.commit({"b.txt": ""})
    project.git("switch", "main")
    project.commit({"shop/__init__.py": "raise ImportError('broken')"})
    fixed = project.commit({"shop/__init__.py": ""})
    project.git("merge", "topic", "--message", "Merge")
    project.write({"pytest.ini": INI + "    addopts = -n 2", "test_speed.py": ONE_TEST})  # which no commit has
    before = project.state()

    done = bisect(project, good, "--", "test_speed.py", "--alma-max-time=0.2")
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1] == f"{slow} is the first slow commit: Repeat more"
    assert "calls 2 -> 40" in done.stdout
    assert "spread" not in done.stdout
    assert project.state() == before

    done = bisect(project, good, fixed, "--", "--alma-max-time=0.2")
    assert done.returncode == 1
    assert "too small to find" in done.stdout.splitlines()[-1]


def test_commits_in_the_wrong_order_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project = Project(tmp_path)
    project.commit({"pytest.ini": INI})
    project.commit({"a.txt": ""})
    done = bisect(project, "HEAD", "HEAD~1", "--", "-p", "alma")
    assert done.returncode == 2
    assert "HEAD does not come before HEAD~1" in done.stderr
