"""Notice which items a conftest file deselects. pytest does not say whose hook dropped an item."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest


class ConftestDeselections:
    """`by` has the conftest file that dropped each item, by node id."""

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
