"""One rank's part of a model that is spread over several."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Spread(nn.Module):
    """It is called as the whole model is. `part` does this rank's computing, and is what a compiler gets.

    While it `is_measured`, outputs stay on the ranks that made them. Otherwise every rank returns them all.
    """

    def __init__(self, part: nn.Module, whole_size: int | None) -> None:
        super().__init__()
        self.part = part
        self.whole_size = whole_size
        self.is_measured = False
        self.training = part.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.part(*args, **kwargs)

    def compile_part(self, compiler: Callable[[nn.Module], Any]) -> None:
        self.part = compiler(self.part)

    @contextmanager
    def measured(self) -> Iterator[None]:
        self.is_measured, before = True, self.is_measured
        try:
            yield
        finally:
            self.is_measured = before
