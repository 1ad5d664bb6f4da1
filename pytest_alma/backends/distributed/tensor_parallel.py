"""Each rank computes a slice of each large layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch._dynamo  # DTensor imports it in the first call, which would count as the model's memory
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import Unavailable, UsageError
from ...jobs import trees
from ...results import units
from ...scenarios.training import randomness
from ...scenarios.training.objective import TrainingBrief
from ...scenarios.training.weights import left_unchanged
from ...system import torch_state
from ...worker import models
from ...worker.context import Context
from ...worker.ranks.shard import Spread
from . import linear_pairs
from .evidence import count_collectives

_ON_SLICES = "replicated_with_grad_allreduce"
# By transformers' words for them. None leaves a layer whole.
_STYLES: dict[str, Callable[[], ParallelStyle] | None] = {
    **dict.fromkeys(("colwise", "unit_colwise"), ColwiseParallel),
    **dict.fromkeys(("rowwise", "unit_rowwise"), RowwiseParallel),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), partial(ColwiseParallel, output_layouts=Replicate())),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), partial(RowwiseParallel, input_layouts=Replicate())
    ),
    **dict.fromkeys(("replicate", _ON_SLICES), None),
}
_HEADS = {"num_attention_heads": "attention head", "num_key_value_heads": "key-value head"}
_KEYS = re.compile(r"(k_proj|key)$")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")

Plan = Mapping[str, str | ParallelStyle]


class TensorParallel(Spread):
    """With `splits_heads`, each rank's key-value cache holds only its own attention heads."""

    def __init__(self, part: nn.Module, whole_size: int | None, *, splits_heads: bool) -> None:
        super().__init__(part, whole_size)
        self._splits_heads = splits_heads

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.part(*args, **kwargs)
        # A collective returns at once, and leaves the wait to whoever reads its result.
        if any(isinstance(leaf, AsyncCollectiveTensor | DTensor) for leaf in tree_leaves(outputs)):
            outputs = tree_map_only((AsyncCollectiveTensor, DTensor), _arrived, outputs)
        return _with_whole_cache(outputs) if self._splits_heads and not self.is_measured else outputs


def split(model: nn.Module, context: Context, *, plan: Plan | None) -> nn.Module:
    """`plan` gives a style for each layer, by its name in the model, in which `*` stands for any one part."""
    ranks, size = dist.get_world_size(), models.weights_size(model)
    owner = _planned_part(model)
    plan = plan or getattr(owner, "tp_plan", None) or _derived(owner, model, context)
    styles = _without_lone_ties(owner, _styles(owner, plan))
    if not styles:
        raise Unavailable("TENSOR_PARALLEL splits linear layers, and found none that it can split; give it a plan")
    splits_heads = any(_KEYS.search(name) and _leaves_slices(style) for name, style in styles.items())
    if splits_heads:
        _require_whole_heads(owner, ranks)
    layers = {name: owner.get_submodule(name) for name in styles}
    _require_even_slices(layers, styles, ranks)
    if context.brief(TrainingBrief) and ranks > 1:
        slicing = [name for name, style in styles.items() if _leaves_slices(style)]
        with _only_looking(model, context):
            require_no_draws(layers, slicing, partial(context.calls[0].on, model), context.device)
        on_slices = [name for pattern, style in plan.items() if style == _ON_SLICES for name in _named(owner, pattern)]
        sum_gradients(map(owner.get_submodule, on_slices))
    if context.brief(TrainingBrief):
        context.keep(implicit_replication())  # an optimizer may update whole and split weights in one operator
    shared = {name: id(getattr(layer, "weight", layer)) for name, layer in layers.items()}
    mesh = dist.init_device_mesh(context.device.type, (ranks,))
    first_with: dict[int, nn.Module] = {}
    for name, layer in layers.items():
        # Every rank has loaded the same weights, so none need to be sent.
        parallelize_module(layer, mesh, styles[name], src_data_rank=None)
        if (first := first_with.setdefault(shared[name], layer)) is not layer:
            layer.weight = first.weight
    linear = [layer for layer in owner.modules() if isinstance(layer, nn.Linear)]
    context.report.layers_converted = len(layers)
    context.report.layers_unconverted = sum(not isinstance(layer.weight, DTensor) for layer in linear)
    spread = TensorParallel(model, size, splits_heads=splits_heads)
    context.guard(spread.measured)
    count_collectives(context, "TENSOR_PARALLEL", _COLLECTIVES)
    return spread


def _planned_part(model: nn.Module) -> nn.Module:
    """The user's own module, inside any wrappers of ours."""
    if isinstance(model, models.Function):
        return model.used[0] if len(model.used) == 1 else model
    is_ours = type(model).__module__.startswith("pytest_alma.")
    return _planned_part(next(model.children())) if is_ours else model


def _derived(owner: nn.Module, model: nn.Module, context: Context) -> Plan:
    with _only_looking(model, context):
        return linear_pairs.plan(owner, partial(context.calls[0].on, model), dist.get_world_size())


@contextmanager
def _only_looking(model: nn.Module, context: Context) -> Iterator[None]:
    with (
        left_unchanged(model) if context.brief(TrainingBrief) else nullcontext(),
        torch.no_grad(),
        torch_state.random_state_kept(),
    ):
        yield


