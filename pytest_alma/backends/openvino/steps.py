"""OpenVINO."""

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import IMPORT_CPU_FEATURES, Snippet, literal

_PACKAGES = (Package("openvino", "openvino", ">=2026.4,<2027"),)
# Among a build's options, these two are ours. All others are OpenVINO's properties.
IS_PART, USUAL_SHAPES = "is_part", "usual_shapes"

STEPS = (
    Step(
        "OPENVINO",
        Backend("openvino.runtime", "convert"),
        "`openvino.convert_model`, then OpenVINO's CPU runtime",
        devices=("cpu",),
        packages=_PACKAGES,
        produces=Form.FINISHED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",),
    ),
    Step(
        "OPENVINO_INT8",
        Backend("openvino.int8.quantizer", "convert"),
        "OpenVINO in int8 by NNCF, with layers in float as the quality limit needs",
        devices=("cpu",),
        packages=(*_PACKAGES, Package("nncf", "nncf", ">=3.4,<4")),
        precision="int8",
        produces=Form.FINISHED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        calibrates=True,
        preload=("torch._dynamo",),
    ),
    Step(
        "COMPILE_OPENVINO",
        Backend("openvino.runtime", "compile_model"),
        "`torch.compile`, with each graph run by OpenVINO",
        devices=("cpu",),
        packages=_PACKAGES,
        produces=Form.FINISHED,
        preload=DYNAMO_MODULES,
    ),
)


def _snippet(saved: Snippet) -> list[str]:
    # These are left out: the first two are the defaults, and the third only lets the threads asked for be used.
    usual = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1", "ENABLE_HYPER_THREADING": True}
    properties = {name: value for name, value in saved.options.items() if name not in (IS_PART, USUAL_SHAPES)}
    chosen = [f"{name}={literal(value)}" for name, value in properties.items() if usual.get(name) != value]
    vnni = 'assert cpu["AVX512VNNI"] or not cpu["SSE2"], "int8 sums overflow without VNNI: use pytest_alma.load"'
    return [
        "import openvino as ov",
        *(IMPORT_CPU_FEATURES, vnni) * saved.manifest.needs_exact_sums,
        f"config = dict({', '.join(chosen)})",
        f'model = ov.compile_model({saved.file}, "CPU", config)',
        f"outputs = model({saved.arrays()})",
    ]


FORMATS = {
    "openvino": Format(
        "model.xml",
        Backend("openvino.runtime", "open_saved"),
        _snippet,
        ("openvino",),
        environment={"OPENVINO_TELEMETRY_OPTOUT": "1"},
        against_overflow=Backend("openvino.runtime", "safe_options"),
        narrow_integers=True,
    )
}
