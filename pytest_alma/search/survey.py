"""What `AUTO` learns of a model and its machine before it tries anything."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from ..backends.shared import processor
from ..jobs.job import Job
from ..measure.measuring import Bench
from ..parts import hybrid
from ..saved import hosts
from ..system import clock
from . import candidates

if TYPE_CHECKING:
    from ..worker.side import ModelSide

# A kind of layer with less of the weights than this is not worth a conversion of its own.
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Survey:
    """`features` are those that candidates need. A model `has_parts` to fall back on unless it goes by parts anyway."""

    features: frozenset[str]
    has_parts: bool
    is_pipeline: bool
    call_seconds: float


def of(job: Job, bench: Bench) -> Survey:
    bench.deadline.phase = "running the unconverted model"
    with bench.pool.worker(job.as_eager(), bench.deadline) as worker:
        return worker.run(_survey, bench.deadline.timeout)


def _survey(side: ModelSide, seconds: float) -> Survey:
    model, call = side.loaded.model, side.loaded.workload.calls[0]
    features = frozenset({*_layers(model), *_instructions(side.job.device)})
    is_pipeline = side.job.spec.converts_parts and hybrid.is_no_graph(model, call.to(side.loaded.device))
    has_parts = side.job.spec.converts_parts and not is_pipeline and len(list(model.modules())) > 1
    side.convert(seconds)
    start = clock.now()
    with side.untimed_calls() as make_calls:
        make_calls(1)
    return Survey(features, has_parts, is_pipeline, clock.now() - start)


def _layers(model: nn.Module) -> list[str]:
    sizes = Counter[str]()
    for module in model.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim > 1:
                sizes[candidates.LINEAR if weight.ndim == 2 else candidates.CONVOLUTION] += weight.numel()
    kinds = [kind for kind, size in sizes.items() if size >= _LEAST_SHARE * sizes.total()]
    return [*kinds, candidates.WEIGHTS] if kinds else []


def _instructions(device: str) -> list[str]:
    offered = hosts.here(device).instructions
    has = {
        candidates.VNNI: "vnni" in offered,
        candidates.WIDE_SUMS: device != "cpu" or not processor.sums_can_overflow(),
        candidates.BF16: device != "cpu" or "avx512_bf16" in offered or "amx_tile" in offered,
    }
    return [feature for feature, is_there in has.items() if is_there]
