"""torch's own compilers."""

from dataclasses import replace

from ...conversions.step import CXX, EVERY_SCENARIO, GENERATION, INDUCTOR_MODULES, INFERENCE, Backend, Form, Step
from ...saved.formats import Format


def _inductor(name: str, mode: str, *, fallback: bool = False) -> Step:
    return Step(
        name,
        Backend("inductor.compiler", "compile_model"),
        f"`torch.compile(mode={mode!r})`" + (", falling back to eager on errors" if fallback else ""),
        programs=(CXX,),
        produces=Form.FINISHED,
        options={"mode": mode, "fallback": fallback},
        compiles_ranks=True,
        preload=INDUCTOR_MODULES,
        scenarios=EVERY_SCENARIO,
        has_file=False,
        recipe=("torch._dynamo.config.suppress_errors = True\n" if fallback else "")
        + "{compiled} = torch.compile({compiled}, mode='{mode}', dynamic={dynamic})",
    )


STEPS = (
    _inductor("COMPILE_INDUCTOR_DEFAULT", "default"),
    _inductor("COMPILE_INDUCTOR_REDUCE_OVERHEAD", "reduce-overhead"),
    _inductor("COMPILE_INDUCTOR_MAX_AUTOTUNE", "max-autotune"),
    _inductor("COMPILE_INDUCTOR_EAGER_FALLBACK", "default", fallback=True),
    _inductor("COMPILE_INDUCTOR_DEFAULT_EAGER_FALLBACK", "default", fallback=True),
    replace(
        _inductor("COMPILE_INDUCTOR_FREEZING", "default"),
        summary="`torch.compile` with the weights frozen into the graph",
        options={"mode": "default", "freezing": True},
        scenarios=INFERENCE | GENERATION,
        recipe=(
            "import torch._inductor.config\n"
            "torch._inductor.config.freezing = True\n"
            "{compiled} = torch.compile({compiled}, dynamic={dynamic})"
        ),
    ),
    Step(
        "COMPILE_CUDAGRAPHS",
        Backend("inductor.compiler", "cuda_graphs"),
        "`torch.compile(backend='cudagraphs')`",
        devices=("cuda",),
        compiles_ranks=True,
        produces=Form.FINISHED,
        preload=INDUCTOR_MODULES,
        scenarios=EVERY_SCENARIO,
        has_file=False,
        recipe="{compiled} = torch.compile({compiled}, backend='cudagraphs', dynamic={dynamic})",
    ),
    Step(
        "AOT_INDUCTOR",
        Backend("inductor.ahead_of_time", "compile_ahead"),
        "inductor's ahead-of-time compiler",
        programs=(replace(CXX, devices=()),),
        accepts=frozenset({Form.EXPORTED}),
        produces=Form.FINISHED,
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=INDUCTOR_MODULES,
        # Without it, an input of another shape or stride silently gives wrong outputs.
        environment={"AOTI_RUNTIME_CHECK_INPUTS": "1"},
    ),
)


FORMATS = {
    "aot-inductor": Format(
        "model.pt2",
        Backend("inductor.saved", "open_file"),
        lambda saved: saved.in_torch("torch._inductor", f"model = torch._inductor.aoti_load_package({saved.file})"),
        ("torch",),
        native=True,
        environment={"AOTI_RUNTIME_CHECK_INPUTS": "1"},
        checks_shapes=False,
        checks_memory=False,
    )
}
