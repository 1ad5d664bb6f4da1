"""A run that CI cancels keeps what it finished, is not green, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import warm
from gate_helpers import Project

from pytest_alma.results import results_file

FILES = {
    "conftest.py": """
        import pathlib, time
        from pytest_alma import register_step

        @register_step("STUCK")
        def stuck(model, context):
            pathlib.Path("stuck").touch()
            time.sleep(600)
    """,
    "test_it.py": """
        import pytest, torch

        @pytest.mark.conversions("EAGER", "STUCK", max_time=0.1, threads=1, max_regression=0.9)
        def test_it(alma):
            alma(torch.nn.ReLU(), torch.ones(2))
    """,
}
XDIST = ["-p", "xdist", "-n", "2", "--dist=loadfile"]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "arguments"),
    [
        (os.kill, ["--alma-against=HEAD"]),
        (os.killpg, ["--alma-against=HEAD", *XDIST]),
        (os.kill, ["--alma-baseline=base.json", "--alma-update-baseline", *XDIST]),
    ],
    ids=["ref", "ref-xdist-group", "update-xdist"],
)
def test_sigterm(tmp_path, send, arguments):
    project, scratch = Project(tmp_path / "project"), tmp_path / "scratch"
    project.commit(FILES)
    scratch.mkdir()
    run = subprocess.Popen(
        [warm.PYTHON, "-m", "pytest", "-p", "alma", "--alma-output=out.json", "--alma-report", *arguments],
        cwd=project.root,
        env={**os.environ, "TMPDIR": str(scratch), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        wait_until((project.root / "stuck").exists, 300)
        family = psutil.Process(run.pid).children(recursive=True)
    finally:
        send(run.pid, signal.SIGTERM)
    printed, _ = run.communicate(timeout=60)
    assert run.returncode == pytest.ExitCode.INTERRUPTED, printed
    assert "cancelled by SIGTERM" in printed
    assert "Traceback" not in printed
    written = results_file.load(project.root / "out.json")
    assert written.interrupted
    assert [(result.conversion, result.status) for result in written.results] == [("EAGER", "success")]
    assert not (project.root / "base.json").exists()
    assert ("base.json was not updated" in printed) == ("--alma-update-baseline" in arguments)
    wait_until(lambda: not any(map(alive, family)) and not list(scratch.glob("alma-*")), 30)


def test_forks_die_as_usual_and_a_swallowed_signal_still_ends_the_run(pytester, run_pytest):
    pytester.makepyfile("""
        import multiprocessing, os, signal, time

        def test_fork():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM

        def test_swallow():
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            except BaseException:
                os.kill(os.getpid(), signal.SIGTERM)

        def test_never_reached(): ...
    """)
    outcome = run_pytest()
    assert outcome.ret == pytest.ExitCode.INTERRUPTED
    outcome.assert_outcomes(passed=2)
    assert results_file.load(pytester.path / "results.json").interrupted


def test_a_signal_during_the_last_teardown_spares_the_reports_and_fails_the_run(pytester, run_pytest):
    pytester.makeconftest("""
        import os, pytest, signal

        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish():
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    pytester.makepyfile("def test_it(): ...")
    assert run_pytest().ret == pytest.ExitCode.INTERRUPTED
    assert json.loads((pytester.path / "results.json").read_text())["results"] == []
