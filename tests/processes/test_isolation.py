"""Whatever a worker does, the run goes on; however the run ends, nothing is left."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch
import warm
import zoo

from pytest_alma import ConversionError
from pytest_alma.errors import UsageError
from pytest_alma.processes import launching, log
from pytest_alma.processes.deadline import Deadline


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def segfault(x):
    print("last words")
    os.write(2, b"from C\n")
    ctypes.string_at(0)


def die_behind_a_child(x):
    if os.fork() == 0:
        time.sleep(600)
    os._exit(3)


@pytest.mark.parametrize(
    ("model", "message", "printed"),
    [
        (segfault, "killed by SIGSEGV", ["last words", "from C", "in segfault"]),
        (die_behind_a_child, "exited with code 3", []),
    ],
)
def test_a_crash_is_named_and_the_next_item_runs(measure, model, message, printed):
    with pytest.raises(ConversionError, match=message) as caught:
        measure("EAGER", model, [torch.ones(1)])
    assert all(text in caught.value.log for text in printed)
    assert measure("EAGER", *zoo.mlp()).status == "success"


def test_a_hang_ends_at_the_timeout_with_its_place_and_its_children(measure, tmp_path):
    def hang(x):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / "child").write_text(str(child.pid))
        time.sleep(600)

    with pytest.raises(ConversionError, match="timed out after 3 s") as caught:
        measure("EAGER", hang, [torch.ones(1)], timeout=3)
    assert "in hang" in caught.value.log
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        wait_until(lambda: not alive(child), 10)


def test_a_flood_of_output_is_bounded_and_its_end_is_kept(measure):
    def flood(x):
        libc, block = ctypes.CDLL(None), b"x" * 2**20
        for _ in range(65):
            libc.write(1, block, len(block))
        while os.fstat(1).st_size > 2**20:
            time.sleep(0.05)
        print("last words")
        os._exit(3)

    with pytest.raises(ConversionError, match="exited with code 3") as caught:
        measure("EAGER", flood, [torch.ones(1)], timeout=60)
    assert caught.value.log.endswith("xxxlast words\n")
    assert caught.value.log.startswith(f"[{65 * 2**20 + 11 - log.KEPT_BYTES} earlier bytes left out]")


def test_the_log_is_emptied_between_turns(measure, tmp_path):
    def chatty(x):
        os.write(1, b"x" * 2**17)
        with (tmp_path / "sizes").open("a") as sizes:
            print(os.fstat(1).st_size, file=sizes)
        time.sleep(0.01)
        return x

    assert measure("EAGER", chatty, [torch.ones(1)], timed=True, n_samples=100).throughput
    sizes = list(map(int, (tmp_path / "sizes").read_text().split()))
    assert max(sizes) < min(len(sizes) * 2**17, log.MOST_WITHIN_A_REQUEST)


@pytest.mark.parametrize("isolate", [True, False])
def test_a_disk_that_fills_up_is_named(measure, pool, isolate):
    """A limit on the size of files stands in for the disk: the write fails halfway in the same way."""
    pool.fork_server()  # or it would inherit the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"cannot write .*model.*: File too large. Point TMPDIR"):
            measure("EAGER", torch.nn.Linear(1024, 1024), [torch.ones(1, 1024)], isolate=isolate)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_workers_run_threaded_ops_after_the_parent_has(measure):
    torch.ones(512, 512) @ torch.ones(512, 512)
    assert measure("JIT_TRACE", lambda x: x @ x, [torch.ones(512, 512)], threads=2, timed=True, warmup=1).throughput


def test_a_dead_fork_server_is_replaced(measure, pool):
    fork_server = pool.fork_server()
    fork_server._process.kill()
    fork_server._process.wait()
    assert measure("EAGER", *zoo.mlp()).status == "success"


def test_workers_as_fresh_interpreters(measure, monkeypatch):
    """The route on macOS and Windows."""
    monkeypatch.setattr(launching, "CAN_FORK", False)
    assert measure("JIT_TRACE", *zoo.mlp(), timed=True).speedup
    with pytest.raises(ConversionError, match="SIGSEGV"):
        measure("EAGER", segfault, [torch.ones(1)])


def test_behind_a_launcher_the_worker_is_the_interpreter(pool, tmp_path, monkeypatch):
    """As python.exe is in a Windows venv."""
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    fork_server = pool.fork_server()
    monkeypatch.setattr(launching, "CAN_FORK", False)
    monkeypatch.setattr(fork_server, "_python", str(launcher))
    started = fork_server.start_worker(tmp_path, os.environ, (), Deadline(120))
    interpreter = psutil.Process(started.pid)
    try:
        assert str(launcher) in interpreter.parent().cmdline()
    finally:
        started.reap()
        started.channel.close()
    wait_until(lambda: not alive(interpreter))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_nothing_outlives_pytest(pytester, tmp_path, ending):
    pytester.makeconftest("""
        import pathlib, subprocess, tempfile, time
        from pytest_alma import register_step

        @register_step("STUCK")
        def stuck(model, context):
            tempfile.mkdtemp()
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path("stuck").touch()
            time.sleep(600)
    """)
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.conversions("EAGER", "STUCK", max_time=0.1)
        def test_it(alma):
            alma(torch.nn.ReLU(), torch.ones(2))
    """)
    # A shell's background job inherits SIGINT as ignored. With `preexec_fn`, this case also starts cold.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL) if ending == signal.SIGINT else None
    run = subprocess.Popen(
        [warm.PYTHON, "-m", "pytest", "-p", "alma", "--alma-output=out.json", "--alma-report"],
        env={**os.environ, "TMPDIR": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=heed,
    )
    try:
        wait_until((pytester.path / "stuck").exists)
        family = psutil.Process(run.pid).children(recursive=True)
        assert psutil.STATUS_STOPPED in [process.status() for process in family]
    finally:
        os.killpg(run.pid, ending)
    printed, _ = run.communicate(timeout=60)
    wait_until(lambda: not any(map(alive, family)) and not list(tmp_path.iterdir()), 30)
    if ending != signal.SIGKILL:
        assert run.returncode == pytest.ExitCode.INTERRUPTED
        assert [entry["conversion"] for entry in json.loads((pytester.path / "out.json").read_text())["results"]] == [
            "EAGER"
        ]
        assert "EAGER" in printed
