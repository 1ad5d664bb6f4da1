"""`benchmark_model`, and its results as plain dictionaries to index, print and save."""

from __future__ import annotations

import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from ..errors import AlmaError, ConversionError, OutputMismatch, Unavailable, UsageError
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.data import draw
from ..jobs.lazyload import LazyModel, lazyload
from ..processes.deadline import Progress
from ..processes.log import abridged
from ..reports import terminal
from ..reports.progress import ProgressLine, to_stderr
from ..results import Result, results_file, units
from ..session import outcome
from ..session.experiment import Experiment
from ..session.outcome import Label
from ..session.session import Session
from ..system import atomic
from .config import BenchmarkConfig, Selector, chosen

_TEST = "benchmark_model"
_BATCH_SIZE_FOR_ONE_SAMPLE = 128
Entry = dict[str, Any]


def benchmark_model(
    model: Any,
    config: BenchmarkConfig | Mapping[str, Any] | None = None,
    conversions: Iterable[Selector] | Selector | None = None,
    data: Any = None,
    data_loader: Iterable[Any] | None = None,
) -> dict[str, Entry]:
    """Convert, check and time a model, and return an entry for each conversion by name.

    `conversions` holds selectors, and None means all. `data` is one sample without a batch dimension, which is
    repeated to `batch_size`; `data_loader` gives batches and takes precedence. A conversion that cannot run here
    or misses a limit shows that in its `status`. One that breaks raises, unless `fail_on_error` is false.
    """
    if not isinstance(config, BenchmarkConfig):
        config = BenchmarkConfig(**(config or {}))
    devices = chosen(conversions)
    defaults = {"batch_size": _BATCH_SIZE_FOR_ONE_SAMPLE} if data_loader is None else {}
    # Drawn once, so that a shuffling loader or a generator gives every conversion the same batches.
    batches = draw(_batches(data, data_loader), config._settings(next(iter(devices)).name, defaults))
    model = lazyload(model) if _is_factory(model) else model
    entries = {}
    with closing(Session()) as session:
        for number, (conversion, device) in enumerate(devices.items(), start=1):
            label = f"[{number}/{len(devices)}] {conversion.name}"
            progress = ProgressLine(label, to_stderr, in_place=sys.stderr.isatty())
            experiment = Experiment(conversion, config._settings(conversion.name, defaults, device), model, batches)
            try:
                entries[conversion.name] = _run(session, experiment, config, progress.show)
            finally:
                progress.clear()
            to_stderr(f"{label}: {_summary(entries[conversion.name])}\n")
    return entries


def _run(session: Session, experiment: Experiment, config: BenchmarkConfig, progress: Progress) -> Entry:
    name = experiment.conversion.name
    label = Label(f"{_TEST}[{name}]", _TEST)
    try:
        device = experiment.placement.device
        if config._forbids(device) and device != config._given.get("device"):
            raise Unavailable(f"runs only on {device}, which the config does not allow")
        return entry_of(session.benchmark(experiment, label, progress))
    except AlmaError as error:
        broken = isinstance(error, ConversionError | OutputMismatch)
        if isinstance(error, UsageError) or (broken and experiment.settings.fail_on_error):
            to_stderr("".join(f"{line}\n" for line in abridged(error.log)[0]))
            error.args = (f"{name}: {error}",)
            raise
        result = error.result or outcome.ended_by(error, outcome.blank(label, name, session.source))
        return entry_of(result, error.log + "".join(traceback.format_exception_only(error)))


def _batches(data: Any, data_loader: Iterable[Any] | None) -> Iterable[Any]:
    if data_loader is not None:
        return data_loader
    if not any(trees.is_array(leaf) for _, leaf in trees.leaves(data)):
        raise UsageError("pass data=, one sample as a tensor or a container of tensors, or data_loader=.")
    batch = trees.map_leaves(lambda leaf: leaf[None] if trees.is_array(leaf) else leaf, data)
    return [Call(tuple(batch), {}) if isinstance(batch, tuple | list) else batch]


def _is_factory(model: Any) -> bool:
    """A model takes an input, so a callable that takes none builds one."""
    if isinstance(model, LazyModel) or not callable(model) or hasattr(model, "state_dict"):
        return isinstance(model, type)
    return _takes_nothing(model)


def _takes_nothing(function: Callable[..., Any]) -> bool:
    try:
        return not inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _summary(entry: Entry) -> str:
    if entry["status"] == "success":
        return f"{units.number(entry['throughput'])} samples/s"
    return f"{entry['status']}: {entry['error']}"


def entry_of(result: Result, traceback: str = "") -> Entry:
    entry: Entry = json.loads(results_file.encode(result))
    if result.status != "success":
        entry.update(error=entry["reason"], traceback=results_file.without_user_name(traceback) or entry["reason"])
    return entry


def display_all_results(
    results: Mapping[str, Entry],
    display_function: Callable[[str], object] = print,
    include_errors: bool = True,
    include_traceback_for_errors: bool = False,
) -> None:
    """Show the ranked table, one line for each call of `display_function`."""
    shown = {name: entry for name, entry in results.items() if include_errors or entry["status"] != "error"}
    lines = terminal.render([msgspec.convert(entry, Result) for entry in shown.values()])
    for name, entry in shown.items():
        if include_traceback_for_errors and entry["status"] == "error":
            lines += ["", f"{name}:", *entry["traceback"].splitlines()]
    for line in lines:
        display_function(line)


def save_dict_to_json(
    data: Mapping[str, Any], file_name: str | os.PathLike[str], dir_path: str | os.PathLike[str] = "."
) -> None:
    """Write the dictionary as JSON. Values that JSON lacks, such as a `torch.device`, become text."""
    path = Path(dir_path, file_name)
    atomic.ensure_writable(path)
    atomic.write_text(path, json.dumps(dict(data), indent=2, default=str) + "\n")
