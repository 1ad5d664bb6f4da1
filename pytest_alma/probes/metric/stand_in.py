"""Run the user's metric on a stand-in for the model, so that one loop serves the original and every conversion."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...errors import AlmaError, ConversionError, UsageError, one_line
from ...jobs import pickling, trees
from ...jobs.calls import Call
from ...jobs.job import METRIC_FILE, Job
from ...system import torch_state
from ...worker import binding, models


@dataclass(frozen=True)
class ModelSignature:
    """What a stand-in keeps of the original, which holds none of its weights.

    `names` are its positional parameters, and `example` shows the form of the calls that were timed.
    """

    names: tuple[str, ...]
    example: Call
    attributes: dict[str, Any]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, model: nn.Module, example: Call, device: torch.device) -> ModelSignature:
        original = models.unwrapped(model)
        attributes = {
            name: value
            for name, value in getattr(original, "__dict__", {}).items()
            if not name.startswith("_") and not callable(value)
        }
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
        return cls(tuple(binding.positional_names(original)), example, attributes, device, dtype)

    def in_timed_form(self, call: Call) -> Call:
        """The same arguments, by position and in the order of the timed calls. A build may know them by that alone."""
        count = len(self.example.args)
        named = dict(zip(self.names, call.args, strict=False)) | call.kwargs
        wanted = [*self.names[:count], *self.example.kwargs]
        if len(named) != len(call.args) + len(call.kwargs) or count > len(self.names) or set(named) != set(wanted):
            return call
        return Call(tuple(named[name] for name in self.names[:count]), {n: named[n] for n in self.example.kwargs})


class StandIn(nn.Module):
    """Inputs go to the model's device. Copies of the outputs come back to theirs, in the original's type."""

    def __init__(self, answer: Callable[[Call], Any], model_signature: ModelSignature) -> None:
        super().__init__()
        vars(self).update(
            {"device": model_signature.device, "dtype": model_signature.dtype} | model_signature.attributes
        )
        self.training = False
        self._answer, self._signature = answer, model_signature
        self.calls_made = 0

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.calls_made += 1
        call = self._signature.in_timed_form(Call(args, kwargs))
        home = next((tensor.device for tensor in call.tensors()), torch.device("cpu"))
        wide = self._signature.dtype

        def returned(tensor: torch.Tensor) -> torch.Tensor:
            plain = tensor.dequantize() if hasattr(tensor, "qtype") else tensor.detach()
            return plain.to(home, wide if plain.dtype in (torch.float16, torch.bfloat16) else plain.dtype, copy=True)

        # A loop may switch to inference mode, whose tensors a compiled or exported model cannot take.
        with torch.inference_mode(False), torch.no_grad():
            return trees.map_tensors(returned, self._answer(call.clone()))

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """An empty one, for loops that ask it for the model's device."""
        yield nn.Parameter(torch.empty(0, dtype=self._signature.dtype, device=self._signature.device))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a converted model can only be called, so the metric's model has no {name!r}")


def score(job: Job, model_signature: ModelSignature, answer: Callable[[Call], Any]) -> float:
    """`answer` gives the model's outputs for a call."""
    return score_of(job, StandIn(answer, model_signature))


def score_of(job: Job, model: nn.Module) -> float:
    """The model counts its `calls_made`."""
    # A fresh copy each time, since a metric such as torchmetrics' keeps what it has seen.
    metric = pickling.load(job.folder / METRIC_FILE)
    fault, which = (UsageError, "unconverted") if job.unconverted else (ConversionError, "converted")
    torch_state.seed()
    try:
        given = metric(model)
    except AlmaError:
        raise
    except Exception as error:
        raise fault(f"the metric raised {one_line(error)}, on the {which} model") from error
    if not model.calls_made:
        raise UsageError(
            "the metric never called the model that it was given. Call its argument, on data that is not used up."
        )
    try:
        value = float(given)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"the metric must return one number, and returned {given!r:.80}.") from None
    if not math.isfinite(value):
        raise fault(f"the metric returned {'NaN' if math.isnan(value) else value} for the {which} model")
    return value
