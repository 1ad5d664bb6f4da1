"""The pytest plugin. Every pytest run imports this module, so all else loads only when a benchmark shows up."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from . import options

if TYPE_CHECKING:
    from .fixture import Alma

MARKER = "conversions"
# The name under which a result travels on a test report.
RESULT_ATTRIBUTE = "alma_result"
# With --alma-save, the teardown's report has the result again, with what became of its model.
SETTLED_ATTRIBUTE = "alma_settled"
TRACE_ATTRIBUTE = "alma_trace"


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    early_config.stash[options.ENVIRONMENT] = dict(os.environ)
    if early_config.known_args_namespace.alma_against is not None:
        from ..gate.identity import usage

        usage.start(early_config)
    yield
    options.reject_misspelt_flags(parser, args)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(*selectors, **settings): benchmark once per conversion, with the alma fixture.",
    )
    options.load(config)
    config.pluginmanager.register(_Listener(config))
    if options.is_reporting(config):
        from .recorder import recorder

        recorder(config)
    if config.option.alma_save is not None:
        from . import saving

        saving.configure(config)
    if options.is_gating(config):
        from . import gating

        gating.configure(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "alma" in metafunc.fixturenames or metafunc.definition.get_closest_marker(MARKER):
        from . import collection

        collection.parametrize(metafunc)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if options.is_selecting(config) or any(map(_concerns_us, items)):
        from . import collection

        collection.select_items(config, items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if any("alma" in getattr(item, "fixturenames", ()) for item in session.items):
        from .runner import runner

        runner(session.config)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if _concerns_us(item):
        from . import collection

        if reason := collection.idle_mark(item):
            pytest.fail(reason, pytrace=False)


@pytest.fixture
def alma(request: pytest.FixtureRequest) -> Alma:
    """Convert, check and time a model: `alma(model, *args, **kwargs)` or `alma.run(model, batches)`."""
    from .runner import runner

    return runner(request.config).fixture(request)


def _concerns_us(item: pytest.Item) -> bool:
    return "alma" in getattr(item, "fixturenames", ()) or item.get_closest_marker(MARKER) is not None


class _Listener:
    """An xdist controller collects nothing, and first learns of benchmarks from their reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, RESULT_ATTRIBUTE) and not hasattr(self._config, "workerinput"):
            from .recorder import recorder

            recorder(self._config).record(report)
