"""`pytest-alma bisect`, as a plugin: this checkout's pytest collects the benchmarks, and other commits run them."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from ...errors import UsageError
from ...plugin import collection
from ...plugin.runner import session_of
from ..commits.server import OVERRIDDEN

if TYPE_CHECKING:
    from .search import Answer


class Bisection:
    """Once pytest has ended, it has an `answer`, or an `error` that says why the search could not be made."""

    def __init__(self, good: str, bad: str) -> None:
        self.answer: Answer | None = None
        self.error: UsageError | None = None
        self._ends = good, bad

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(OVERRIDDEN, alma_select=config.getoption("alma_select", None), verbose=-2)
        return (yield)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._pool = session_of(config).pool

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        from .search import Search

        if session.testsfailed:
            return None  # pytest reports the files that it could not collect
        nodeids = [collection.stable_id(item) for item in session.items if collection.case_of(item)]
        try:
            self.answer = Search(session.config, self._pool, *self._ends).run(nodeids)
        except UsageError as error:
            self.error = error
        return True
