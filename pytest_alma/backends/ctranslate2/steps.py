"""CTranslate2."""

from ...conversions.step import GENERATION, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import IMPORT_CPU_FEATURES, Snippet


def _step(name: str, summary: str, precision: str | None) -> Step:
    return Step(
        name,
        Backend("ctranslate2.converter", "convert"),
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


def _snippet(saved: Snippet) -> list[str]:
    kind, words, lengths = "Generator", "vocabulary.json", "max_length"
    if saved.options["translates"]:
        kind, words = "Translator", "shared_vocabulary.json"
        lengths = "max_input_length=0, min_decoding_length=0, max_decoding_length"
    device = "" if saved.on_cpu else ', "cuda"'
    exact_sums = 'if cpu["SSE2"] and not cpu["AVX512VNNI"]: os.environ.setdefault("CT2_USE_MKL", "1")'
    is_int8 = saved.on_cpu and saved.options["parameters"]["compute_type"].startswith("int8")
    return [
        *(f"import os; {IMPORT_CPU_FEATURES}", exact_sums) * is_int8,
        "import ctranslate2, json, pathlib",
        f"folder = {saved.folder}",
        f'names = json.loads(pathlib.Path(folder, "{words}").read_bytes())',
        f"model = ctranslate2.{kind}(folder{device}, intra_threads={saved.threads})",
        "steps = model.generate_tokens([names[token] for token in prompt],",
        f"    {lengths}={saved.new_tokens}, end_token={saved.ends})",
        "tokens = [step.token_id for step in steps]",
    ]


FORMATS = {"ctranslate2": Format("model.bin", Backend("ctranslate2.engine", "CTranslate2"), _snippet, ("ctranslate2",))}
