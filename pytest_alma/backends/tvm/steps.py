"""Apache TVM."""

from dataclasses import replace

from ...conversions.step import CXX, DYNAMO_MODULES, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import Snippet

STEPS = (
    Step(
        "COMPILE_TVM",
        Backend("tvm.runtime", "compile_model"),
        "`torch.compile`, with each graph compiled by TVM's Relax",
        devices=("cpu", "cuda", "mps"),
        packages=(Package("apache-tvm", "tvm", ">=0.27,<0.28"),),
        programs=(replace(CXX, devices=()),),  # to link the library
        produces=Form.FINISHED,
        preload=DYNAMO_MODULES,
        # Otherwise TVM pins the calling thread, and every thread started later, to one core.
        environment={"TVM_BIND_THREADS": "0"},
    ),
)


def _snippet(saved: Snippet) -> list[str]:
    device = "tvm.cpu()" if saved.on_cpu else "tvm.cuda()"
    given = [f"tvm.runtime.tensor({saved.array(port)}, {device})" for port in saved.fed]
    return [
        "import tvm, tvm.relax",
        f"library = tvm.runtime.load_module({saved.file})",
        f'model = tvm.relax.VirtualMachine(library, {device})["main"]',
        f"outputs = model({', '.join(given)})",
    ]


_OPEN = Backend("tvm.runtime", "open_saved")
FORMATS = {"tvm": Format("model.so", _OPEN, _snippet, ("apache-tvm",), native=True, environment=STEPS[0].environment)}
