"""Follow which of the project's files each item uses, from before the first conftest file to its last worker."""

from __future__ import annotations

import json
from collections.abc import Generator, Hashable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pytest

from ...errors import UsageError
from ...plugin import collection
from ...probes.files import module_files
from ...results import Source
from ...system.source import describe
from ..checkout.repository import Repository
from .ledger import Ledger
from .tracing import Use, trace_worker

if TYPE_CHECKING:
    from ...jobs.job import Job
    from ...processes.workers import Worker

USAGE = pytest.StashKey["Usage"]()
_SOURCE = "alma_source"
_LOG = "uses.jsonl"


def start(config: pytest.Config) -> None:
    with suppress(UsageError):  # the gate says so, once it is configured
        config.stash[USAGE] = usage = Usage(config, Ledger(Repository.around(config.rootpath).root))
        config.add_cleanup(usage.ledger.close)
        config.pluginmanager.register(usage)
        if config.inipath:
            usage.ledger.add_modules([str(config.inipath)])


class Usage:
    """`modules` has the files of the modules that the running item's workers loaded."""

    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self._config = config
        self.ledger = ledger
        self.modules: dict[str, str] = {}
        self._parts: list[Hashable] = []
        self._request: pytest.FixtureRequest | None = None
        self._fixtures: set[tuple[str, str]] = set()
        self._nodeid = ""

    @cached_property
    def source(self) -> Source:
        """git reads changed files for this, which every process that is tracing by then would take for its own use."""
        given = getattr(self._config, "workerinput", {}).get(_SOURCE)
        return Source(**given) if given else describe(self._config.rootpath)

    def of_item(self) -> set[Use]:
        """What the running item has used so far, also through fixtures that were built for an earlier one."""
        self.ledger.catch_up()
        names = self._request.fixturenames if self._request else ()
        fixtures = [(place, name) for place, name in self._fixtures if name in names and self._nodeid.startswith(place)]
        return self.ledger.used_by([*self._parts, *fixtures])

    def traced(self, job: Job) -> Job:
        # A job that is prepared already is the ref's.
        if not self.ledger.is_tracing or job.origin.prepare:
            return job
        self.ledger.catch_up()  # new folders are watched from now on
        if not job.settings.isolate:
            self.ledger.add(Use("doubt", "with isolate=False, it shares its process with other tests"))
            return job
        prepare = partial(trace_worker, self.ledger.root, job.folder / _LOG)
        return replace(job, origin=replace(job.origin, prepare=prepare))

    def question(self, worker: Worker) -> None:
        if getattr(worker.job.origin.prepare, "func", None) is trace_worker:
            modules = module_files(worker)
            self.modules |= modules
            self.ledger.add_modules(modules.values())
            for use in _uses_of(worker.job):
                if use.kind != "written":  # it would hide that Linux saw the file opened
                    self.ledger.add(use)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SOURCE] = asdict(self.source)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        if isinstance(collector, pytest.Session | pytest.Directory):
            return (yield)
        with self.ledger.part(collector.path):
            self.ledger.add_modules([str(collector.path)])
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        # The conversions of one test share a part, since the first may load what the others find ready.
        case = collection.case_of(item)
        test = collection.test_id(item, case) if case else item.nodeid
        self._parts, self._request, self._nodeid, self.modules = [item.path, test], None, item.nodeid, {}
        with self.ledger.part(test):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._request = request  # it comes to know all of the item's fixtures
            return (yield)
        key = "" if fixturedef.baseid == "." else fixturedef.baseid, fixturedef.argname
        self._fixtures.add(key)
        with self.ledger.part(key, anew=True):
            return (yield)


def _uses_of(job: Job) -> set[Use]:
    try:
        return {Use(*json.loads(line)) for line in (job.folder / _LOG).read_text().splitlines()}
    except (OSError, ValueError):
        return {Use("doubt", "a worker could not be traced")}
