"""The object that a test gets as `alma`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..results import Result
from ..scenarios import GENERATION, TRAINING
from .item import BenchmarkItem


class Alma:
    """Converts, checks and times a model. A test calls it once, or calls one of its methods once."""

    def __init__(self, item: BenchmarkItem) -> None:
        self._item = item

    @property
    def conversion(self) -> str:
        """The name of this item's conversion."""
        return self._item.case.conversion.name

    @property
    def device(self) -> str:
        """The device that this item runs on."""
        return self._item.device

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Result:
        """Benchmark `model(*args, **kwargs)`. Every keyword goes to the model, so put settings in the marker."""
        __tracebackhide__ = True
        from ..jobs.calls import Call

        return self._item.run(model, [Call(args, kwargs)], {})

    def run(self, model: Any, batches: Iterable[Any], **settings: Any) -> Result:
        """Benchmark the model on a DataLoader or another iterable of batches."""
        __tracebackhide__ = True
        return self._item.run(model, batches, settings)

    def generate(
        self, model: Any, tokenizer: Any, prompts: Iterable[Any], *, max_new_tokens: int = 64, **settings: Any
    ) -> Result:
        """Benchmark a transformers model that makes exactly `max_new_tokens` tokens for each prompt, greedily."""
        __tracebackhide__ = True
        from ..scenarios.generation.prompts import Prompts

        return self._item.run(model, Prompts(tokenizer, prompts, max_new_tokens), settings, GENERATION.name)

    def train(
        self,
        model: Any,
        batches: Iterable[Any],
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        optimizer: Callable[[Any], Any] | None = None,
        **settings: Any,
    ) -> Result:
        """Benchmark whole training steps of a copy of the model.

        `loss(model, batch)` defaults to the output's `loss`, and `optimizer(parameters)` to AdamW.
        """
        __tracebackhide__ = True
        from ..scenarios.training.objective import Trainee

        return self._item.run(Trainee(model, loss, optimizer), batches, settings, TRAINING.name)

    def __repr__(self) -> str:
        return f"<alma {self.conversion} on {self.device}>"
