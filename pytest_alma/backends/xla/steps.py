"""OpenXLA, through torch-xla."""

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step

STEPS = (
    Step(
        "COMPILE_OPENXLA",
        Backend("xla.compiler", "compile_model"),
        "`torch.compile(backend='openxla')` on the XLA device",
        devices=("xla",),
        packages=(Package("torch-xla", "xla", ">=2.9,<2.10"),),
        produces=Form.FINISHED,
        has_file=False,
        preload=DYNAMO_MODULES,
        # Looking for a TPU asks the cloud's metadata server, so a TPU has to be asked for.
        environment={"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"},
    ),
)
