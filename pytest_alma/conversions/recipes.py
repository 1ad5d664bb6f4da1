"""Plain code that does what a conversion does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .chain import Conversion

_NAMED = """\
def named({parameters}):
    return {by_name}"""
_TEXTS = """\
def texts_in({parameters}):
    return [{ways}]
text_arguments = texts_in(*args, **kwargs)"""
_FLAT = """\
class Flat(torch.nn.Module):
    def forward(self, {names}):
        outputs = self.model({arguments})
        return {returned}
flat, inputs = Flat().eval(), named(*args, **kwargs)
flat.model, example = model, tuple(inputs.values())"""
_TENSORS = "tuple(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(outputs)))"
_MOVED = """\
model.eval().to({device!r})
args, kwargs = torch.utils._pytree.tree_map_only(
    torch.Tensor, lambda x: x.to({device!r}), (args, kwargs))"""
_SHAPES = """\
shapes = torch.export.ShapesCollection()
for name, tensor in named(*args, **kwargs).items():
    shapes[tensor] = dict.fromkeys(varying[name], torch.export.Dim.AUTO)"""


@dataclass(frozen=True)
class CallInCode:
    """The measured call in Python's words.

    `parameters` declares a function that is called like the model, and `tensors` says, by name, how that function
    reaches each input tensor. `arguments` calls the model from variables with those names. `varying` holds the
    dimensions of each that the conversion keeps dynamic. `texts` says how that function reaches each text, whose
    value the code takes from the caller.
    """

    parameters: str
    tensors: dict[str, str]
    arguments: str
    varying: dict[str, list[int]]
    texts: tuple[str, ...] = ()


def recipe(
    conversion: Conversion,
    device: str,
    threads: int | None,
    call: CallInCode | None = None,
    *,
    dynamic: bool = False,
    choices: Mapping[str, bool] | None = None,
    generates: bool = False,
) -> str | None:
    """Code that turns `model`, `args` and `kwargs` into `output`. None if a step has no short equivalent.

    `dynamic` is the setting `dynamic_shapes`, and `choices` holds what the steps decided as they ran.
    Without a `call`, there is no code that takes the inputs apart.
    """
    values = {"threads": threads, "device": device, "dynamic": dynamic, **_fragments(call, dynamic), **(choices or {})}
    values["compiled"] = "model"
    if generates:  # `generate` would go around a compiled module, and its shapes change as it runs
        values |= {"compiled": "model.forward", "dynamic": "None"}
    lines: list[str] = []
    for step in conversion.steps:
        if step.recipe is None or (step.recipe_alone and len(conversion.steps) > 1):
            return None
        code = step.recipe
        for name, value in {**values, **step.options}.items():
            if value is None and name in values and f"{{{name}}}" in code:
                return None
            code = code.replace(f"{{{name}}}", str(value))
        lines += filter(None, code.splitlines())
    last = f"output = model{'.generate' if generates else ''}(*args, **kwargs)"
    return "\n".join([*_opening(device, threads), *_definitions(call, lines), *lines, last])


def _opening(device: str, threads: int | None) -> list[str]:
    placed = "model.eval()" if device in ("cpu", "xla") else _MOVED.format(device=device)
    return ["import torch", f"torch.set_num_threads({threads})", "torch.set_grad_enabled(False)", placed]


def _fragments(call: CallInCode | None, dynamic: bool) -> dict[str, str | None]:
    """What steps' recipes have in common. None stands for code that cannot be written for this call."""
    varies = dynamic and (call is None or any(call.varying.values()))
    return {
        "flat": _flat(call, "outputs"),
        "flat_outputs": _flat(call, _TENSORS),
        "shapes": (_SHAPES if call else None) if varies else "",
        "dynamic_shapes": ", dynamic_shapes=shapes" if varies else "",
        "dynamic_axes": ", dynamic_axes=varying" if varies else "",
        "sizes": "[-1 if axis in varying[name] else n for axis, n in enumerate(x.shape)]" if varies else "x.shape",
    }


def _flat(call: CallInCode | None, returned: str) -> str | None:
    return _FLAT.format(names=", ".join(call.tensors), arguments=call.arguments, returned=returned) if call else None


def _definitions(call: CallInCode | None, lines: list[str]) -> list[str]:
    """Tensors go by their names from here on, so the order of a call's keywords cannot matter."""
    if call is None or not any("named(" in line for line in lines):
        return []
    by_name = "{" + ", ".join(f'"{name}": {way}' for name, way in call.tensors.items()) + "}"
    found = _NAMED.format(parameters=call.parameters, by_name=by_name).splitlines()
    if any("text_arguments[" in line for line in lines):
        found += _TEXTS.format(parameters=call.parameters, ways=", ".join(call.texts)).splitlines()
    return [*found, f"varying = {call.varying}"] if any("varying" in line for line in lines) else found
