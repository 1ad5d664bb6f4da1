"""Speed at the same quality on two labelled tasks: python benchmarks/quality.py DATA [--help]

DATA is a folder with these files, which are not part of the project:
  sst2-dev.tsv  a header, then a label, a tab and a sentence on each line: SST-2's development set, as in GLUE
                (https://gluebenchmark.com/tasks, or the data set stanfordnlp/sst2 on Hugging Face)
  stsb-dev.csv  two sentences and a score on each line, with no header: the STS Benchmark's development set
                (stsb-en-dev.csv in https://github.com/PhilipMay/stsb-multi-mt)

Each call has one text. The rows that calibrate are not evaluated or timed. Our conversions run in real workers, the
hand-written ones run here in a plain loop, and all take turns.
"""

import argparse
import csv
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from pytest_alma.processes import environment

# The hand-written side gets the workers' allocator settings, which are read when a process starts.
if environment.for_fork_server(os.environ) != dict(os.environ):
    os.execve(sys.executable, [sys.executable, *sys.argv], environment.for_fork_server(os.environ))
os.environ["NNCF_CI"] = "1"  # no usage reports

import torch
import transformers
from engine import in_turns, ratio
from scipy import stats

from pytest_alma.backends.shared.processor import sums_can_overflow
from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import AlmaError
from pytest_alma.measure.measuring import Bench
from pytest_alma.probes.metric import METRIC
from pytest_alma.processes.deadline import Deadline
from pytest_alma.processes.pool import Pool
from pytest_alma.session import reference_metric
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings
from pytest_alma.system import machine
from pytest_alma.worker.protocol import Side

MAX_DROP = 0.01
TURN_SECONDS = 0.2
TUNING_SECONDS = 180
CALIBRATION_TEXTS = 32
NAMES = ("input_ids", "attention_mask")


