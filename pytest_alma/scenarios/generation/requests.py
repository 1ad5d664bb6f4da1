"""An engine bound to its prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...errors import ConversionError
from ...saved.engine import Engine
from ...saved.token_rows import visible
from ...system import clock
from ...worker.converting import Converted, Variant
from ...worker.runnable import Runnable
from ...worker.timing.timers import Request
from ...worker.workload import Workload

# Enough for a compiler to meet the prompt's pass, the first step of decoding and a later one.
_PRIMING_TOKENS = 4


class RunnableEngine(Runnable):
    _REJECTION = "the unconverted model cannot generate from its prompts ({shapes}): {cause}"

    def __init__(self, converted: Converted, workload: Workload, engine: Engine, new_tokens: int) -> None:
        self.engine = engine
        self.new_tokens = new_tokens
        super().__init__(converted, workload)
        # A call returns with its tokens on the host.
        self.has_own_queue, self.synchronize = True, None

    def shortened(self, request: Request) -> Request:
        return replace(request, model=partial(self._generate, new_tokens=1))

    def in_steps(self, request: Request, on_step: Callable[[], object]) -> Request:
        """A form of it that calls `on_step` after each token."""
        return replace(request, model=partial(self._generate, new_tokens=self.new_tokens, on_step=on_step))

    def _prime(self, variant: Variant) -> Iterator[tuple[int, Request]]:
        for position, given in enumerate(self.workload.calls):
            with self.explained(given):
                start = clock.now()
                given.on(partial(self._generate, new_tokens=min(self.new_tokens, _PRIMING_TOKENS)))
                self.first_call_time += clock.now() - start
            yield position, Request(partial(self._generate, new_tokens=self.new_tokens), given)
        # A cache that fills, or a window that starts to slide, makes a compiler start again.
        if variant.context.guards:
            with self.explained():
                start = clock.now()
                for given in self.workload.calls:
                    given.on(partial(self._generate, new_tokens=self.new_tokens))
                self.first_call_time += clock.now() - start

    def _generate(
        self,
        *,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        new_tokens: int,
        on_step: Callable[[], object] = int,
        **_: Any,
    ) -> list[list[int]]:
        prompts, firsts = visible(input_ids, attention_mask), list[float]()

        def step() -> None:
            if not firsts:
                firsts.append(clock.now())
            on_step()

        start = clock.now()
        rows = self.engine.generate(prompts, new_tokens, step)
        end = clock.now()
        if len(rows) != len(prompts) or any(len(row) != new_tokens for row in rows):
            made = ", ".join(str(len(row)) for row in rows)
            raise ConversionError(f"the model made {made} tokens, where each prompt must get {new_tokens}")
        if not firsts:
            raise ConversionError("generate did not report its first token. It must pass its streamer on")
        later = {"decoding": (end - firsts[0]) / (new_tokens - 1)} if new_tokens > 1 else {}
        self.phases.record(prompt=firsts[0] - start, **later)
        return rows
