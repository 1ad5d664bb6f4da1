"""optimum-quanto."""

from dataclasses import replace
from typing import Any

from ...conversions.step import CXX, GENERATION, INFERENCE, PYTHON, Backend, Package, Program, Step

QUANTO = Package("optimum-quanto", "quanto", ">=0.2.7,<0.3")
# Weights of fewer than 8 bits are unpacked by an extension that is built on first use.
_BUILD_TOOLS = (replace(CXX, devices=()), Program("ninja", ("ninja",), "pip install ninja"))
_FLOAT8 = dict.fromkeys(("qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"), "fp8")
_PRECISIONS: dict[str, dict[Any, str | None]] = {
    "weights": {"qint8": "int8-weights", "qint4": "int4", "qint2": "int2", **_FLOAT8},
    "activations": {None: None, "qint8": "int8", **_FLOAT8},
}


def _quanto(suffix: str, weights: str, precision: str, *, activations: str | None = None) -> Step:
    return Step(
        f"OPTIMUM_QUANTO_{suffix}",
        Backend("quanto.quantizer", "quantize"),
        f"quanto with {weights[1:]} weights" + (f" and {activations[1:]} activations" if activations else ""),
        packages=(QUANTO,),
        programs=_BUILD_TOOLS if weights in ("qint4", "qint2") else (),
        in_plain_torch=Backend("quanto.plain_rounding", "round_layers"),
        precision=precision,
        precision_by_option=_PRECISIONS,
        accepts=PYTHON,
        calibrates=activations is not None,
        preload=("torch._dynamo",),
        scenarios=INFERENCE | GENERATION,
        options={"weights": weights, "activations": activations},
        recipe=None
        if activations
        else (
            "from optimum import quanto\n"
            "# Attention reads its output layer's weight without calling the layer.\n"
            "left_out = '*self_attn.out_proj'\n"
            "quanto.quantize(model, weights='{weights}', exclude=left_out)\n"
            "quanto.freeze(model)"
        ),
    )


STEPS = (
    _quanto("AI8WI8", "qint8", "int8", activations="qint8"),
    _quanto("AI8WI4", "qint4", "int4", activations="qint8"),
    _quanto("AI8WI2", "qint2", "int2", activations="qint8"),
    _quanto("WI8", "qint8", "int8-weights"),
    _quanto("WI4", "qint4", "int4"),
    _quanto("WI2", "qint2", "int2"),
    _quanto("Wf8E4M3N", "qfloat8_e4m3fn", "fp8"),
    _quanto("Wf8E4M3NUZ", "qfloat8_e4m3fnuz", "fp8"),
    _quanto("Wf8E5M2", "qfloat8_e5m2", "fp8"),
)
