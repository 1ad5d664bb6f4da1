"""llama.cpp, by way of a GGUF file."""

from ...conversions.step import GENERATION, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import Snippet

_PRECISIONS = {
    "F16": "fp16",
    "Q8_0": "int8",
    **dict.fromkeys(("Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0"), "int4"),
}


def _step(file_type: str, weights: str) -> Step:
    return Step(
        f"LLAMA_CPP_{file_type}",
        Backend("llama_cpp.converter", "convert"),
        f"llama.cpp, with {weights}",
        devices=("cpu", "cuda"),
        packages=(
            Package("llama-cpp-python", "llama-cpp", ">=0.3.16,<0.4"),
            Package("gguf", "llama-cpp", ">=0.17,<0.20"),
        ),
        precision=_PRECISIONS[file_type],
        precision_by_option={"file_type": _PRECISIONS},
        accepts=frozenset({Form.MODULE}),
        produces=Form.FINISHED,
        options={"file_type": file_type},
        scenarios=GENERATION,
    )


STEPS = (
    _step("F16", "float16 weights"),
    _step("Q8_0", "8-bit weights in blocks of 32"),
    _step("Q4_K_M", "4-bit and 6-bit weights in blocks of 256"),
)


def _snippet(saved: Snippet) -> list[str]:
    threads = f"n_threads={saved.threads}, n_threads_batch={saved.threads}"
    layers = "" if saved.on_cpu else " n_gpu_layers=-1,"
    return [
        "import llama_cpp",
        f"model = llama_cpp.Llama({saved.file},",
        f"    n_ctx=len(prompt) + {saved.new_tokens}, {threads},{layers} flash_attn=True, verbose=False)",
        "tokens = []",
        "for token in model.generate(prompt, temp=0):",
        "    tokens.append(token)",
        f"    if token in {saved.ends} or len(tokens) == {saved.new_tokens}: break",
    ]


_OPEN = Backend("llama_cpp.engine", "LlamaCpp")
FORMATS = {"gguf": Format("model.gguf", _OPEN, _snippet, ("llama-cpp-python",), converters=("gguf",))}
