"""Quantisation of exported graphs."""

from ...conversions.step import CXX, INDUCTOR_MODULES, Backend, Form, Step
from ..torchao.steps import TORCHAO

_EXPORTED = frozenset({Form.EXPORTED})


def _simulated(name: str, summary: str, *, integer_arithmetic: bool) -> Step:
    return Step(
        name,
        Backend("pt2e.quantizer", "simulate"),
        summary,
        packages=(TORCHAO,),
        precision="int8",
        calibrates=True,
        accepts=_EXPORTED,
        options={"integer_arithmetic": integer_arithmetic},
    )


STEPS = (
    _simulated("AI8WI8_FLOAT_QUANTIZED", "PT2E int8, simulated in floating point", integer_arithmetic=False),
    _simulated("AI8WI8_STATIC_QUANTIZED", "PT2E int8, simulated by its reference operators", integer_arithmetic=True),
    Step(
        "RUN_DECOMPOSITION",
        Backend("shared.export", "decompose"),
        "the graph lowered to core ATen operators",
        accepts=_EXPORTED,
        recipe="model = torch.export.export(model, args, kwargs)\nmodel = model.run_decompositions().module()",
    ),
    Step(
        "PT2E_INT8",
        Backend("pt2e.int8_kernels", "compile_int8"),
        "PT2E int8 on oneDNN's kernels, through inductor with freezing",
        devices=("cpu",),
        packages=(TORCHAO,),
        programs=(CXX,),
        precision="int8",
        calibrates=True,
        accepts=_EXPORTED,
        produces=Form.FINISHED,
        has_file=False,
        preload=INDUCTOR_MODULES,
    ),
)
