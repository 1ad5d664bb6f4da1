"""`pytest-alma optimize MODEL --data=FILE --save=DIR`."""

from __future__ import annotations

import argparse
import logging
import shutil
import sys
import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import AlmaError, UsageError
from ..reports import outputs, terminal
from ..reports.contents import merge
from ..reports.progress import ProgressLine, to_stderr
from ..reports.text import capital, printable
from ..results import Result, cautions, counted_in, figures, units
from ..settings import DEFINITIONS, SHARE, Settings, from_text
from ..system import clock
from ..tasks.kinds import SPEECH, TASKS

if TYPE_CHECKING:
    from ..session.experiment import Finding
    from ..session.outcome import Outcome
    from ..session.session import Session
    from ..tasks.plan import Plan

HELP = "find a model's fastest form within a limit on its quality, and save it ready to serve"

_SETTINGS = {
    "device": "DEVICE",
    "threads": "N",
    "max_latency": "TIME",
    "max_memory": "SIZE",
    "max_load_time": "TIME",
}
_NOTHING_SAVED, _INTERRUPTED = 1, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or FILE.py:FUNCTION")
    add("--data", metavar="PATH", help="lines of text, CSV, JSON lines, saved tensors, or a folder of images or sound")
    add("--save", metavar="DIR", default="optimized", help="the folder to write (default: optimized)")
    add("--write-test", metavar="FILE", help="also write a test that pins the winner; never overwrites a file")
    add(
        "--min-agreement",
        metavar="SHARE",
        help="the least agreement with the original (default: labels and words 0.98, cosine 0.99, others 0.95)",
    )
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="the column of texts, or its number; two for pairs",
    )
    add("--task", metavar="TASK", help=f"what the model is for, if it is not found: {', '.join(TASKS)}")
    add("--batch-size", metavar="N", help="the batch size to be fastest at; the folder takes any (default: 1)")
    add("--max-new-tokens", metavar="N", type=int, default=64, help="the tokens to time in generation (default: 64)")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add(
        "--search-time",
        metavar="SECONDS",
        help="the time for the search (default: 300, and 600 for speech)",
    )
    for name, metavar in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", metavar=metavar, help=DEFINITIONS[name].help.replace("fail", "reject it"))
    add("--output", metavar="[FORMAT:]PATH", action="append", default=[], help="also write this report; repeatable")


def run(arguments: argparse.Namespace) -> int:
    logging.disable(logging.WARNING)  # libraries warn of their own affairs as they load, and again at each call
    try:
        return _Run(arguments).status()
    except KeyboardInterrupt:
        to_stderr("\npytest-alma: interrupted.\n")
        return _INTERRUPTED
    finally:
        logging.disable(logging.NOTSET)


