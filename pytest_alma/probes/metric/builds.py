"""Answer the metric's calls, also those of shapes that the timed build cannot take."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

from torch import nn

from ...checking.outputs import comparing, snapshots
from ...errors import AlmaError, ConversionError, one_line
from ...jobs.calls import Call
from ...results import units
from ...results.cautions import FURTHER_BUILDS, OPTIMISTIC, Caution, of_kind
from ...system import torch_state
from ...worker import converting
from ...worker.converting import Converted

_BUILDS_KEPT = 8


class FurtherBuilds:
    """The timed build where it fits. Otherwise one with dynamic shapes, if that proves right, or one for each shape.

    `fresh_model` gives the unconverted model anew, since steps may change the one that they get.
    """

    def __init__(
        self, timed: Converted, fresh_model: Callable[[], nn.Module], examples: Sequence[Call], tolerance: float
    ) -> None:
        self._timed, self._inputs = timed, timed.inputs
        self._fresh_model, self._examples, self._tolerance = fresh_model, examples, tolerance
        self._dynamic: dict[Hashable, Converted | None] = {}
        self._other_shapes: dict[Hashable, Call] = {}
        self._for_shape = lru_cache(_BUILDS_KEPT)(self._build_for_shape)
        self._optimistic: list[str] = []
        self._timed_shapes = {call.signature() for call in timed.inputs.calls}
        # Such a model takes any call, but only the shapes that were measured get a file.
        self._file_per_shape = timed.inputs.saves and any(callable(one.context.saved_form) for one in timed.variants)

    def answer(self, call: Call) -> Any:
        build = self._timed if self._timed.suits(call) else self._other_build(call)
        if self._file_per_shape and call.signature() not in self._timed_shapes:
            self._other_shapes.setdefault(call.signature(), call.clone())
        try:
            return build(*call.args, **call.kwargs)
        except Exception as error:
            if build.is_eager or isinstance(error, AlmaError):
                raise
            raise ConversionError(f"the metric's call on {call.shapes()} failed: {one_line(error)}") from error

    def cautions(self) -> tuple[Caution, ...]:
        if not self._other_shapes:
            return ()
        shapes = units.counted(len(self._other_shapes), "other input shape")
        text = f"the metric's {shapes} ran on further builds; dynamic_shapes=True makes one build for all"
        return Caution(FURTHER_BUILDS, text), *(Caution(OPTIMISTIC, said) for said in dict.fromkeys(self._optimistic))

    def _other_build(self, call: Call) -> Converted:
        self._other_shapes.setdefault(call.signature(), call.clone())
        structure = call.signature(sizes=False)
        if structure not in self._dynamic:
            self._dynamic[structure] = self._dynamic_build(structure)
        dynamic = self._dynamic[structure]
        return dynamic if dynamic and dynamic.suits(call) else self._for_shape(call.signature())

    def _dynamic_build(self, structure: Hashable) -> Converted | None:
        calls = [call for call in self._examples if call.signature(sizes=False) == structure]
        # One other shape, such as a short last batch, is quicker to build for itself.
        if sum(not self._timed.suits(call) for call in calls) < 2 or converting.without_dynamic_shapes(
            self._inputs.steps
        ):
            return None
        model = self._fresh_model()
        original = converting.convert(model, self._inputs.for_calls("original", calls, dynamic=True, steps=()))
        expected = [snapshots.answer(original, call) for call in calls]
        with suppress(Exception):  # a model that bakes its shapes in still converts for each one
            build = self._built(model, calls, dynamic=True)
            pairs = zip((snapshots.answer(build, call) for call in calls), expected, strict=True)
            if not comparing.compare(pairs, self._tolerance).mismatch:
                return build
        return None

    def _build_for_shape(self, signature: Hashable) -> Converted:
        return self._built(self._fresh_model(), [self._other_shapes[signature]], dynamic=False)

    def _built(self, model: nn.Module, calls: list[Call], *, dynamic: bool) -> Converted:
        name = sha256(repr([call.signature() for call in calls]).encode()).hexdigest()[:16]
        # Converting draws random numbers, which must not change the order of the metric's loader.
        with torch_state.random_state_kept():
            build = converting.convert(model, self._inputs.for_calls(name, calls, dynamic=dynamic))
        self._optimistic += of_kind(build.report.cautions, OPTIMISTIC)
        return build
