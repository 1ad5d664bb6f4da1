"""The files that a side writes for --alma-save, and those that its code came from."""

from __future__ import annotations

from collections import ChainMap
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..errors import ConversionError, SavingError
from ..system import source
from ..worker.observations import ModelFiles
from . import Probe, Stage

if TYPE_CHECKING:
    from ..processes.workers import Worker
    from ..worker.side import ModelSide


_WRITTEN: WeakKeyDictionary[ModelSide, ModelFiles] = WeakKeyDictionary()


def written(side: ModelSide) -> ModelFiles:
    """Once for each side, however many probes need the files."""
    if side not in _WRITTEN:
        _WRITTEN[side] = _write(side)
    return _WRITTEN[side]


def _write(side: ModelSide) -> ModelFiles:
    if side.job.rank:
        return ModelFiles(None, "not saved: a model that is spread over ranks has no file form")
    try:
        return side.loaded.scenario.draft(side.job, side.loaded.conversion, side.runnable)
    except ConversionError as error:
        raise SavingError(*error.args) from error.__cause__


def _imported(_: ModelSide) -> dict[str, str]:
    return source.module_files() | source.libraries()


def module_files(worker: Worker) -> dict[str, str]:
    """The file that each module and shared library came from."""
    return dict(ChainMap(*worker.run_on_ranks(_imported)))


MODEL_FILES = Probe("saving", lambda workers: [workers[0].run(written)])
MODULE_FILES = Probe("converting", lambda workers: list(map(module_files, workers)), Stage.CONVERTED)
