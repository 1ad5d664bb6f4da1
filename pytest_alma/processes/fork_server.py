"""The process that starts workers by forking, and cleans up after the parent however that ends.

A fork of pytest itself would hang once it has run a threaded op or used CUDA, and a fresh interpreter takes
seconds. The fork server has imported torch and run nothing.
"""

from __future__ import annotations

import ctypes
import gc
import os
import select
import shutil
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import psutil

from .channel import Channel

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def main(parent: str, scratch: str) -> NoReturn:
    server = ForkServer(Channel.from_standard_streams())
    try:
        server.serve(int(parent))
    except (EOFError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        server.end_workers()
        if not server.dismissed:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


class ForkServer:
    def __init__(self, channel: Channel) -> None:
        self.dismissed = False
        self._channel = channel
        self._adopted: list[psutil.Process] = []

    def serve(self, parent: int) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _prctl(_SET_CHILD_SUBREAPER, 1)
        while not self.dismissed:
            # The parent's own forks, such as a DataLoader's, can hold the pipe open after its death.
            while os.name == "posix" and not select.select([self._channel], [], [], 0.2)[0]:
                if os.getppid() != parent:
                    return
            self._channel.send(self._channel.receive().on(self))

    def preload(self, modules: tuple[str, ...]) -> None:
        gc.disable()  # collections find nothing during these imports, and take a quarter of their time
        import torch

        # An import that ran a threaded op would make every later fork hang.
        torch.set_num_threads(1)
        for module in (f"{__package__}.serving", "pytest_alma.worker.ranks.side", *modules):
            # The worker imports it again, and reports the error where it matters.
            with suppress(Exception):
                import_module(module)
        gc.freeze()  # or each worker's first collection would walk, and so copy, all of these objects
        gc.enable()

    def fork(self, requests: str, replies: str, log: str) -> int:
        with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # BLAS threads exist, and handle a fork
                pid = os.fork()
            if pid == 0:
                self._become_worker(Channel(incoming, outgoing), log)
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid

    def reap(self, pid: int) -> int:
        """Kill a forked worker and all that it started. Returns its exit code, negative for a signal."""
        kill_tree(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def adopt(self, pid: int) -> None:
        """Answer for a process that the parent started."""
        with suppress(psutil.Error):
            self._adopted.append(psutil.Process(pid))

    def dismiss(self) -> None:
        self.dismissed = True

    def end_workers(self) -> None:
        for process in self._adopted:
            if process.is_running():
                kill_tree(process.pid)
        # As a subreaper we inherit each orphan, even one that left its process group.
        while children := psutil.Process().children():
            for child in children:
                kill_tree(child.pid)
            if psutil.wait_procs(children, timeout=5)[1]:
                return

    def _become_worker(self, channel: Channel, log: str) -> NoReturn:
        try:
            os.setpgid(0, 0)
            _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            self._channel.close()
            with open(log, "ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            import_module(f"{__package__}.serving").serve(channel)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants and its process group, whether running or stopped."""
    family: list[Any] = []
    with suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for process in family:
        with suppress(psutil.Error):
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
