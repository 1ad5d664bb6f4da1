"""Our runtimes against hand-written use of them, and against eager: python benchmarks/runtimes.py [--help]

Ours run in real workers. The hand-written ones run here in a plain loop, and all take turns.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path
from statistics import median

from pytest_alma.processes import environment

# The hand-written side gets the workers' allocator settings, which are read when a process starts.
if environment.for_fork_server(os.environ) != dict(os.environ):
    os.execve(sys.executable, [sys.executable, *sys.argv], environment.for_fork_server(os.environ))

import torch
import transformers
from engine import in_turns, ratio

from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import AlmaError
from pytest_alma.processes.deadline import Deadline
from pytest_alma.processes.pool import Pool
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings
from pytest_alma.system import machine
from pytest_alma.worker.protocol import Side

TURN_SECONDS = 0.1
ERROR_BUDGET = 0.05
CANDIDATES = ("ONNX_CPU", "OPENVINO", "ONNX_INT8_DYNAMIC", "ONNX_INT8_STATIC", "EXPORT+PT2E_INT8")
TEXT = "A benchmark is only worth having if its numbers come from the code that they are said to come from. "


class Encoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Classifier(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, images):
        return self.model(images).logits


def minilm(length=128):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer([TEXT * 8], truncation=True, max_length=length, return_tensors="pt")
    return Encoder(name), (tokens["input_ids"], tokens["attention_mask"])


def minilm_query():
    """As long as a search query, where the time goes to overhead and not to arithmetic."""
    return minilm(12)


def resnet50():
    # Smooth like a photograph: white noise gives activations that the weights were never trained for.
    layers = [torch.randn(1, 3, size, size) / size**0.5 for size in (4, 14, 56, 224)]
    image = sum(torch.nn.functional.interpolate(layer, 224, mode="bicubic") for layer in layers)
    return Classifier("microsoft/resnet-50"), (image / image.std(),)


def tiny():
    """For trying this script out."""
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 30 * 30, 16)
    return torch.nn.Sequential(*layers), (torch.randn(4, 3, 32, 32),)


def onnx_by_hand(model, inputs, threads, folder):
    import onnxruntime

    for dynamo in (False, True):
        path = folder / f"{dynamo}.onnx"
        torch.onnx.export(model, inputs, path, dynamo=dynamo, verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feed = {entry.name: tensor.numpy() for entry, tensor in zip(session.get_inputs(), inputs, strict=True)}
        yield f"dynamo={dynamo}", partial(session.run, None, feed)


def openvino_by_hand(model, inputs, threads, folder):
    import openvino

    sources = {"traced": model, "exported": torch.export.export(model, inputs)}
    for label, source in sources.items():
        converted = openvino.convert_model(source, example_input=inputs, input=[tensor.shape for tensor in inputs])
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        request = openvino.compile_model(converted, "CPU", settings).create_infer_request()
        yield label, partial(request.infer, [x.numpy() for x in inputs], share_inputs=True, share_outputs=True)


def inductor_by_hand(model, inputs, threads, folder):
    yield "torch.compile", partial(torch.compile(model, dynamic=False), *inputs)


def aot_inductor_by_hand(model, inputs, threads, folder):
    program = torch.export.export(model, inputs)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    yield "aoti_load_package", partial(torch._inductor.aoti_load_package(package), *inputs)


def executorch_by_hand(model, inputs, threads, folder):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    lowered = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[XnnpackPartitioner()])
    lowered.to_executorch().save(str(folder / "model.pte"))
    portable_lib._unsafe_reset_threadpool(threads)
    method = Runtime.get().load_program(folder / "model.pte").load_method("forward")
    yield "Method.execute", partial(method.execute, inputs)


def jax_by_hand(model, inputs, threads, folder):
    os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC=str(threads), ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
    import jax
    import torchax.export

    def awaited(function, weights):
        jitted, arrays = jax.jit(function), tuple(jax.numpy.asarray(x.numpy()) for x in inputs)
        return lambda: jax.block_until_ready(jitted(weights, arrays))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        weights, function = torchax.export.exported_program_to_jax(torch.export.export(model, inputs))
    yield "exported_program_to_jax", awaited(function, weights)
    weights, function = torchax.extract_jax(copy.deepcopy(model))
    call = awaited(function, weights)
    with suppress(jax.errors.ConcretizationTypeError):  # transformers looks at the values of an attention mask
        call()
        yield "extract_jax", call


BY_HAND = {
    "onnx": ("ONNX_CPU", onnx_by_hand),
    "openvino": ("OPENVINO", openvino_by_hand),
    "inductor": ("COMPILE_INDUCTOR_DEFAULT", inductor_by_hand),
    "aot": ("EXPORT+AOT_INDUCTOR", aot_inductor_by_hand),
    "executorch": ("EXECUTORCH", executorch_by_hand),
    "jax": ("JAX", jax_by_hand),
}
ROWS = (*BY_HAND, "compile", "tvm", "best")
# torchax needs an older torch, and changes it for the other rows.
USUAL_ROWS = [row for row in ROWS if row != "jax"]


class Contest:
    """One model's workers, each converted and checked once, and stopped between its turns."""

    def __init__(self, pool, stack, name, arguments):
        torch.manual_seed(0)
        self.model, self.inputs = MODELS[name]()
        self.model.eval()
        self.name, self.pool, self.stack, self.arguments = name, pool, stack, arguments
        self.errors = {}
        self.ours = cache(self._start)

    def _start(self, name):
        settings = Settings(device="cpu", threads=self.arguments.threads, timeout=3600)
        experiment, deadline = Experiment(parse(name), settings, self.model, [self.inputs]), Deadline(settings.timeout)
        job = self.stack.enter_context(experiment.packed(self.pool))
        with self.pool.worker(job.as_eager(), deadline) as reference:
            reference.ask(Side.load)
            reference.ask(Side.convert, settings.timeout)
            reference.ask(Side.expect)
        worker = self.stack.enter_context(self.pool.worker(job, deadline))
        worker.ask(Side.load)
        worker.ask(Side.convert, settings.timeout)
        self.errors[name] = worker.ask(Side.check).error
        worker.ask(Side.warm_up, [], False)

        def turn():
            taken = worker.ask(Side.turn, TURN_SECONDS)
            return taken.samples / taken.seconds

        return turn

    def by_hand(self, call):
        def turn():
            call()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                call()
                calls += 1
            time.sleep(0.07 * (self.arguments.threads > 1))  # ONNX Runtime's threads spin that long
            return calls * len(self.inputs[0]) / elapsed

        for _ in range(3):
            call()
        return turn

    def report(self, name, rivals):
        """Ours over the fastest of the rivals."""
        figures = in_turns({name: self.ours(name), **rivals}, self.arguments.rounds)
        best = max(rivals, key=lambda rival: median(figures[rival]))
        error = f"error {self.errors[name]:.2g}"
        print(f"{self.name}: {name} / {best}: {ratio(figures[name], figures[best])}, {error}", flush=True)
        return median(figures[name]) / median(figures[best])

    def run(self, row):
        if row in BY_HAND:
            name, written = BY_HAND[row]
            self.ours(name)
            with tempfile.TemporaryDirectory() as folder:
                calls = written(self.model, self.inputs, self.arguments.threads, Path(folder))
                self.report(name, {f"by hand ({label})": self.by_hand(call) for label, call in calls})
        elif row == "compile":
            for name, direct in (("COMPILE_ONNXRT", "ONNX_CPU"), ("COMPILE_OPENVINO", "OPENVINO")):
                self.report(name, {direct: self.ours(direct)})
        elif row == "tvm":
            self.report("COMPILE_TVM", {"EAGER": self.ours("EAGER")})
        else:
            speedups = {name: self.report(name, {"EAGER": self.ours("EAGER")}) for name in self.arguments.candidates}
            best = max((name for name in speedups if self.errors[name] <= ERROR_BUDGET), key=speedups.get)
            print(f"{self.name}: best with an error of at most {ERROR_BUDGET}: {best}, {speedups[best]:.2f} x eager")


MODELS = {model.__name__: model for model in (minilm, minilm_query, resnet50, tiny)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "resnet50"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=USUAL_ROWS)
    parser.add_argument("--candidates", nargs="+", default=CANDIDATES, help="the conversions in the row `best`")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(machine.cache_folder() / "inductor")  # the workers' too
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, machine.allowed_cores()[: arguments.threads])  # the same cores for every side
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    with closing(Pool()) as pool:
        for name in arguments.models:
            with ExitStack() as stack:
                contest = Contest(pool, stack, name, arguments)
                for row in arguments.rows:
                    try:
                        contest.run(row)
                    except AlmaError as error:
                        print(f"{name}: {row} failed: {error}", flush=True)


if __name__ == "__main__":
    main()
