"""The timing lock between real processes, and how xdist workers share GPUs."""

import subprocess
import sys

import pytest

from pytest_alma.plugin.parallel import XdistWorker
from pytest_alma.processes.deadline import Deadline
from pytest_alma.processes.timing_lock import HOST, SharedTimingLock
from pytest_alma.system import machine

HOLDER = """
import sys
from pathlib import Path
from pytest_alma.processes.timing_lock import SharedTimingLock
with SharedTimingLock(Path(sys.argv[1]), sys.argv[2], slot=1).using(sys.argv[3:]):
    print("holding", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def alone_beside(tmp_path):
    """Whether a timer gets its quiet while another process runs a test on `theirs`."""

    def attempt(ours, device, theirs, run="run", kill=False):
        file = tmp_path / "lock"
        command = [sys.executable, "-c", HOLDER, str(file), run, *theirs]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"holding\n"
            if kill:
                holder.kill()
                holder.wait()
            lock, deadline = SharedTimingLock(file, "run", slot=0, patience=0.5), Deadline(timeout=0.4)
            with lock.using(ours), lock.alone(device, deadline) as quiet:
                assert not deadline.expired
            lock.close()
        return quiet

    return attempt


def test_timing_waits_for_a_test_of_the_same_run_until_its_deadline(alone_beside):
    assert not alone_beside([HOST], "cpu", [HOST])
    assert alone_beside([HOST], "cpu", [HOST], run="another run")
    assert alone_beside([HOST], "cpu", [HOST], kill=True)


def test_gpus_time_in_parallel_but_not_beside_a_test_that_may_use_them(alone_beside):
    assert alone_beside([HOST, "cuda:0"], "cuda:0", [HOST, "cuda:1"])
    assert not alone_beside([HOST, "cuda:0"], "cuda:0", [HOST, "cuda:0", "cuda:1"])
    assert not alone_beside([HOST, "cuda:0"], "cpu", [HOST, "cuda:1"])


@pytest.mark.parametrize(
    ("gpus", "cpus", "own", "parallel"),
    [(0, 64, None, []), (1, 64, None, []), (2, 64, "cuda:1", ["cuda:0", "cuda:1"]), (2, 4, "cuda:1", [])],
)
def test_each_worker_takes_its_own_gpu(monkeypatch, gpus, cpus, own, parallel):
    monkeypatch.setattr(machine, "device_count", lambda kind: gpus)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: cpus)
    xdist_worker = XdistWorker("run", number=3, count=4)
    assert (xdist_worker.gpu(), xdist_worker.gpus_time_in_parallel()) == (own, parallel)
