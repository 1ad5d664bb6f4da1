"""Tell a benchmark that is gone from one that the command line left out."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Generator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..conversions import selectors
from ..plugin import collection, ini
from ..system import private_apis


class Selection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: set[str] = set()
        self._opened: set[Path] = set()
        self._items: dict[str, pytest.Item] = {}
        self._selected: set[str] = set()
        self.deselections = ConftestDeselections()

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        self._parser = parser

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        self._selected = set(map(collection.stable_id, session.items))
        yield

    def wanted(self) -> dict[str, str]:
        """The conversion of each benchmark that this run selects, or that another plugin leaves to another shard."""
        cases = {nodeid: collection.case_of(item) for nodeid, item in self._items.items()}
        return {nodeid: case.conversion.name for nodeid, case in cases.items() if case and not self._is_dropped(nodeid)}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        # As the innermost wrapper, this sees the items before --lf drops those that passed.
        report = yield
        self._collected.update(node.nodeid for node in report.result or ())
        if report.result or not report.passed:
            self._opened.add(collector.path)
        return report

    def file_of(self, nodeid: str) -> Path:
        return self._config.rootpath / nodeid.partition("::")[0]

    def targets(self) -> list[tuple[Path, str]]:
        """Each path that pytest was pointed at, with what follows its `::`."""
        parts = (str(argument).partition("::") for argument in self._config.args)
        return [(self._absolute(path), inside) for path, _, inside in parts]

    def is_targeted(self, nodeid: str) -> bool:
        file, name = self.file_of(nodeid), nodeid.partition("::")[2]
        if self._config.option.pyargs and file in self._opened:
            return True
        return any(
            file.is_relative_to(path) and (inside in ("", name) or name.startswith((f"{inside}::", f"{inside}[")))
            for path, inside in self.targets()
        )

    def misses(
        self, nodeid: str, conversion: str, marks: Collection[str] | None = None, then: Namespace | None = None
    ) -> bool:
        """Whether the item does not run, although the filters that applied `then` would have kept it.

        `marks` are those that it had then, and may be unknown.
        """
        now = self._config.option
        if self._is_ignored(nodeid, then or now) or self._is_deselected(nodeid, conversion, marks, then or now):
            return False
        if nodeid not in self._collected:
            return not self._has_passed_before(nodeid)
        return then is not None and self._is_dropped(nodeid)

    def is_newly_dropped(self, nodeid: str, marks: Collection[str], is_changed: Callable[[Path], bool]) -> bool:
        """By a conftest file that changed, or for other marks than these. An old hook may only deal out shards."""
        item, file = self._items.get(nodeid), self.deselections.by.get(nodeid)
        if item is None or file is None or (case := collection.case_of(item)) is None:
            return False
        if self._is_deselected(nodeid, case.conversion.name, marks, self._config.option):
            return False
        return is_changed(file) or set(marks) != {mark.name for mark in item.iter_markers()}

    def options_with(self, addopts: Sequence[str], command_line: Sequence[str]) -> Namespace:
        """The filters as they would be with another ini file."""
        if list(addopts) == self._config.getini("addopts"):
            return self._config.option
        return self._parser.parse_known_args([*addopts, *command_line])

    def _is_dropped(self, nodeid: str) -> bool:
        """By pytest's filters or ours. Other plugins deselect too, as for a shard, and that is no loss."""
        item = self._items.get(nodeid)
        if item is None or nodeid in self._selected or (case := collection.case_of(item)) is None:
            return False
        marks = [mark.name for mark in item.iter_markers()]
        return self._is_deselected(nodeid, case.conversion.name, marks, self._config.option)

    def _has_passed_before(self, nodeid: str) -> bool:
        file = self.file_of(nodeid)
        return getattr(self._config.option, "lf", False) and file.exists() and file not in self._opened

    def _is_ignored(self, nodeid: str, option: Namespace) -> bool:
        file = self.file_of(nodeid)
        return any(file.is_relative_to(self._absolute(path)) for path in option.ignore or ()) or any(
            fnmatch(str(path), str(self._absolute(glob)))
            for glob in option.ignore_glob or ()
            for path in (file, *file.parents)
        )

    def _is_deselected(self, nodeid: str, conversion: str, marks: Collection[str] | None, option: Namespace) -> bool:
        if option.alma_skip or nodeid.startswith(tuple(option.deselect or ())):
            return True
        wanted = ["*"] if option.alma_select is None else ini.split_selectors(option.alma_select)
        words = [word.lower() for word in (*re.split("/|::", nodeid), *(marks or ()))]

        def has_keyword(name: str, /, **_: object) -> bool:
            return any(name.lower() in word for word in words)

        def has_mark(name: str, /, **_: object) -> bool:
            return name in (marks or ())

        filters = [(option.keyword, has_keyword), ("" if marks is None else option.markexpr, has_mark)]
        return not any(selectors.matches(selector, conversion) for selector in wanted) or any(
            text.strip() and not private_apis.expression_holds(text, matcher) for text, matcher in filters
        )

    def _absolute(self, path: str) -> Path:
        return Path(os.path.abspath(self._config.invocation_params.dir / path))


class ConftestDeselections:
    """`by` has the conftest file that dropped each item, by node id. pytest does not say whose hook it was."""

    def __init__(self) -> None:
        self.by: dict[str, Path] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
        with pytest.MonkeyPatch.context() as patch:
            for hook in config.hook.pytest_collection_modifyitems.get_hookimpls():
                file = Path(getattr(hook.plugin, "__file__", None) or "")
                if file.name == "conftest.py" and not (hook.wrapper or hook.hookwrapper):
                    patch.setattr(hook, "function", partial(self._watch, hook.function, file, items))
            return (yield)

    def _watch(self, hook: Callable[..., object], file: Path, items: list[pytest.Item], *arguments: Any) -> object:
        before = set(items)
        answer = hook(*arguments)
        self.by.update(dict.fromkeys((item.nodeid for item in before.difference(items)), file))
        return answer
