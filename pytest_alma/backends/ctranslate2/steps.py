"""CTranslate2."""

from ...conversions.step import GENERATION, Backend, Form, Package, Step


def _step(name: str, summary: str, precision: str | None) -> Step:
    return Step(
        name,
        Backend("ctranslate2.converting", "convert"),
        summary,
        devices=("cpu", "cuda"),
        packages=(Package("ctranslate2", "ctranslate2", ">=4.9,<5"),),
        precision=precision,
        precision_by_option={"int8": {False: None, True: "int8"}},
        accepts=frozenset({Form.MODULE}),
        produces=Form.FINISHED,
        options={"int8": precision == "int8"},
        scenarios=GENERATION,
    )


STEPS = (
    _step("CTRANSLATE2", "CTranslate2's converter and runtime, with float weights", None),
    _step("CTRANSLATE2_INT8", "CTranslate2 with int8 matmuls, their inputs quantised on the fly", "int8"),
)