def _named(model: nn.Module, pattern: str) -> list[str]:
    wanted = re.compile(re.escape(pattern).replace(r"\*", "[^.]*"))
    return [name for name, _ in model.named_modules() if wanted.fullmatch(name)]


def _styles(model: nn.Module, plan: Plan) -> dict[str, ParallelStyle]:
    if not isinstance(plan, Mapping):
        raise UsageError(f"a plan for TENSOR_PARALLEL maps layers' names to styles, and {plan!r:.60} does not.")
    found: dict[str, ParallelStyle] = {}
    for pattern, style in plan.items():
        layers = _named(model, pattern)
        is_models_own = plan is getattr(model, "tp_plan", None)
        if not layers and not is_models_own:
            raise UsageError(f"the plan for TENSOR_PARALLEL names {pattern!r}, and the model has no such layer.")
        if isinstance(style, ParallelStyle):
            found |= dict.fromkeys(layers, style)
        elif style in _STYLES:
            found |= {name: make() for name in layers if (make := _STYLES[style])}
        elif is_models_own:
            raise Unavailable(f"the model's plan splits {pattern} as {style!r}, which torch's DTensor styles lack")
        else:
            known = "colwise, rowwise, colwise_gather_output, rowwise_split_input or a ParallelStyle"
            raise UsageError(f"the plan for TENSOR_PARALLEL splits {pattern} as {style!r}. Choose {known}.")
    return found


def _without_lone_ties(model: nn.Module, styles: dict[str, ParallelStyle]) -> dict[str, ParallelStyle]:
    """A weight that several layers share is split only if all of them would cut it in the same way."""
    cuts: dict[int, set[int | None]] = {}
    for name, layer in model.named_modules():
        for parameter in layer.parameters(recurse=False):
            by_columns = isinstance(styles.get(name), ColwiseParallel)
            cut = int(by_columns == isinstance(layer, nn.Embedding)) if name in styles else None
            cuts.setdefault(id(parameter), set()).add(cut)
    return {
        name: style
        for name, style in styles.items()
        if all(len(cuts[id(parameter)]) == 1 for parameter in model.get_submodule(name).parameters(recurse=False))
    }


def _leaves_slices(style: ParallelStyle) -> bool:
    return isinstance(style, ColwiseParallel) and isinstance(style.output_layouts[0], Shard)


def _require_whole_heads(model: nn.Module, ranks: int) -> None:
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
    counts = {noun: count for name, noun in _HEADS.items() if isinstance(count := getattr(config, name, None), int)}
    if any(count % ranks for count in counts.values()):
        has = " and ".join(units.counted(count, noun) for noun, count in counts.items())
        fitting = [str(n) for n in range(2, min(counts.values()) + 1) if not any(c % n for c in counts.values())]
        other = "PIPELINE, or FSDP to train"
        advice = f"Use processes={' or '.join(fitting[:4])}, or {other}" if fitting else f"Use {other}"
        raise Unavailable(f"the model has {has}, which cannot be divided among {ranks} ranks. {advice}")


def _require_even_slices(layers: Mapping[str, nn.Module], styles: Mapping[str, ParallelStyle], ranks: int) -> None:
    for name, layer in layers.items():
        if isinstance(layer, nn.Linear) and _leaves_slices(styles[name]) and layer.out_features % ranks:
            raise Unavailable(f"{name} has {layer.out_features} outputs, which cannot be divided among {ranks} ranks")


def _arrived(tensor: Any) -> torch.Tensor:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.wait() if isinstance(whole, AsyncCollectiveTensor) else whole  # type: ignore[no-any-return]


def _with_whole_cache(outputs: Any) -> Any:
    def whole(path: str, leaf: torch.Tensor) -> torch.Tensor:
        if leaf.ndim != 4 or not path.endswith((".keys", ".values")):
            return leaf
        parts = [torch.empty_like(leaf, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, leaf.detach().contiguous())
        return torch.cat(parts, dim=1)

    found = [whole(path, leaf) for path, leaf in trees.leaves(outputs) if isinstance(leaf, torch.Tensor)]
    return trees.with_tensors(outputs, found)


def require_no_draws(
    layers: dict[str, nn.Module], slicing: Collection[str], call_model: Callable[[], Any], device: torch.device
) -> None:
    """Each rank would draw the same mask for its slice, which is not the dropout of the whole model."""
    since: dict[str, list[list[int]]] = {}
    drew: list[str] = []

    def before_split_layer(*_: Any) -> None:
        drew.extend(name for name, state in since.items() if state != randomness.state(device))
        since.clear()

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(before_split_layer))
            if name in slicing:
                hooks.enter_context(
                    layer.register_forward_hook(lambda *_, name=name: since.update({name: randomness.state(device)}))
                )
        call_model()
    if drew:
        raise Unavailable(
            f"random numbers are drawn for the output of {drew[0]}, of which each rank has a slice, so the ranks would"
            " not train as one process does. Set that dropout to 0, or use FSDP"
        )


def sum_gradients(layers: Iterable[nn.Module]) -> None:
    """For layers that each rank has whole and applies to its slice, such as a norm of each attention head."""

    def summed(gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    for layer in layers:
        for parameter in layer.parameters():
            if parameter.requires_grad:
                parameter.register_hook(summed)  # type: ignore[no-untyped-call]
