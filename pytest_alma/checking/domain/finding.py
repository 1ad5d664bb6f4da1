"""A build's domain: what capturing assumed, made wider or narrower by what the unconverted model shows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ...conversions.step import TOLERANCES
from ...errors import ConversionError
from ...jobs.calls import Call
from ...saved import domain as domains
from ...saved.domain import Condition, Domain, Range
from ...saved.formats import Format
from ...saved.forms import SavedForm
from ...saved.manifest import FORMATS
from ...system import torch_state
from ...worker import converting, models
from ...worker.context import Context
from ..capture import guards
from . import integers, replay
from .probing import Axis, Prober, Sizes
from .replay import Trace

_PROBED = "a trial against the unconverted model failed beyond it"
_MOST_SMALL = 64


class Originals:
    """Copies of the unconverted model: a `fresh` one to change, or a `shared` one only to call."""

    def __init__(self, fresh: Callable[[torch.device], nn.Module]) -> None:
        self.fresh = fresh
        self.shared = lru_cache(1)(lambda device: fresh(device).requires_grad_(False))


def domain_of(
    build: Callable[..., Any],
    originals: Originals,
    form: SavedForm,
    context: Context,
    served: Sequence[Call],
    names: Sequence[str],
    varying: Sequence[Sequence[int]],
) -> Domain:
    """`served` are the user's calls that the build was checked on, and `varying` each input's dimensions that vary."""
    with torch_state.random_state_kept():
        return _Finder(build, originals, context, served, names, varying).domain(FORMATS[form.format])


class _Finder:
    def __init__(
        self,
        build: Callable[..., Any],
        originals: Originals,
        context: Context,
        served: Sequence[Call],
        names: Sequence[str],
        varying: Sequence[Sequence[int]],
    ) -> None:
        self._context, self._names, self._varying = context, names, varying
        self._assumed = context.store.record.read()
        placed = [call.to(context.device) for call in served]
        # The call that the graph was captured with comes first.
        self._calls = sorted(
            placed, key=lambda call: call is not placed[context.adapter.typical_position * any(varying)]
        )
        self._original, self._fresh = originals.shared(context.device), originals.fresh
        tolerance = min(TOLERANCES.get(context.report.precision or "fp32", 0), 1)
        self._prober = Prober(build, self._original, self._calls[0], tolerance, refuses=bool(self._assumed.decisions))
        self._axes = [(position, axis) for position, axes in enumerate(varying) for axis in axes]
        self._measured = [{axis: call.tensors()[axis[0]].shape[axis[1]] for axis in self._axes} for call in self._calls]
        self._example = self._measured[0]
        self._conditions: list[Condition] = []
        self._alike: dict[tuple[int, ...], bool | None] = {}

    def domain(self, file_format: Format) -> Domain:
        ranges = [] if file_format.checks_indices else self._integer_ranges(is_narrow=file_format.narrow_integers)
        self._conditions = self._captured_conditions()
        self._require_no_frozen_values()
        self._drop_needless_conditions()
        for sizes in self._unmeasured():
            if self._holds(self._conditions, sizes) and self._prober.is_right(sizes) is False:
                self._conditions += [Condition(test, _PROBED) for test in self._excluding(sizes)]
        outside = (sizes for sizes in self._measured if not self._holds(self._conditions, sizes) or 0 in sizes.values())
        measured = dict.fromkeys(domains.all_of(self._pins(sizes)) for sizes in outside)
        tests = {one.test for one in self._conditions}
        needed = (one for one in self._conditions if re.sub(r" != 1$", " > 1", one.test) not in tests - {one.test})
        return Domain(tuple(needed), tuple(measured), tuple(ranges), self._assumed.decisions)

    def _integer_ranges(self, *, is_narrow: bool) -> list[Range]:
        call = self._calls[0].clone()
        if all(tensor.is_floating_point() for tensor in call.tensors()):
            return []
        followed = integers.Integers(dict(zip(self._names, call.tensors(), strict=True)))
        with followed:
            self._original(*call.args, **call.kwargs)
        columns = zip(self._names, zip(*(call.tensors() for call in self._calls), strict=True), strict=True)
        largest = {name: max(map(integers.magnitude, same)) for name, same in columns}
        return followed.ranges(largest, is_narrow=is_narrow)

    def _captured_conditions(self) -> list[Condition]:
        assumed = self._assumed
        # torch.compile's graphs have fixed sizes, and end at any decision on a value.
        if callable(self._context.saved_form) or (assumed.is_traced and not self._axes):
            return []
        if assumed.is_exported:
            return self._without_false_pins(list(assumed.sizes))
        if not assumed.is_traced and (reads := self._trace.value_reads):
            raise ConversionError(
                f"{reads[0].line}: a step of your own traced the model, and so baked in a value that is read there."
                " Use JIT_TRACE, whose file checks it at each call"
            )
        return list(self._trace.conditions)

    def _without_false_pins(self, exported: list[Condition]) -> list[Condition]:
        """torch.export fixes a size at an operator such as an LSTM, which a runtime may then take at any size.

        The batches show that. The decisions that the fixed size hid from the export show in a trace.
        """
        pins = self._pins(self._example)
        false = [one for one in exported if one.test in pins and not all(self._holds([one], m) for m in self._measured)]
        if false:
            with suppress(Exception):  # a model that cannot be traced keeps them
                kept = {one.test: one for one in (*self._trace.conditions, *exported) if one not in false}
                return list(kept.values())
        return exported

    def _require_no_frozen_values(self) -> None:
        if self._prober.is_right(self._example) is False:
            raise ConversionError(
                "the conversion baked in a value of its example batch: it is wrong for other values of the same"
                " shapes. Keep the model's work in torch's operators, or use a COMPILE_ conversion"
            )

    def _drop_needless_conditions(self) -> None:
        """Those against a size of 1, if the model takes the same path there and the build is right."""
        doubted = [one for one in self._conditions if guards.only_excludes_one(one.test)]
        # One dimension at a time first: a condition that is needed there also excludes the sizes that are all small.
        for spans in (self._groups, [*self._groups, self._axes]):
            kept = [one for one in self._conditions if one not in doubted]
            verdicts = {one: self._verdicts(one, kept, spans) for one in doubted}
            doubted = [one for one in doubted if False not in verdicts[one]]
        self._conditions = [one for one in self._conditions if one not in doubted or True not in verdicts[one]]

    def _verdicts(self, doubted: Condition, kept: list[Condition], spans: list[list[Axis]]) -> list[bool | None]:
        """At the least and the largest of the small sizes that fail it, for each span of dimensions."""
        found = []
        for axes in spans:
            small = (
                self._with(axes, size) for size in range(1, min(self._example[axis] for axis in axes))[:_MOST_SMALL]
            )
            failing = [sizes for sizes in small if not self._holds([doubted], sizes) and self._holds(kept, sizes)]
            found += [self._is_alike(sizes) for sizes in (*failing[:1], *failing[-1:])]
        return found

    def _is_alike(self, sizes: Sizes) -> bool | None:
        key = tuple(sizes.values())
        if key not in self._alike:
            self._alike[key] = self._prober.is_right(sizes) and self._has_same_path(sizes)
        return self._alike[key]

    def _has_same_path(self, sizes: Sizes) -> bool:
        with suppress(Exception):  # a model that cannot be traced keeps its conditions
            other = self._traced(self._prober.call(sizes), self._changed(sizes))
            fixed = {f"{self._names[at]}.shape[{axis}]": sizes[at, axis] for at, axis in self._changed(sizes)}
            known = {guards.normal_form(test, fixed) for test in self._trace.decided}
            further = (test for test in other.decided if guards.normal_form(test, fixed) not in known)
            # Those against a size of 1 are tried where all sizes are small.
            return other.path == self._trace.path and all(map(guards.only_excludes_one, further))
        return False

    @cached_property
    def _trace(self) -> Trace:
        return self._traced(self._calls[0], ())

    def _traced(self, call: Call, fixed: Sequence[Axis]) -> Trace:
        flat, context = self._flat
        inputs = dict(zip(self._names, context.adapter.adapt(call.clone()).args, strict=True))
        varying = [[axis for axis in axes if (at, axis) not in fixed] for at, axes in enumerate(self._varying)]
        return replay.traced(flat, inputs, varying)

    @cached_property
    def _flat(self) -> tuple[nn.Module, Context]:
        """The model as it was captured. Of the steps before that, only a user's own can have added decisions."""
        earlier = list(takewhile(lambda step: not step.fixes_shapes, self._context.inputs.steps[:-1]))
        steps = earlier if any(callable(step.convert) for step in earlier) else []
        inputs = self._context.inputs.for_calls("domain", self._calls[:1], dynamic=False, steps=steps)
        (variant,) = converting.convert(self._fresh(inputs.device) if steps else self._original, inputs).variants
        return variant.context.flatten(models.as_module(variant.model)[0].requires_grad_(False)), variant.context

    @cached_property
    def _groups(self) -> list[list[Axis]]:
        """The dimensions that were equal in every batch."""
        groups: dict[tuple[int, ...], list[Axis]] = {}
        for axis in self._axes:
            groups.setdefault(tuple(sizes[axis] for sizes in self._measured), []).append(axis)
        return list(groups.values())

    def _with(self, axes: Sequence[Axis], size: int) -> Sizes:
        return self._example | dict.fromkeys(axes, size)

    def _unmeasured(self) -> Iterator[Sizes]:
        for group in self._groups:
            seen = {sizes[group[0]] for sizes in self._measured}
            between = next((size for size in range(min(seen), max(seen)) if size not in seen), 1)
            for size in sorted({1, 2, between, max(seen) + 1, 2 * max(seen) + 6} - seen, reverse=True):
                yield self._with(group, size)
            for axis in group if len(group) > 1 else ():
                yield self._with([axis], self._example[axis] + 1)
        if len(self._groups) > 1:
            yield dict.fromkeys(self._axes, 1)
            yield {axis: size + 3 for axis, size in self._example.items()}

    def _excluding(self, sizes: Sizes) -> list[str]:
        """Tests that a call of these sizes fails. Nothing says why the build is wrong there, so they are strict."""
        changed = self._changed(sizes)
        shown = [f"{self._names[position]}.shape[{axis}]" for position, axis in changed]
        if all(sizes[axis] == 1 for axis in changed):
            return [" or ".join(f"{size} > 1" for size in shown)]
        group = next(group for group in self._groups if changed[0] in group)
        if len(changed) < len(group):
            position, axis = next(other for other in group if other not in changed)
            return [f"{shown[0]} == {self._names[position]}.shape[{axis}]"]
        least = min(measured[changed[0]] for measured in self._measured)
        if changed == group and sizes[changed[0]] < least:
            return [f"{shown[0]} >= {least}"]
        return self._pins({axis: self._example[axis] for axis in changed})

    def _changed(self, sizes: Sizes) -> list[Axis]:
        return [axis for axis in self._axes if sizes[axis] != self._example[axis]]

    def _pins(self, sizes: Sizes) -> list[str]:
        return guards.pinned((self._names[position], axis, size) for (position, axis), size in sizes.items())

    def _holds(self, conditions: Sequence[Condition], sizes: Sizes) -> bool:
        shapes = {
            name: SimpleNamespace(shape=[sizes.get((at, axis), size) for axis, size in enumerate(tensor.shape)])
            for at, (name, tensor) in enumerate(zip(self._names, self._calls[0].tensors(), strict=True))
        }
        return all(domains.predicate(condition.test)(shapes) for condition in conditions)