@dataclass
class Task:
    model: torch.nn.Module
    timed: list
    calibration: list
    metric: Callable
    target: float


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def encoder_of(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(text):
        tokens = tokenizer([text], truncation=True, max_length=128, return_tensors="pt")
        return {name: tokens[name] for name in NAMES}

    return encode


def spread(items, count):
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def split(rows, most):
    """The rows to calibrate on, and at most so many others."""
    calibration = spread(rows, CALIBRATION_TEXTS)
    others = [row for row in rows if row not in calibration]
    return calibration, spread(others, min(most or len(others), len(others)))


def sst2(folder, most):
    """DistilBERT's accuracy. The timed sentences have the lengths of the set."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    encode = encoder_of(name)
    calibration, rows = split(
        [line.split("\t") for line in (folder / "sst2-dev.tsv").read_text().splitlines()[1:]], most
    )
    labelled = [(encode(text), int(label)) for label, text in rows]

    def accuracy(model):
        return fmean(int(model(**batch).argmax()) == label for batch, label in labelled)

    timed = spread(sorted((batch for batch, _ in labelled), key=lambda batch: batch["input_ids"].numel()), 8)
    model = FirstOutput(transformers.AutoModelForSequenceClassification.from_pretrained(name))
    return Task(model, timed, [encode(text) for _, text in calibration], accuracy, 2.5)


def stsb(folder, most):
    """MiniLM's Spearman score. The timed texts are sentences joined up to 128 tokens."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encode = encoder_of(name)
    with (folder / "stsb-dev.csv").open(newline="", encoding="utf-8") as file:
        calibration, rows = split(list(csv.reader(file)), most)
    pairs, scores = [(encode(row[0]), encode(row[1])) for row in rows], [float(row[2]) for row in rows]

    def spearman(model):
        similarities = [float(torch.cosine_similarity(*(model(**one).mean(1) for one in pair))) for pair in pairs]
        return stats.spearmanr(similarities, scores).statistic

    def long_texts(rows):
        return [encode(" ".join(row[column] for row in spread(rows, 30))) for column in (0, 1)]

    model = FirstOutput(transformers.AutoModel.from_pretrained(name))
    calibrating = [encode(row[0]) for row in calibration[2:]] + long_texts(calibration)
    return Task(model, long_texts(rows), calibrating, spearman, 1.6 if sums_can_overflow() else 2)


def onnx_by_hand(task, threads, folder):
    """ONNX Runtime's advice for transformers: dynamic quantisation, with or without its transformer optimiser."""
    import onnx
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    axes = {name: {0: "batch", 1: "length"} for name in NAMES}
    example = tuple(task.timed[0].values())
    torch.onnx.export(task.model, example, folder / "plain.onnx", dynamo=False, input_names=[*NAMES], dynamic_axes=axes)
    optimizer.optimize_model(str(folder / "plain.onnx"), opt_level=0).save_model_to_file(str(folder / "fused.onnx"))
    for form in ("plain", "fused"):
        quantization.quantize_dynamic(
            folder / f"{form}.onnx",
            folder / f"{form}-int8.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=sums_can_overflow(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(folder / f"{form}-int8.onnx", options)
        yield f"quantize_dynamic ({form})", lambda arrays, session=session: session.run(None, arrays)[0]


def nncf_by_hand(task, threads, folder):
    import nncf
    import openvino

    nncf.disable_logging()
    converted = openvino.convert_model(task.model, example_input=task.timed[0], input=[[1, -1]] * len(NAMES))
    data = nncf.Dataset(task.calibration, lambda batch: [tensor.numpy() for tensor in batch.values()])
    quantized = nncf.quantize(converted, data, model_type=nncf.ModelType.TRANSFORMER)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = openvino.compile_model(quantized, "CPU", settings).create_infer_request()
    yield "nncf.quantize", lambda arrays: request.infer(list(arrays.values()), share_inputs=True)[0]


TASKS = {"sst2": sst2, "stsb": stsb}
BY_HAND = {"ONNX_INT8_TUNED": onnx_by_hand, "OPENVINO_INT8": nncf_by_hand}


class Contest:
    """One task's sides, each with its metric and a function that times one turn."""

    def __init__(self, name, pool, stack, arguments):
        self.name, self.pool, self.stack, self.arguments = name, pool, stack, arguments
        self.task = TASKS[name](arguments.data, arguments.evaluate)
        self.task.model.eval()
        self.turns, self.metrics, self.rivals = {}, {}, {}

    def say(self, text):
        print(f"{self.name}: {text}", flush=True)

    def add_ours(self, name):
        settings = Settings(
            device="cpu",
            threads=self.arguments.threads,
            dynamic_shapes=True,
            calibration=self.task.calibration,
            metric=self.task.metric,
            max_metric_drop=MAX_DROP,
        )
        experiment, deadline = Experiment(parse(name), settings, self.task.model, self.task.timed), Deadline(7200)
        packed = self.stack.enter_context(experiment.packed(self.pool))
        job = reference_metric.added_to(packed, Bench(self.pool, deadline), self.name)
        worker = self.stack.enter_context(self.pool.worker(job, deadline))
        worker.ask(Side.load)
        facts = worker.ask(Side.convert, self.arguments.tuning_seconds)
        self.metrics[name] = job.reference_metric if name == "EAGER" else METRIC.take([worker])[0].value
        self.limit = job.metric_limit
        worker.ask(Side.warm_up, [], False)

        def turn():
            taken = worker.ask(Side.turn, TURN_SECONDS)
            return taken.samples / taken.seconds

        self.turns[name] = turn
        details = "; ".join([f"converted in {facts.conversion_time:.0f} s", *facts.evidence, *facts.notes])
        self.say(f"{name}: metric {self.metrics[name]:.4f}; {details}")

    def add_by_hand(self, ours):
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        for label, run in BY_HAND[ours](self.task, self.arguments.threads, folder):
            self.rivals.setdefault(ours, []).append(label)
            self.metrics[label] = self.task.metric(lambda run=run, **batch: torch.from_numpy(run(as_arrays(batch))))
            self.turns[label] = self._loop(run)
            self.say(f"{label} by hand: metric {self.metrics[label]:.4f}")

    def _loop(self, run):
        batches = list(map(as_arrays, self.task.timed))

        def turn():
            run(batches[0])
            samples, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                samples += len([run(batch) for batch in batches])
            time.sleep(0.07)  # ONNX Runtime's threads spin that long
            return samples / elapsed

        turn()
        return turn

    def report(self):
        figures = in_turns(self.turns, self.arguments.rounds)
        good = {name for name, value in self.metrics.items() if value >= self.limit}

        def fastest(names):
            return max(names, key=lambda name: median(figures[name]))

        for name in list(figures)[1:]:
            verdict = "" if name in good else ", and misses the quality limit"
            self.say(f"{name} / EAGER: {ratio(figures[name], figures['EAGER'])}{verdict}")
        best = fastest(good & {"EAGER", *self.arguments.conversions})
        speedup = ratio(figures[best], figures["EAGER"])
        self.say(f"BEST within {MAX_DROP} of eager's metric: {best}, {speedup}; the target is {self.task.target}")
        for ours, rivals in self.rivals.items():
            # Where none keeps the quality, ours is held against a faster model than it would have to be.
            rival = fastest(good.intersection(rivals) or rivals)
            misses = "".join(f"; {name} misses the quality limit" for name in (ours, rival) if name not in good)
            self.say(f"BY HAND {ours} / {rival}: {ratio(figures[ours], figures[rival])}; the target is 1.0{misses}")


def as_arrays(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the labelled data")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--conversions", nargs="+", default=list(BY_HAND))
    parser.add_argument("--no-by-hand", action="store_true", help="leave out the hand-written quantisation")
    parser.add_argument("--evaluate", type=int, metavar="ROWS", help="use only so many rows, to try this script out")
    parser.add_argument("--tuning-seconds", type=float, default=TUNING_SECONDS, help="for each conversion")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        if not any(arguments.data.glob(f"{task}-dev.?sv")):
            parser.error(f"{arguments.data} has no file for {task}; --help says where to get it")
    warnings.simplefilter("ignore")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, machine.allowed_cores()[: arguments.threads])  # the same cores for every side
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    print(f"{machine.cpu_name()}, {'without' if sums_can_overflow() else 'with'} VNNI, {arguments.threads} threads")
    with closing(Pool()) as pool:
        for name in arguments.tasks:
            with ExitStack() as stack:
                contest = Contest(name, pool, stack, arguments)
                contest.add_ours("EAGER")
                for conversion in arguments.conversions:
                    try:
                        contest.add_ours(conversion)
                    except AlmaError as error:
                        contest.say(f"{conversion} failed: {error}")
                        continue
                    if conversion in BY_HAND and not arguments.no_by_hand:
                        contest.add_by_hand(conversion)
                contest.report()


if __name__ == "__main__":
    main()
