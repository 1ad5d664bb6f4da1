"""Which conversions `AUTO` tries for a model on a machine, and in what order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..conversions import availability, selectors
from ..conversions.catalogue import CATALOGUE
from ..conversions.chain import Conversion
from ..errors import Unavailable
from ..scenarios import Spec
from ..system import machine

# What a candidate may need of the model or the processor, and what to say where that is missing.
LINEAR, CONVOLUTION, WEIGHTS = "linear", "convolution", "weights"
VNNI, WIDE_SUMS, BF16 = "vnni", "wide sums", "bf16"
_LACKS = {
    LINEAR: "few of the model's weights are in linear layers",
    CONVOLUTION: "few of the model's weights are in convolutions",
    WEIGHTS: "the model has no weight matrices",
    VNNI: "this CPU has no VNNI instructions",
    WIDE_SUMS: "it is slow on an x86 CPU without VNNI instructions",
    BF16: "this CPU has no bfloat16 instructions",
}
# Users' own steps come after this many, so that a good answer exists before code of unknown cost runs.
_BEFORE_OWN_STEPS = 3


@dataclass(frozen=True)
class Candidate:
    """`cost` is the time that trying it takes, in units of a plain export.

    Candidates with the same `export` start from that artifact, and share it. One that is `instead_of` another
    is tried only if that one fails. `promise` is what installing it might gain, as measured in docs/figures.md.
    With an `obstacle`, it is not tried. `lined_up` fills in that and `is_lossless`.
    """

    name: str
    cost: float = 1
    needs: tuple[str, ...] = ()
    export: str | None = None
    instead_of: str | None = None
    promise: str | None = None
    by_parts: bool = False
    obstacle: str | None = None
    is_lossless: bool = True

    @property
    def conversion(self) -> Conversion:
        return selectors.parse(self.name)


EAGER = Candidate("EAGER")

_SAME_ANSWERS = "it is often the fastest with the same answers"
_INT8 = "it ran text encoders {} times as fast as eager on a CPU with VNNI"
_ENGINE = "it generated {} times as fast as eager with a small language model on a CPU"

# The likely and cheap ones first.
_ON_A_CPU = (
    Candidate("ONNX_CPU", export="model.onnx", promise=_SAME_ANSWERS),
    Candidate("ONNX_INT8_DYNAMIC", 1, (LINEAR,), "model.onnx"),
    Candidate("OPENVINO_INT8", 4, (WEIGHTS,), "model.xml", promise=_INT8.format("4 to 5")),
    Candidate("OPENVINO", 1.2, export="model.xml", promise=_SAME_ANSWERS),
    Candidate("ONNX_INT8_TUNED", 4, (WEIGHTS,), "model.onnx", promise=_INT8.format("3 to 4.5")),
    Candidate("BF16+OPENVINO", 1.5, (BF16,)),
    Candidate("ONNX_INT8_STATIC", 2, (CONVOLUTION,), "model.onnx"),
    Candidate("ONNX+DYNAMO_EXPORT", 2, instead_of="ONNX_CPU"),
    Candidate("JIT_TRACE+OPTIMIZE_FOR_INFERENCE", 0.7),
    Candidate("JIT_TRACE", 0.7, instead_of="JIT_TRACE+OPTIMIZE_FOR_INFERENCE"),
    Candidate("BF16+EAGER", 0.5, (BF16,)),
    Candidate("CHANNELS_LAST", 0.5, (CONVOLUTION,)),
    Candidate("CHANNELS_LAST+COMPILE_INDUCTOR_FREEZING", 4, (CONVOLUTION,)),
    Candidate("BF16+COMPILE_INDUCTOR_FREEZING", 4, (BF16,)),
    Candidate("COMPILE_INDUCTOR_FREEZING", 4),
    Candidate("EXPORT+PT2E_INT8", 6, (WEIGHTS, VNNI)),
    Candidate("EXPORT+AOT_INDUCTOR", 6),
)
# Not yet run on a GPU.
_ON_AN_ACCELERATOR = (
    Candidate("FP16+EAGER", 0.5),
    Candidate("BF16+EAGER", 0.5, instead_of="FP16+EAGER"),
    Candidate("FP16+COMPILE_INDUCTOR_REDUCE_OVERHEAD", 4),
    Candidate("BF16+COMPILE_INDUCTOR_REDUCE_OVERHEAD", 4, instead_of="FP16+COMPILE_INDUCTOR_REDUCE_OVERHEAD"),
    Candidate("ONNX_GPU", export="model.onnx"),
    Candidate("FP16+ONNX_GPU"),
    Candidate("FP16+EXPORT+COMPILE_TENSORRT", 6),
    Candidate("FP16+CHANNELS_LAST+COMPILE_INDUCTOR_REDUCE_OVERHEAD", 4, (CONVOLUTION,)),
    Candidate("COMPILE_INDUCTOR_REDUCE_OVERHEAD", 4),
    Candidate("FP16+EXPORT+AOT_INDUCTOR", 6),
    Candidate("EXPORT+COMPILE_TENSORRT", 6),
    Candidate("EXPORT+AOT_INDUCTOR", 6),
    Candidate("COMPILE_CUDAGRAPHS", 2),
    Candidate("JIT_TRACE", 0.7),
)
_GENERATING = (
    Candidate("LLAMA_CPP_Q8_0", promise=_ENGINE.format(6)),
    Candidate("LLAMA_CPP_F16", promise=_ENGINE.format(5)),
    Candidate("ONNX_GENAI", 1.5, promise=_ENGINE.format(2)),
    Candidate("LLAMA_CPP_Q4_K_M"),
    Candidate("CTRANSLATE2_INT8", 2, (WIDE_SUMS,), promise=_ENGINE.format(3)),
    Candidate("CTRANSLATE2", 2),
    Candidate("ONNX_GENAI_INT4", 1.5),
    Candidate("BF16+EAGER", 1, (BF16,)),
)
_GENERATING_ON_A_CPU = (*_GENERATING, Candidate("STATIC_CACHE+COMPILE_INDUCTOR_DEFAULT", 6))
_GENERATING_ON_AN_ACCELERATOR = (*_GENERATING, Candidate("STATIC_CACHE+COMPILE_INDUCTOR_REDUCE_OVERHEAD", 6))


@dataclass(frozen=True)
class Situation:
    """`features` are the needs that the model and the processor meet. `against_loss` rules lossy conversions out."""

    spec: Spec
    device: str
    features: frozenset[str]
    saves: bool = False
    against_loss: str | None = None
    is_pipeline: bool = False


def lined_up(situation: Situation) -> list[Candidate]:
    """All that suit the scenario and the device, each with its obstacle if it has one."""
    kind = machine.device_type(situation.device)
    tables: Mapping[tuple[bool, bool], tuple[Candidate, ...]] = {
        (False, True): _ON_A_CPU,
        (False, False): _ON_AN_ACCELERATOR,
        (True, True): _GENERATING_ON_A_CPU,
        (True, False): _GENERATING_ON_AN_ACCELERATOR,
    }
    known = tables[situation.spec.generates, kind == "cpu"]
    if situation.is_pipeline:
        known = _for_a_pipeline(known)
    elif WIDE_SUMS not in situation.features:
        known = _without_vnni(known)
    own = [Candidate(name) for name in selectors.listed_names()[len(CATALOGUE) :]]
    return [
        replace(one, obstacle=_obstacle(one, situation), is_lossless=one.conversion.is_lossless)
        for one in (*known[:_BEFORE_OWN_STEPS], *own, *known[_BEFORE_OWN_STEPS:])
        if one.conversion.suits(situation.spec) and kind in one.conversion.devices and not one.conversion.spreads
    ]


def _for_a_pipeline(known: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    """Finding its parts takes most of each candidate's time, and no export is shared. So the likeliest go first.

    Tuning may use up its slice in vain, so it comes after the runtime that gives an answer without it.
    """
    ordered = sorted(known, key=lambda one: {"OPENVINO": 0, "OPENVINO_INT8": 1}.get(one.name, 2))
    return tuple(replace(one, cost=(one.cost + 3) / 4, export=None) for one in ordered)


def _without_vnni(known: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    """There ONNX Runtime's int8 is the faster one, and the time often allows only one of the two to be tuned."""
    names = [one.name for one in known]
    if not {"OPENVINO_INT8", "ONNX_INT8_TUNED"} <= set(names):
        return known
    first, second = names.index("OPENVINO_INT8"), names.index("ONNX_INT8_TUNED")
    return tuple(known[{first: second, second: first}.get(at, at)] for at in range(len(known)))


def _obstacle(candidate: Candidate, situation: Situation) -> str | None:
    """What is not installed comes last, so that no package is advised in vain."""
    conversion = candidate.conversion
    if lack := next((need for need in candidate.needs if need not in situation.features), None):
        return _LACKS[lack]
    if situation.saves and not conversion.has_file:
        return "it has no file to save"
    if situation.against_loss and not conversion.is_lossless:
        return situation.against_loss
    try:
        availability.place(conversion, situation.device, allow_override=False)
    except Unavailable as error:
        gain = f". That may be worth it, as {candidate.promise}" if error.fixable and candidate.promise else ""
        return f"it {error}{gain}"
    return None
