"""Steps that need nothing but torch."""

from ..step import CAPTURABLE, PYTHON, TORCH_DEVICES, Backend, Form, Step


def _cast(name: str, dtype: str) -> Step:
    return Step(
        name,
        Backend("precision", "cast"),
        f"weights and floating inputs cast to {dtype}",
        devices=(*TORCH_DEVICES, "xla"),
        precision=name.lower(),
        accepts=PYTHON,
        options={"dtype": dtype},
        recipe=(
            "from torch.utils._pytree import tree_map_only\n"
            "model = model.to(torch.{dtype})\n"
            "cast = lambda x: x.to(torch.{dtype}) if x.is_floating_point() else x\n"
            "args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))"
        ),
    )


STEPS = (
    Step("EAGER", None, "the model as it is", accepts=CAPTURABLE, recipe=""),
    _cast("FP16", "float16"),
    _cast("BF16", "bfloat16"),
    Step(
        "EXPORT",
        Backend("export", "export"),
        "`torch.export`",
        devices=(*TORCH_DEVICES, "xla"),
        accepts=PYTHON,
        produces=Form.EXPORTED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",),
        recipe="model = torch.export.export(model, args, kwargs).module()",
    ),
    Step(
        "JIT_TRACE",
        Backend("torchscript", "trace"),
        "`torch.jit.trace`",
        produces=Form.SCRIPT,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
    ),
    Step(
        "TORCH_SCRIPT",
        Backend("torchscript", "script"),
        "`torch.jit.script`",
        accepts=frozenset({Form.MODULE, Form.FUNCTION}),
        produces=Form.SCRIPT,
        recipe="model = torch.jit.script(model)",
    ),
)
