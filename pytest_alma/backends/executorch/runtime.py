"""Run a .pte file."""

from __future__ import annotations

import threading
import warnings
from pathlib import Path
from weakref import WeakSet

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from ...saved.forms import Opening

_open: WeakSet[Method] = WeakSet()


class Method:
    """A file's `forward`. `threads` is the number that it got, which an earlier one may have decided."""

    def __init__(self, path: Path, threads: int) -> None:
        # A process has one pool, and a method that is loaded would crash if its pool were replaced.
        if not _open:
            portable_lib._unsafe_reset_threadpool(threads)
        self.threads: int = portable_lib._threadpool_get_thread_count()
        self._program = Runtime.get().load_program(path)
        self._execute = self._program.load_method("forward").execute
        self._memory = threading.Lock()  # all calls compute in the same planned buffers
        _open.add(self)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        with self._memory:
            outputs: list[torch.Tensor] = self._execute(tensors)
        return outputs

    def other_threads(self, wanted: int) -> str | None:
        if self.threads == wanted:
            return None
        return f"ExecuTorch runs on {self.threads} threads, not {wanted}: all models of a process share one pool"


def open_saved(path: Path, opening: Opening) -> Method:
    method = Method(path, opening.thread_count)
    if remark := method.other_threads(opening.thread_count):
        warnings.warn(remark, stacklevel=2)
    return method
