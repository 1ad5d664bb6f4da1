"""Plain code that does what a conversion does, for a model that has no file to ship."""

from __future__ import annotations

from .chain import Conversion

_MOVED = """\
model.eval().to({device!r})
args, kwargs = torch.utils._pytree.tree_map_only(
    torch.Tensor, lambda x: x.to({device!r}), (args, kwargs))"""


def recipe(
    conversion: Conversion, device: str, threads: int | None, *, dynamic: bool = False, generates: bool = False
) -> str | None:
    """Code that turns `model`, `args` and `kwargs` into `output`. None if a step has no short equivalent."""
    values = {"threads": threads, "device": device, "dynamic": dynamic, "compiled": "model"}
    if generates:  # `generate` would go around a compiled module, and its shapes change as it runs
        values |= {"compiled": "model.forward", "dynamic": None}
    placed = "model.eval()" if device in ("cpu", "xla") else _MOVED.format(device=device)
    lines = ["import torch", f"torch.set_num_threads({threads})", "torch.set_grad_enabled(False)", placed]
    for step in conversion.steps:
        # Which dimensions a captured graph leaves open depends on the batches, which the code does not have.
        needs_batches = dynamic and step.supports_dynamic_shapes
        if step.recipe is None or needs_batches or (step.recipe_alone and len(conversion.steps) > 1):
            return None
        lines += step.recipe.format_map({**values, **step.options}).splitlines()
    return "\n".join([*lines, f"output = model{'.generate' if generates else ''}(*args, **kwargs)"])
