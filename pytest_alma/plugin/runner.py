"""The hooks around each test, in a process that has collected benchmarks."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from ..errors import AlmaError, LimitExceeded, Unavailable, one_line
from ..processes import log
from ..processes.pool import Pool
from ..processes.timing_lock import HOST
from ..results import Result, results_file
from ..scenarios import DEFAULT
from ..session import limits
from ..session.outcome import ended_as, without_file
from ..session.session import Session
from ..system import private_apis
from . import RESULT_ATTRIBUTE, TRACE_ATTRIBUTE, cancelling, collection, parallel, saving
from .fixture import Alma
from .item import BenchmarkItem, CheckedOnly

# Whether the test ended with an error other than a missed limit or the gate's, such as an assertion of its own.
REJECTED_ATTRIBUTE = "alma_rejected"

_RUNNER = pytest.StashKey["Runner"]()
_ITEM = pytest.StashKey[BenchmarkItem]()


def runner(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        worker = parallel.xdist_worker(config)
        session = Session(
            config.rootpath,
            Pool(worker.lock() if worker else None),
            timed=not config.option.alma_check_only,
            traced=bool(config.option.alma_profile),
            destination=config.stash.get(saving.DESTINATION, None),
        )
        install(config, session)
    return config.stash[_RUNNER]


def session_of(config: pytest.Config) -> Session:
    """The session in which this process's benchmarks run."""
    return runner(config).session


def install(config: pytest.Config, session: Session) -> None:
    """Have this process's benchmarks run in the session. It must come before collection ends."""
    config.stash[_RUNNER] = Runner(config, session)
    config.pluginmanager.register(config.stash[_RUNNER])
    cancelling.watch(config)
    config.add_cleanup(session.close)


class Runner:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self.session = session
        self._config = config
        self._worker = parallel.xdist_worker(config)

    def fixture(self, request: pytest.FixtureRequest) -> Alma:
        if _ITEM not in request.node.stash:
            pytest.fail(
                "alma must be an argument of a pytest test function or of one of its fixtures,"
                " so that the test can be run once per conversion.",
                pytrace=False,
            )
        return Alma(request.node.stash[_ITEM])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.session.pool.timing_lock.using(self._resources(item)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if case := collection.case_of(item):
            self._prepare(item, BenchmarkItem(self.session, item, case))
        try:
            yield
        except CheckedOnly:
            raise pytest.skip.Exception("--alma-check-only: checked in a fixture, which has no figures") from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        benchmark = item.stash.get(_ITEM, None)
        if benchmark and benchmark.lack:
            pytest.fail(f"--alma-strict: {benchmark.lack}", pytrace=False)
        try:
            yield
        except CheckedOnly:
            return
        if benchmark and not benchmark.called and limits.any_set(benchmark.settings()):
            pytest.fail("this test has limits but never called alma, so nothing was measured.", pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        benchmark = item.stash.get(_ITEM, None)
        if benchmark is None:
            return report
        # A subtest has a report of its own, and its test goes on.
        benchmark.has_failed |= report.failed
        if call.when == "teardown" and self.session.destination and benchmark.reported:
            saving.settle(self.session.destination, benchmark.reported, report, has_failed=benchmark.has_failed)
        elif call.when == "call" or (call.when == "setup" and not report.passed):
            error = call.excinfo.value if call.excinfo else None
            benchmark.reported = _final_result(benchmark, error)
            # Plain strings are all that xdist can be trusted to carry.
            setattr(report, RESULT_ATTRIBUTE, results_file.encode(without_file(benchmark.reported)))
            setattr(report, TRACE_ATTRIBUTE, benchmark.trace)
            setattr(report, REJECTED_ATTRIBUTE, error is not None and not isinstance(error, LimitExceeded))
            if isinstance(error, AlmaError) and report.failed:
                self._shorten(report, item, call, error)
        return report

    def _prepare(self, item: pytest.Item, benchmark: BenchmarkItem) -> None:
        """Decide on a skip now. From the fixture, it would come after the session's models were built."""
        item.stash[_ITEM] = benchmark
        try:
            benchmark.place()
        except Unavailable as error:
            # Only the call shows what the test is for. A wide selector must not demand an engine that it will not use.
            if error.fixable and not benchmark.case.conversion.suits(DEFAULT):
                return
            # Under --alma-strict it fails in the call phase instead, where the user's own skips have had their say.
            if benchmark.fails_for_lack(error):
                benchmark.lack = error
            else:
                item.add_marker(pytest.mark.skip(reason=str(error)))
        else:
            self.session.pool.fork_server()  # it imports torch while the fixtures are built

    def _resources(self, item: pytest.Item) -> list[str]:
        gpus = self._worker.gpus_time_in_parallel() if self._worker else []
        own = self._worker.gpu() if self._worker and gpus and collection.case_of(item) else None
        return [HOST, own] if own else [HOST, *gpus]

    def _shorten(
        self, report: pytest.TestReport, item: pytest.Item, call: pytest.CallInfo[None], error: AlmaError
    ) -> None:
        """Show the user's own lines, the message, and the end of what the worker printed."""
        assert call.excinfo is not None
        if self._config.option.tbstyle in ("auto", "long") and not self._config.option.fulltrace:
            report.longrepr = private_apis.short_failure(item, call.excinfo)
        if lines := error.log.rstrip().splitlines():
            shown, hidden = log.abridged(error.log) if self._config.get_verbosity() < 1 else (lines, 0)
            text = "\n".join([*([f"[{hidden} more lines: -v shows them]"] if hidden else []), *shown])
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("worker output", text)  # type: ignore[union-attr]


def _final_result(benchmark: BenchmarkItem, error: BaseException | None) -> Result:
    """The result, corrected for what the test itself did around the call."""
    result = benchmark.result
    if result.status != "success":
        return result
    if isinstance(error, pytest.skip.Exception):
        return ended_as("skipped", error.msg or "skipped", result)
    if error is not None:
        reason = getattr(error, "msg", None) if isinstance(error, pytest.fail.Exception) else None
        return ended_as("failed" if result.throughput else "error", reason or one_line(error), result)
    return result if benchmark.called else ended_as("skipped", "the test never called alma", result)
