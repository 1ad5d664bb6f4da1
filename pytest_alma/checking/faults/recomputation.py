"""Find a module whose state changes again when a checkpoint runs it for the second time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from ...jobs import trees
from ...parts import names
from ...results.units import listed
from ...worker import converting
from ...worker.stages import LoadedModel
from ..capture import lines
from ..capture.lines import Line
from .diagnosis import marks
from .findings import Fault

_STEP = "ACTIVATION_CHECKPOINTING"


def fault_in(loaded: LoadedModel) -> Fault | None:
    """The innermost module that, run again on the same input, changes its own state and answers otherwise."""
    if not (steps := [step for step in loaded.steps if step.name == _STEP]):
        return None
    watcher, model = _Watcher(), loaded.model.get_submodule("model")
    with ExitStack() as stack, set_checkpoint_early_stop(False):
        # Before the step, which takes hold of each block's `forward`.
        for name, module in model.named_modules():
            stack.enter_context(
                names.method_replaced(module, "forward", partial(watcher.see, name, module, module.forward))
            )
        inputs = replace(loaded.inputs, steps=steps, brief=loaded.scenario.brief(loaded.job))
        loss = inputs.calls[0].on(converting.convert(loaded.model, inputs))
        watcher.is_backward = True
        with suppress(RuntimeError):  # torch notices where the second run has other shapes
            loss.backward()
    return watcher.fault


class _Watcher:
    def __init__(self) -> None:
        self.is_backward = False
        self.fault: Fault | None = None
        self._answers: dict[tuple[str, str], set[str]] = {}

    def see(self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given, before = _fingerprint((args, kwargs)), marks(module)
        outputs = forward(*args, **kwargs)
        answer, answers = _fingerprint(outputs), self._answers.setdefault((name, given), set())
        if not self.is_backward:
            answers.add(answer)
        elif answers and answer not in answers and self.fault is None:
            changed = [key for key, mark in marks(module).items() if before.get(key) != mark and "." not in key]
            if changed:
                cause = (
                    f"checkpointing runs it twice in each step, and each run updates its {listed(changed)}."
                    " Update that outside the block, or leave checkpointing out"
                )
                self.fault = Fault(name, type(module).__name__, _line_of(forward, changed[0]), cause, is_certain=True)
        return outputs


def _fingerprint(tree: Any) -> str:
    return repr([(tensor.shape, tensor.detach().abs().sum().item()) for tensor in trees.tensors(tree)])


def _line_of(forward: Callable[..., Any], state: str) -> str | None:
    """The first one that mentions the state."""
    with suppress(OSError, TypeError):
        function = inspect.unwrap(forward)
        (source, start), file = inspect.getsourcelines(function), inspect.getfile(function)
        offset = next((offset for offset, text in enumerate(source) if f"self.{state}" in text), 0)
        return str(Line(file, start + offset)) if lines.is_the_models(file) else None
    return None
