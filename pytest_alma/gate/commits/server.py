"""The pytest process in the ref's checkout. It runs a test on request, and hands over its job unmeasured."""

from __future__ import annotations

import random
import re
import sys
import tempfile
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from ... import plugin
from ...conversions.chain import AUTO
from ...plugin import collection
from ...plugin.item import CheckedOnly
from ...plugin.runner import install
from ...processes.channel import Channel
from ...processes.pool import Pool
from ...session.session import Session
from ...system import private_apis, source
from ..checkout import confinement, places
from ..selection import ConftestDeselections
from . import arguments as forwarding
from .protocol import Inventory, Offer, Plan, Request, function_of

if TYPE_CHECKING:
    from ...session.experiment import Experiment

# The ref's own addopts may ask for these. Here nothing is filtered, distributed, gated, debugged or written.
OVERRIDDEN: dict[str, Any] = {
    **dict.fromkeys(("alma_against", "alma_against_python", "alma_baseline", "alma_profile", "alma_select")),
    "alma_save": None,
    **dict.fromkeys(("alma_update_baseline", "alma_strict", "alma_report", "alma_check_only", "alma_skip"), False),
    **dict.fromkeys(("lf", "stepwise", "usepdb", "trace", "distload", "looponfail"), False),
    **dict.fromkeys(("xmlpath", "log_file", "report_log", "htmlpath", "numprocesses")),
    "alma_same_tests": False,
    "alma_accept": [],
    "alma_output": [],
    "tx": [],
    "dist": "no",
    "maxfail": 0,
    "no_cov": True,
    "timeout": 0,
}


def main(scratch: str) -> int:
    channel = Channel.from_standard_streams()
    plan: Plan = channel.receive()
    if plan.folder_on_path:
        sys.path.insert(0, str(plan.folder))
    server = _Server(channel, plan, Path(scratch))
    server.confine()
    # Rewriting asserts would put pytest's import hook before the redirect.
    arguments = [*plan.arguments, "--assert=plain", "--color=no", f"--basetemp={Path(scratch, 'tmp')}"]
    return int(pytest.main(arguments, plugins=[server, server.deselections]))


class _Server:
    def __init__(self, channel: Channel, plan: Plan, scratch: Path) -> None:
        self._channel = channel
        self._plan = plan
        self._scratch = scratch
        self._items: dict[str, pytest.Item] = {}
        self._inventory = Inventory()
        self._request = Request("")
        self._offered = False
        writable = (*plan.writable, *places.common_folders(plan.redirect.live))
        self._confinement = confinement.Confinement(plan.redirect, tuple(map(str, writable)))
        self._start_up = scratch / "start-up"
        self.deselections = ConftestDeselections()

    def confine(self) -> None:
        self._confinement.install()
        self._confinement.pass_on(self._start_up)

    def pytest_addoption(self, pluginmanager: pytest.PytestPluginManager) -> None:
        # Under its entry point's name, so that it loads once, also where it is not installed.
        pluginmanager.register(plugin, "alma")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> Generator[None]:
        vars(early_config.known_args_namespace).update(no_cov=True, alma_against=None)
        yield
        plugins = early_config.pluginmanager.get_plugins()
        args.extend(forwarding.for_project(self._plan.words, plugins, self._plan.redirect.checkout))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(OVERRIDDEN)
        return (yield)

    def pytest_configure(self, config: pytest.Config) -> None:
        install(config, _Offering(self, config.rootpath, _PackingOnly(self._scratch)))
        self._inventory.addopts.extend(config.getini("addopts"))
        # With strict markers, pytest refuses a -m that names a marker which is newer than the ref.
        for name in re.findall(r"[^\s()]+", config.option.markexpr):
            config.addinivalue_line("markers", name)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._inventory.functions.add(function_of(item.nodeid))
        if (case := collection.case_of(item)) and case.conversion != AUTO:  # which no gate measures
            redirect = self._plan.redirect
            nodeid = item.nodeid.replace(str(redirect.checkout), str(redirect.live))
            self._items[nodeid] = item

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._inventory.opened.add(collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._inventory.broken[report.nodeid] = f"{report.nodeid} is not collected: {_cause(report)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        # All that were collected, whatever -m dropped since, with the marks that conftest files added.
        for nodeid, item in self._items.items():
            if case := collection.case_of(item):
                marks = tuple(str(mark.name) for mark in item.iter_markers())
                self._inventory.benchmarks[nodeid] = case.conversion.name, marks
                if item.nodeid in self.deselections.by:
                    self._inventory.dropped.add(nodeid)
        self._channel.send(self._inventory)
        while request := self._channel.receive():
            self._request, self._offered = request, False
            reports = _run(self._items[request.nodeid])
            self._channel.send(None if self._offered else _why_no_offer(reports))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """In a rerun: what a test draws without seeding would depend on the tests that ran before."""
        if self._plan.reseeds:
            import numpy as np
            import torch

            random.seed()
            np.random.seed()
            torch.manual_seed(random.getrandbits(32))

    def hand_over(self, experiment: Experiment, pool: Pool) -> NoReturn:
        experiment = replace(experiment, settings=replace(experiment.settings, **self._request.settings, isolate=True))
        with experiment.packed(pool) as job:
            environment = confinement.without(self._start_up, job.origin.environment)
            job = replace(job, origin=replace(job.origin, environment=environment, prepare=self._confinement))
            self._offered = True
            self._channel.send(Offer(job, experiment.versions(), source.module_files()))
            self._channel.receive()
        raise CheckedOnly


class _Offering(Session):
    """Hands each experiment over, where another session would measure it."""

    def __init__(self, server: _Server, root: Path, pool: Pool) -> None:
        super().__init__(root, pool)
        self._server = server

    def run(self, experiment: Experiment, *_: Any, **__: Any) -> NoReturn:
        self._server.hand_over(experiment, self.pool)


class _PackingOnly(Pool):
    """The candidate's pytest starts the workers of both sides, and removes the scratch folder."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._parent = scratch

    def fork_server(self, *_: Any, **__: Any) -> Any:
        return None

    def new_folder(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=purpose, dir=self._parent))


def _run(item: pytest.Item) -> list[pytest.TestReport]:
    """Run one test. Wider fixtures stay for as long as tests need them."""
    try:
        private_apis.tear_down_for(item)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        print(f"an earlier test's fixtures failed to tear down: {error!r}", file=sys.stderr)
    return private_apis.run_unlogged(item)


def _why_no_offer(reports: list[pytest.TestReport]) -> str:
    for report in reports:
        if not report.passed:
            return f"the test {'is skipped' if report.skipped else 'fails'}: {_cause(report)}"
    return "the test never calls alma"


def _cause(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).partition("\n")[0]
    lines = report.longreprtext.strip().splitlines() or [""]
    return next((line[1:] for line in reversed(lines) if line.startswith("E ")), lines[-1]).strip()
