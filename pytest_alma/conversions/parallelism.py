"""The rules for steps that spread a model over ranks: what they chain with, and what they need."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import Unavailable, fixable
from ..results.units import counted
from ..system import machine
from .step import Backend, Form, Step


def in_working_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A model is cast, then spread, then compiled, however the name has it. Users' own steps keep their side."""
    order = list(steps)
    at = next((index for index, step in enumerate(order) if step.spreads), None)
    while at is not None and at + 1 < len(order) and _is_built_in(order[at + 1]) and not order[at + 1].compiles_ranks:
        order[at], order[at + 1], at = order[at + 1], order[at], at + 1
    while at and order[at - 1].compiles_ranks:
        order[at], order[at - 1], at = order[at - 1], order[at], at - 1
    return tuple(order)


def obstacle(steps: Sequence[Step]) -> str | None:
    """Why a chain that spreads a model cannot work, if it cannot."""
    spreading = [step.name for step in steps if step.spreads]
    if len(spreading) > 1:
        return f"{spreading[0]} and {spreading[1]} would each spread the model over all the ranks"
    if spreading and (lone := _bound_to_one_process(steps)):
        return f"{lone} works in one process only, and {spreading[0]} chains with casts and torch.compile"
    return None


def require_ranks(steps: Sequence[Step], processes: int, device: str) -> None:
    """Raise Unavailable unless the steps can use this many ranks, and each would have a device."""
    if processes == 1:
        return
    if not any(step.spreads for step in steps):
        raise Unavailable(_use_of_one_process(steps, processes))
    kind, _, first = device.partition(":")
    if kind == "cpu" and (cpus := machine.allowed_cpus()) < processes:
        raise fixable(f"{processes} ranks need a CPU each, and this run may use {cpus}")
    if kind != "cpu" and (present := machine.device_count(kind)) < int(first or 0) + processes:
        raise fixable(
            f"{processes} ranks need a GPU each{f', from {device} on' if first else ''}, and this machine has"
            f" {counted(present, 'GPU')}; device='cpu' runs them on its cores"
        )


def _use_of_one_process(steps: Sequence[Step], processes: int) -> str:
    if lone := _bound_to_one_process(steps):
        return f"{lone} works in one process only, not on {processes} ranks"
    names = [step.name for step in steps if step.convert]
    names.insert(sum(bool(step.convert) and not step.compiles_ranks for step in steps), "DDP")
    return f"needs a step that spreads the model over {processes} ranks, as in {'+'.join(names)}"


def _bound_to_one_process(steps: Sequence[Step]) -> str | None:
    for step in steps:
        leaves_torch = step.fixes_shapes or step.produces not in (None, Form.MODULE)
        if leaves_torch and not (step.spreads or step.compiles_ranks):
            return step.name
    return None


def _is_built_in(step: Step) -> bool:
    return isinstance(step.convert, Backend)
