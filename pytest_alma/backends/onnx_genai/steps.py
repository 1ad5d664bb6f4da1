"""onnxruntime-genai."""

import json

from ...conversions.step import GENERATION, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import Snippet

_PACKAGES = (
    Package("onnxruntime-genai", "onnx-genai", ">=0.18,<0.19", ("cpu",), alternatives=("onnxruntime-genai-cuda",)),
    Package("onnxruntime-genai-cuda", "onnx-genai-gpu", ">=0.18,<0.19", ("cuda",)),
    # Its builder needs these, and does not declare them.
    *(
        Package(name, extra, tested, (device,))
        for name, tested in (("onnx", ">=1.23,<1.25"), ("onnx-ir", ">=1,<2"))
        for extra, device in (("onnx-genai", "cpu"), ("onnx-genai-gpu", "cuda"))
    ),
)


def _step(name: str, summary: str, precision: str | None) -> Step:
    return Step(
        name,
        Backend("onnx_genai.converter", "convert"),
        summary,
        devices=("cpu", "cuda"),
        packages=_PACKAGES,
        precision=precision,
        precision_by_option={"precision": {"int8": "int8", "int4": "int4"}},
        accepts=frozenset({Form.MODULE}),
        produces=Form.FINISHED,
        options={"precision": precision} if precision else {},
        environment={"ORT_DISABLE_TELEMETRY": "1"},
        scenarios=GENERATION,
    )


STEPS = (
    _step("ONNX_GENAI", "onnxruntime-genai's builder and runtime, with float weights", None),
    _step("ONNX_GENAI_INT4", "onnxruntime-genai, with 4-bit weights in blocks of 32", "int4"),
)


def _snippet(saved: Snippet) -> list[str] | None:
    if not saved.ends:  # the runtime always has an end token
        return None
    # It would drop a prompt's last tokens if they equal its padding.
    changes = {"pad_token_id": -1, "decoder": {"session_options": {"intra_op_num_threads": saved.threads}}}
    return [
        "import onnxruntime_genai as og",
        f"config = og.Config({saved.folder})",
        f"config.overlay({json.dumps({'model': changes})!r})",
        "model = og.Model(config); options = og.GeneratorParams(model)",
        f"options.set_search_options(max_length=len(prompt) + {saved.new_tokens})",
        "generator = og.Generator(model, options); generator.append_tokens(prompt); tokens = []",
        "while not generator.is_done():",
        "    generator.generate_next_token(); tokens += generator.get_next_tokens().tolist()",
    ]


FORMATS = {
    "onnx-genai": Format(
        "model.onnx",
        Backend("onnx_genai.engine", "OnnxGenai"),
        _snippet,
        ("onnxruntime-genai", "onnxruntime-genai-cuda"),
        environment=STEPS[0].environment,
        converters=("onnxruntime", "onnxruntime-gpu", "onnx-ir"),
        applies=("repetition_penalty",),
    )
}
