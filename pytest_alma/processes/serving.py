"""A worker's main loop: take on the job's origin, then carry out the parent's requests."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any, NoReturn

from ..errors import AlmaError, ConversionError, one_line
from ..jobs.job import Job, Origin
from ..worker.protocol import Side
from .channel import Channel, Request


def main() -> NoReturn:
    """Where a worker is a fresh interpreter, and no fork."""
    channel = Channel.from_standard_streams()
    channel.send(os.getpid())
    serve(channel)


def serve(channel: Channel) -> NoReturn:
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)  # the parent asks where a hung worker is
    try:
        job, environment = channel.receive()
        take_on(job, environment)
        from ..worker.ranks.side import RankSide
        from ..worker.side import ModelSide

        # The first request makes it, and so gets any error of loading.
        side = cache(partial(RankSide if job.rank else ModelSide, job, ExitStack(), partial(_answer_early, channel)))
        while True:
            channel.send(_answer(side, channel.receive()))
    except EOFError:
        os._exit(0)


def _answer_early(channel: Channel, answer: object) -> None:
    channel.send((answer, None))
    channel.receive()


def _answer(side: Callable[[], Side], request: Request) -> tuple[Any, AlmaError | None]:
    try:
        return request.on(side()), None
    except AlmaError as error:
        if cause := error.__cause__:
            traceback.print_exception(cause)
        return None, error
    except BaseException as error:
        traceback.print_exc()
        return None, ConversionError(one_line(error))


def take_on(job: Job, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir(job.origin.folder)
    sys.argv[1:] = []
    sys.path[:] = job.origin.path
    sys.meta_path.insert(0, _OriginFinder(job.origin))
    if job.origin.prepare:
        job.origin.prepare()


class _OriginFinder:
    """Finds each module where the parent had it, which under pytest's import modes no path may lead to."""

    def __init__(self, origin: Origin) -> None:
        self._modules = origin.modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, folders = self._modules[name]
        if file:
            locations = None if folders is None else list(folders)
            return spec_from_file_location(name, file, submodule_search_locations=locations)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(folders or ())
        return spec
