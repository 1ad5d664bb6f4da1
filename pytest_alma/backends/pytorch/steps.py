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
from ...saved.formats import Format
from ...saved.snippets import Snippet, literal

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
        Backend("pytorch.casts", "cast"),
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
        Backend("pytorch.casts", "autocast"),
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
        Backend("pytorch.casts", "channels_last"),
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
        has_file=False,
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
        recipe="model = torch.export.export(model, args, kwargs).module()",
    ),
    Step(
        "JIT_TRACE",
        Backend("pytorch.torchscript", "trace"),
        "`torch.jit.trace`",
        produces=Form.SCRIPT,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
    ),
    Step(
        "TORCH_SCRIPT",
        Backend("pytorch.torchscript", "script"),
        "`torch.jit.script`",
        accepts=frozenset({Form.MODULE, Form.FUNCTION}),
        produces=Form.SCRIPT,
    ),
    Step(
        "OPTIMIZE_FOR_INFERENCE",
        Backend("pytorch.torchscript", "optimize"),
        "`torch.jit.optimize_for_inference`",
        accepts=frozenset({Form.SCRIPT}),
    ),
)


def _script_snippet(saved: Snippet) -> list[str]:
    optimized = ["model = torch.jit.optimize_for_inference(model)"] if saved.options.get("optimize") else []
    return saved.in_torch("torch", f"model = torch.jit.load({saved.file})", *optimized)


def _weights_snippet(saved: Snippet) -> list[str] | None:
    """None for quantised layers, which no library rebuilds from a file just as they were measured."""
    edits, device = {edit["edit"]: edit for edit in saved.options["edits"]}, literal(saved.manifest.device)
    layouts = sorted({port.layout for port in saved.build.inputs} - {"contiguous_format"})
    is_plain = edits.keys() <= {"cast", "autocast", "channels_last"} and len(edits) == len(saved.options["edits"])
    is_plain = is_plain and not saved.options.get("attributes")
    if not is_plain or not saved.options["is_module"] or ("channels_last" in edits and len(layouts) != 1):
        return None
    changes, contexts = [] if saved.on_cpu else [device], ["torch.no_grad()"]
    if "cast" in edits:
        changes.append(f"torch.{edits['cast']['dtype']}")
    if "channels_last" in edits:
        changes.append(f"memory_format=torch.{layouts[0]}")
    if "autocast" in edits:
        contexts.append(f"torch.autocast({device}, torch.{edits['autocast']['dtype']})")
    return [
        "import operator, safetensors.torch, torch",
        f"torch.set_num_threads({saved.threads})",
        f"model = model.eval().to({', '.join(changes)})" if changes else "model = model.eval()",
        # `load_state_dict` would leave out the buffers that are not persistent.
        f"for name, tensor in safetensors.torch.load_file({saved.file}).items():",
        "    operator.attrgetter(name)(model).detach().copy_(tensor)",
        f"with {', '.join(contexts)}:",
        f"    outputs = model({saved.keywords()})",
    ]


FORMATS = {
    "export": Format(
        "model.pt2",
        Backend("pytorch.saved_programs", "open_file"),
        lambda saved: saved.in_torch("torch", f"model = torch.export.load({saved.file}).module()"),
        ("torch",),
        checks_indices=True,
    ),
    "torchscript": Format(
        "model.pt",
        Backend("pytorch.torchscript", "open_file"),
        _script_snippet,
        ("torch",),
        checks_shapes=False,
        checks_indices=True,
    ),
    "safetensors": Format(
        "model.safetensors",
        Backend("pytorch.saved_weights", "open_file"),
        _weights_snippet,
        ("torch", "torchao", "optimum-quanto"),
        pinned=("torchao", "optimum-quanto"),  # how they pack weights is their private matter
        environment={"HF_HUB_DISABLE_TELEMETRY": "1"},
        only_weights=True,
    ),
}
