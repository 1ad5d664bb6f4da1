"""Steps that need nothing but torch."""

from ...conversions.step import (
    CAPTURABLE,
    EVERY_SCENARIO,
    GENERATION,
    INFERENCE,
    PYTHON,
    TORCH_DEVICES,
    TRAINING,
    Backend,
    Form,
    Step,
)

_PRECISIONS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "double": "fp64",
    "float": "fp32",
    "half": "fp16",
}


def _cast(name: str, dtype: str) -> Step:
    return Step(
        name,
        Backend("pytorch.precision", "cast"),
        f"weights and floating inputs cast to {dtype}",
        devices=(*TORCH_DEVICES, "xla"),
        precision=name.lower(),
        accepts=PYTHON,
        options={"dtype": dtype},
        precision_by_option={"dtype": _PRECISIONS},
        scenarios=INFERENCE | GENERATION,
        recipe=(
            "from torch.utils._pytree import tree_map_only\n"
            "model = model.to(torch.{dtype})\n"
            "cast = lambda x: x.to(torch.{dtype}) if x.is_floating_point() else x\n"
            "args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))"
        ),
    )


def _autocast(name: str, dtype: str) -> Step:
    return Step(
        name,
        Backend("pytorch.precision", "autocast"),
        f"`torch.autocast` to {dtype}",
        precision=name.removeprefix("AUTOCAST_").lower(),
        accepts=PYTHON,
        produces=Form.MODULE,
        options={"dtype": dtype},
        precision_by_option={"dtype": _PRECISIONS},
        scenarios=EVERY_SCENARIO,
        recipe=(
            "autocast = torch.autocast(torch.device('{device}').type, torch.{dtype})\n"
            "model.forward = autocast(model.forward)"
        ),
    )


STEPS = (
    Step("EAGER", None, "the model as it is", accepts=CAPTURABLE, recipe="", scenarios=EVERY_SCENARIO),
    _cast("FP16", "float16"),
    _cast("BF16", "bfloat16"),
    _autocast("AUTOCAST_FP16", "float16"),
    _autocast("AUTOCAST_BF16", "bfloat16"),
    Step(
        "CHANNELS_LAST",
        Backend("pytorch.layout", "channels_last"),
        "convolution weights and images in NHWC order",
        accepts=PYTHON,
        scenarios=INFERENCE | TRAINING,
        recipe=(
            "from torch.utils._pytree import tree_map_only\n"
            "model = model.to(memory_format=torch.channels_last)\n"
            "def nhwc(x):\n"
            "    if x.dim() != 4:\n"
            "        return x\n"
            "    return x.contiguous(memory_format=torch.channels_last)\n"
            "args, kwargs = tree_map_only(torch.Tensor, nhwc, (args, kwargs))"
        ),
    ),
    Step(
        "STATIC_CACHE",
        Backend("pytorch.static_cache", "static_cache"),
        "transformers' `generate` with a key-value cache of a fixed size",
        accepts=frozenset({Form.MODULE}),
        scenarios=GENERATION,
        recipe="model.generation_config.update(\n    cache_implementation='static', disable_compile=True)",
    ),
    Step(
        "ACTIVATION_CHECKPOINTING",
        Backend("pytorch.checkpointing", "checkpointed"),
        "blocks keep only their inputs, and run again in the backward pass",
        accepts=frozenset({Form.MODULE}),
        scenarios=TRAINING,
    ),
    Step(
        "EXPORT",
        Backend("shared.export", "export"),
        "`torch.export`",
        devices=(*TORCH_DEVICES, "xla"),
        accepts=PYTHON,
        produces=Form.EXPORTED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",),
        recipe="{shapes}\nmodel = torch.export.export(model, args, kwargs{dynamic_shapes}).module()",
    ),
    Step(
        "JIT_TRACE",
        Backend("pytorch.torchscript", "trace"),
        "`torch.jit.trace`",
        produces=Form.SCRIPT,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        recipe=(
            "{flat}\n"
            "model = torch.jit.trace(flat, example, strict=False)\n"
            "args, kwargs = (), inputs  # it takes each tensor by its name"
        ),
    ),
    Step(
        "TORCH_SCRIPT",
        Backend("pytorch.torchscript", "script"),
        "`torch.jit.script`",
        accepts=frozenset({Form.MODULE, Form.FUNCTION}),
        produces=Form.SCRIPT,
        recipe="model = torch.jit.script(model)",
    ),
    Step(
        "OPTIMIZE_FOR_INFERENCE",
        Backend("pytorch.torchscript", "optimize"),
        "`torch.jit.optimize_for_inference`",
        accepts=frozenset({Form.SCRIPT}),
        recipe="model = torch.jit.optimize_for_inference(model.eval())",
    ),
)
