"""torch's own FX quantisation."""

from ...conversions.step import PYTHON, Backend, Step

STEPS = (
    Step(
        "NATIVE_CONVERT_AI8WI8_STATIC_QUANTIZED",
        Backend("fx_quantization.quantizer", "convert"),
        "`torch.ao.quantization`: static int8 on torch's quantised kernels",
        devices=("cpu",),
        precision="int8",
        calibrates=True,
        accepts=PYTHON,
    ),
    Step(
        "NATIVE_FAKE_QUANTIZED_AI8WI8_STATIC",
        Backend("fx_quantization.quantizer", "simulate"),
        "`torch.ao.quantization`: static int8, simulated as in quantisation-aware training",
        devices=("cpu", "cuda"),
        precision="int8",
        calibrates=True,
        accepts=PYTHON,
    ),
)