class _Run:
    """Everything that can be wrong with the arguments is found before the model is loaded."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        texts = {name: getattr(arguments, name) for name in (*_SETTINGS, "search_time")}
        self.settings = {name: from_text(name, text) for name, text in texts.items() if text is not None}
        self.least = _least(arguments.min_agreement)
        self.batch_size = from_text("batch_size", arguments.batch_size or "1")
        if arguments.max_new_tokens < 1:
            raise UsageError(f"--max-new-tokens must be at least 1, not {arguments.max_new_tokens}.")
        if self.batch_size == "auto":
            raise UsageError("--batch-size takes a number here. Give the one that you serve most.")
        if not arguments.save.strip():
            raise UsageError("the path of --save is empty. Name a folder.")
        self.shown = Path(arguments.save).expanduser()
        self.test = None if arguments.write_test is None else Path(arguments.write_test).expanduser()
        self.data = None if arguments.data is None else Path(arguments.data).expanduser()
        taken = {path: role for path, role in ((self.data, "the data"), (self.test, "the test")) if path}
        self.reports = outputs.checked(arguments.output, Path(), taken)

    def status(self) -> int:
        from ..session.artifacts import Destination
        from ..session.session import Session

        folder = self.shown.resolve()
        with closing(Session(explains=False)) as session:
            session.pool.fork_server()  # it imports torch while this process does
            from ..tasks import guard, serving

            serving.require_free(self.shown)
            if self.test:
                guard.require_free(self.test)
            plan, spent = self._planned()
            session.destination = Destination.of(str(folder.parent), Path())
            ended = self._searched(session, plan, spent)
            result, finding = ended.result, ended.finding if ended.result.artifact else None
            if finding:
                result = self._published(result, plan, folder, finding.score)
        self._print_search(result, ended.error)
        problems = list(outputs.write(self.reports, merge([result])).values())
        if result.artifact and self.test and result.pin:
            guard.write(self.test, plan, result.pin, self._options(plan))
        self._print_ending(result, plan, folder, finding)
        if problems:
            raise UsageError("; ".join(problems))
        return 0 if result.artifact else _NOTHING_SAVED

    def _planned(self) -> tuple[Plan, float]:
        """With the seconds that count against the search's. Downloading and loading the model do not."""
        import torch

        from ..tasks import plan, preparing

        given = self.arguments
        if threads := self.settings.get("threads"):
            torch.set_num_threads(threads)
        options = {"task": given.task, "columns": given.column, "trust_remote_code": given.trust_remote_code}
        prepared = preparing.prepare(given.model, given.data, batch_size=self.batch_size, **options)
        _say("Model", f"{given.model}: {type(prepared.source.model).__name__}, for {prepared.source.task.name}")
        start = clock.now()
        seconds = self.settings.setdefault(
            "search_time", Settings.search_time * (2 if prepared.source.task is SPEECH else 1)
        )
        made = plan.of(prepared, self.least, seconds, given.max_new_tokens)
        used, medium = made.count, prepared.medium
        _say("Data", f"{used} {medium.plural} from {given.data}{medium.described}" if given.data else "generated")
        limit = made.prepared.measure.in_words(made.least, f"the {medium.plural}")
        _say("Limit", f"{limit}, against the original{f'. {capital(made.remark)}' if made.remark else ''}")
        return made, clock.now() - start

    def _searched(self, session: Session, plan: Plan, spent: float) -> Outcome:
        from ..session.outcome import Label
        from ..tasks import guard

        start, settings = clock.now(), dict(self.settings)
        if plan.prepared.generates and self.batch_size > 1:
            settings["batch_size"] = self.batch_size
        experiment = plan.experiment(settings)
        spent += clock.now() - start
        left = max(settings["search_time"] - spent, 1e-3)
        experiment = replace(experiment, settings=replace(experiment.settings, search_time=left))
        progress = ProgressLine("searching", to_stderr, in_place=sys.stderr.isatty())
        try:
            label = Label(guard.label(self.arguments.model))
            ended = session.run(experiment, label, lambda phase, seconds: progress.show(phase, spent + seconds))
        finally:
            progress.clear()
        if ended.error and not ended.result.trials:
            raise UsageError(str(ended.error))
        elapsed = spent + (ended.result.total_elapsed_time or 0)
        return replace(ended, result=replace(ended.result, total_elapsed_time=elapsed))

    def _published(self, result: Result, plan: Plan, folder: Path, agreement: float) -> Result:
        from ..saved import folders
        from ..session import outcome
        from ..tasks import serving

        staged = Path(str(result.artifact))
        serving.complete(staged, plan.prepared, {"agreement": agreement})
        serving.require_free(self.shown)
        if kept := folders.put(staged, folder, result.nodeid):
            _say("Note", f"{self.shown} held another model or changes of yours, which are now in {kept.name}")
        code = "\n".join(serving.lines(self.shown, folder, plan.prepared))
        return outcome.with_file(result, str(folder), code, f"saved in {self.shown}")

    def _options(self, plan: Plan) -> dict[str, Any]:
        """Those that make `prepare` give a test the same model and samples."""
        given = self.arguments
        options = {
            "data": self.data,
            "columns": given.column,
            "task": given.task,
            "batch_size": self.batch_size > 1 and not plan.prepared.generates and self.batch_size,
            "samples": len(plan.prepared.samples),
            "trust_remote_code": given.trust_remote_code,
        }
        return {name: value for name, value in options.items() if value}

    def _print_search(self, result: Result, error: AlmaError | None) -> None:
        print("", *terminal.render_searches([result], _width())[1:], "", sep="\n")
        # The last check has made up for an optimistic figure.
        said = [one.text for one in result.cautions if one.kind in cautions.DOUBTS and one.kind != cautions.OPTIMISTIC]
        for text in (*said, *result.warnings[:1], *([str(error)] if error else ())):
            _say("Note", text)

    def _print_ending(self, result: Result, plan: Plan, folder: Path, finding: Finding | None) -> None:
        if finding is None:
            stale = f" {self.shown} is left from an earlier run." if folder.is_dir() and any(folder.iterdir()) else ""
            keep = "Keep the original. " * (result.status == "success")
            if any("search_time" in (one.reason or "") for one in result.trials):
                keep = "The time ran out before a faster form was found, so try a longer --search-time. "
            _say("Result", f"{keep}Nothing was saved.{stale}")
            return
        from ..tasks import serving

        rate = units.rate(result.throughput or 0, counted_in(result))
        setting = (
            f"{result.device}, batch size {result.batch_size or 1}, {units.counted(result.threads or 1, 'thread')}"
        )
        setting += ", greedy decoding" * plan.prepared.generates
        _say(
            "Gain", f"{units.ratio(result.speedup or 1)} the original's speed, with {result.chosen}: {rate} ({setting})"
        )
        _say("Quality", finding.words)
        if self.test:
            _say("Test", str(self.test))
        load_time = figures.LOAD_TIME.of(result)
        start = f", which gives its first answer {units.duration(load_time)} after Python starts" if load_time else ""
        _say("Saved", f"{self.shown}{start}")
        if plan.prepared.tokenizer is None and (takes := serving.shapes(folder)):
            _say("Takes", takes)
        print("", textwrap.indent(str(result.snippet), "    "), sep="\n")


def _least(text: str | None) -> float | None:
    try:
        return None if text is None else float(from_text("min_token_agreement", text))
    except UsageError:
        raise UsageError(f"--min-agreement must be {SHARE.expected}, not {text!r}.") from None


def _say(heading: str, text: str) -> None:
    options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False, "subsequent_indent": " " * 9}
    print(textwrap.fill(f"{heading + ':':<9}{printable(text)}", _width(), **options), flush=True)


def _width() -> int:
    return max(80, shutil.get_terminal_size().columns)
