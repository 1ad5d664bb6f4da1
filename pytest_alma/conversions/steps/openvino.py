"""OpenVINO."""

from ..step import Backend, Form, Package, Step

_PACKAGES = (Package("openvino", "openvino", ">=2026.5,<2027"),)

STEPS = (
    Step(
        "OPENVINO",
        Backend("openvino", "convert"),
        "`openvino.convert_model`, then OpenVINO's CPU runtime",
        devices=("cpu",),
        packages=_PACKAGES,
        produces=Form.FINISHED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",),
    ),
    Step(
        "COMPILE_OPENVINO",
        Backend("openvino", "compile_model"),
        "`torch.compile`, with each graph run by OpenVINO",
        devices=("cpu",),
        packages=_PACKAGES,
        produces=Form.FINISHED,
        preload=("torch._dynamo",),
    ),
)
