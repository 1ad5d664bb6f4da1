"""torchao's quantised Linear layers."""

from typing import Any

from ...conversions.step import GENERATION, INFERENCE, PYTHON, Backend, Package, Step

TORCHAO = Package("torchao", "torchao", ">=0.18,<0.19")
_PRECISIONS = {
    "int8_weight_only": "int8-weights",
    "int8_dynamic": "int8",
    "float8_weight_only": "fp8",
    "float8_dynamic": "fp8",
    "int4_weight_only": "int4",
}


def _step(name: str, function: str, summary: str, devices: tuple[str, ...], precision: str, **traits: Any) -> Step:
    return Step(
        f"TORCHAO_{name}",
        Backend("torchao.quantizer", function),
        summary,
        devices=devices,
        packages=(TORCHAO,),
        precision=precision,
        precision_by_option={"schemes" if function == "autoquant" else "scheme": _PRECISIONS},
        accepts=PYTHON,
        preload=("torch._dynamo",),
        scenarios=INFERENCE | GENERATION,
        **traits,
    )


def _scheme(scheme: str, summary: str, devices: tuple[str, ...], config: str) -> Step:
    recipe = (
        "from torchao import quantization\n"
        f"config = quantization.{config}(\n"
        "    set_inductor_config=False)\n"
        "quantization.quantize_(model, config)"
    )
    options = {"scheme": scheme}
    return _step(scheme.upper(), "quantize", summary, devices, _PRECISIONS[scheme], options=options, recipe=recipe)


_BOTH, _CUDA = ("cpu", "cuda"), ("cuda",)

STEPS = (
    _step(
        "QUANT_I4_WEIGHT_ONLY",
        "quantize",
        "a bfloat16 model with int4 Linear weights",
        _BOTH,
        "int4",
        options={"scheme": "int4_weight_only", "group_size": 128},
    ),
    _step(
        "AUTOQUANT_DEFAULT",
        "autoquant",
        "for each Linear, the fastest of float, int8 weights and dynamic int8",
        _CUDA,
        "int8",
        options={"schemes": ("int8_weight_only", "int8_dynamic")},
    ),
    _step(
        "AUTOQUANT_NONDEFAULT",
        "autoquant",
        "for each Linear of a bfloat16 model, the fastest of float, dynamic int8 and int4 weights",
        _CUDA,
        "int4",
        options={"schemes": ("int8_dynamic", "int4_weight_only"), "group_size": 64},
    ),
    _scheme("int8_weight_only", "int8 Linear weights", _BOTH, "Int8WeightOnlyConfig"),
    _scheme(
        "int8_dynamic",
        "int8 Linear weights, and activations scaled in each call",
        _BOTH,
        "Int8DynamicActivationInt8WeightConfig",
    ),
    _scheme("float8_weight_only", "float8 Linear weights", _BOTH, "Float8WeightOnlyConfig"),
    _scheme(
        "float8_dynamic",
        "float8 Linear weights, and activations scaled in each call",
        _CUDA,
        "Float8DynamicActivationFloat8WeightConfig",
    ),
)
