"""ExecuTorch, with its XNNPACK backend."""

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import Snippet

STEPS = (
    Step(
        "EXECUTORCH",
        Backend("executorch.lowering", "convert"),
        "`torch.export`, lowered to XNNPACK and run by ExecuTorch",
        devices=("cpu",),
        packages=(Package("executorch", "executorch", ">=1.5.1,<1.6"),),
        torch=">=2.12",  # its binding links against torch's libraries
        produces=Form.FINISHED,
        fixes_shapes=True,
        preload=DYNAMO_MODULES,
    ),
)


def _snippet(saved: Snippet) -> list[str]:
    given = (f"{saved.tensor(port)}.contiguous()" for port in saved.fed)
    return [
        "import torch, executorch.runtime as runtime",
        "from executorch.extension.pybindings import portable_lib",
        f"portable_lib._unsafe_reset_threadpool({saved.threads})  # only before the first model is loaded",
        f'model = runtime.Runtime.get().load_program({saved.file}).load_method("forward")',
        f"outputs = model.execute([{', '.join(given)}])",
    ]


FORMATS = {"executorch": Format("model.pte", Backend("executorch.runtime", "open_saved"), _snippet, ("executorch",))}
