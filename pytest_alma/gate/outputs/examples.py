"""One side leaves its inputs and outputs in a file, and the other side runs its own model on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from ...checking.outputs import comparing
from ...checking.outputs.selection import Selection
from ...errors import one_line
from ...jobs import trees
from ...jobs.calls import Call
from ...probes import Probe, Stage
from ...system import torch_state
from ...worker import finishing
from . import weights
from .weights import WeightSample

if TYPE_CHECKING:
    from ...processes.workers import Worker
    from ...worker.side import ModelSide

# What a model gives for a call, to be compared.
Show = Callable[[Call, nn.Module], Any]

_SEED_THEM = "quantised weights are not borrowed, so seed torch if they are random"


@dataclass(frozen=True)
class Drift:
    """How far another commit's outputs are from this side's. `error` is None if no number says it.

    `comparable` is false if there were none to compare. `borrowed` says that random weights were lent.
    """

    error: float | None
    remark: str | None = None
    comparable: bool = True
    borrowed: bool = False


def weight_samples(side: ModelSide) -> dict[str, WeightSample]:
    """Enough of each tensor of the unconverted model to tell whether another side has the same."""
    return weights.samples(side.loaded.model)


def drift(ours: Worker, theirs: Worker, their_samples: dict[str, WeightSample]) -> Drift:
    """Between the unconverted models of two loaded workers."""
    return theirs.run(_follow, ours.run(_leave, their_samples))


# For the same model at two commits. The second side gets the answer.
DRIFT = Probe(
    "comparing the outputs of the two commits",
    lambda sides: [None, drift(sides[0], sides[1], sides[1].run(weight_samples))],
    Stage.LOADED,
)


def _leave(side: ModelSide, theirs: dict[str, WeightSample]) -> Path:
    loaded, file = side.loaded, side.job.folder / "example.pt"
    leave(loaded.model, loaded.workload.timed, theirs, file, loaded.scenario.shown)
    return file


def _follow(side: ModelSide, file: Path) -> Drift:
    loaded = side.loaded
    return follow(loaded.model, loaded.workload.timed, file, side.job.settings.outputs, loaded.scenario.shown)


def leave(
    model: nn.Module, calls: Sequence[Call], theirs: Mapping[str, WeightSample], file: Path, show: Show = Call.on
) -> None:
    try:
        # Before the calls, which may change a state that is among them.
        torch.save(weights.drawn_otherwise(model, theirs), _weights_beside(file))
        example = {
            "inputs": [[_as_tensor(array) for array in call.arrays()] for call in calls],
            "outputs": [_answer(show, model, call) for call in calls],
        }
        torch.save(example, file)
    except Exception as error:  # the timing can do without this
        torch.save({"failure": one_line(error)}, file)


def follow(
    model: nn.Module, calls: Sequence[Call], file: Path, names: Sequence[str] | None, show: Show = Call.on
) -> Drift:
    example = torch.load(file)
    file.unlink()
    if "failure" in example:
        return Drift(None, f"this commit's outputs could not be taken: {example['failure']}", comparable=False)
    lent = torch.load(_weights_beside(file))
    _weights_beside(file).unlink()
    borrowed = bool(lent)
    try:
        with weights.replaced(model, lent):
            own = [
                _answer(show, model, _with(call, given)) for call, given in zip(calls, example["inputs"], strict=False)
            ]
    except Exception as error:
        return Drift(None, f"the ref's model fails on this commit's inputs: {one_line(error)}", False, borrowed)
    selection = Selection(names, tolerance=0)
    pairs = [selection.of(*pair) for pair in zip(example["outputs"], own, strict=False)]
    if all(value is None for pair in pairs for side in pair for value in side.values()):
        return Drift(None, "the model returns nothing that can be compared", False, borrowed)
    check = comparing.compare(pairs, math.inf)
    remark = check.mismatch.replace("unconverted model", "ref") if check.mismatch else None
    place = None if check.worst_output in (None, "output") else f"most in {check.worst_output}"
    hint = _SEED_THEM if weights.are_partly_packed(model) else None
    return Drift(check.error, remark or ", ".join(filter(None, [place, hint])) or None, borrowed=borrowed)


def _weights_beside(file: Path) -> Path:
    return file.with_stem(f"{file.stem}-weights")


def _answer(show: Show, model: nn.Module, call: Call) -> comparing.Snapshot:
    torch_state.seed()
    return comparing.snapshot(finishing.finished(show(call, model)))


def _as_tensor(array: Any) -> torch.Tensor | None:
    """None for an array that holds no numbers, which each side keeps as it has it."""
    if isinstance(array, torch.Tensor):
        return array.detach().as_subclass(torch.Tensor).cpu()
    return torch.from_numpy(np.array(array)) if np.asarray(array).dtype.kind in "biufc" else None


def _with(call: Call, arrays: Sequence[torch.Tensor | None]) -> Call:
    remaining: Iterator[torch.Tensor | None] = iter(arrays)

    def swapped(leaf: Any) -> Any:
        if not trees.is_array(leaf) or (other := next(remaining)) is None:
            return leaf
        if isinstance(leaf, torch.Tensor):
            return other.to(leaf.device, leaf.dtype).requires_grad_(leaf.requires_grad)
        return other.numpy().astype(leaf.dtype)

    return Call(*trees.map_leaves(swapped, (call.args, call.kwargs)))
