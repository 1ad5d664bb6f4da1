"""--alma-save: the folder that models go to, and what the run says of them at its end."""

from __future__ import annotations

import pytest

from ..errors import SavingError
from ..reports.text import ascii_only
from ..results import Result, cautions, results_file, units
from ..saved import folders
from ..session.artifacts import Destination
from ..session.outcome import ended_as
from . import SETTLED_ATTRIBUTE, collection, options
from .recorder import recorder

DESTINATION = pytest.StashKey[Destination]()


def configure(config: pytest.Config) -> None:
    with options.as_usage_error("--alma-save: "):
        destination = Destination.of(config.option.alma_save, config.invocation_params.dir)
    config.stash[DESTINATION] = destination
    config.add_cleanup(destination.close)
    config.pluginmanager.register(_Claims(destination))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary(config))


def settle(destination: Destination, result: Result, teardown: pytest.TestReport, *, has_failed: bool) -> None:
    """Publish the item's model or drop it. Only now is it known whether the item has passed."""
    if result.status != "success" or has_failed or not teardown.passed:
        result = destination.discard(result)
    else:
        try:
            result = destination.publish(result)
        except SavingError as error:
            teardown.outcome, teardown.longrepr = "failed", str(error)
            result = destination.discard(ended_as("error", str(error), result))
    setattr(teardown, SETTLED_ATTRIBUTE, results_file.encode(result))


class _Claims:
    """Items that are deselected count too, so that `-k` changes no folder's name."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if collection.case_of(item):
            self._destination.nodeids.add(collection.stable_id(item))


class _Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._destination = config.stash[DESTINATION]
        self._earlier = set(folders.models(self._destination.root).values())
        self._recorder = recorder(config)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._config.option.collectonly:
            return
        results, root, shown = self._recorder.results, self._destination.root, self._destination.shown
        lines = [
            f"{result.nodeid.rpartition('::')[2]} was {reason}"
            for result in results
            for reason in cautions.of_kind(result.cautions, cautions.NOT_SAVED)
        ]
        left = [folder for folder, mark in folders.models(root).items() if mark in self._earlier]
        lines += [f"{shown / folder.name} is left from an earlier run" for folder in left]
        saved = sum(result.artifact is not None for result in results)
        if saved and self._config.option.alma_check_only:
            lines.append("--alma-check-only saved without the limits on speed and the assertions after each alma call")
        for line in [*lines, f"saved {units.counted(saved, 'model')} in {root}"]:
            terminalreporter.line(ascii_only(f"alma: {line}"))
