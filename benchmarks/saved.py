"""A saved model's throughput over that of the worker which reported it: python benchmarks/saved.py [--help]

The worker writes its build to a folder. Two fresh processes, without the workers' allocator settings or pinning, run
that folder in a plain loop: one through `pytest_alma.load`, and one with the recommendation's lines. All three take
turns. Each process has a speed of its own, so that is repeated with fresh ones.
"""

import argparse
import multiprocessing
import time
import warnings
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import psutil
import torch
from engine import in_turns, ratio

import pytest_alma
from pytest_alma.conversions.selectors import parse
from pytest_alma.probes.files import MODEL_FILES
from pytest_alma.processes.deadline import Deadline
from pytest_alma.processes.pool import Pool
from pytest_alma.saved import manifest, snippets
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings
from pytest_alma.worker.protocol import Side

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT = "It starts slowly, and by the last act I was holding my breath. "
CONVERSIONS = ("ONNX_CPU", "ONNX_INT8_TUNED", "OPENVINO", "OPENVINO_INT8", "JIT_TRACE", "EXPORT+AOT_INDUCTOR")
TURN_SECONDS = 0.1


def through_load(folder, arrays):
    model = pytest_alma.load(folder, threads=manifest.read(folder).threads)
    return [partial(model, **{name: torch.from_numpy(array) for name, array in one.items()}) for one in arrays]


def through_snippet(folder, arrays):
    stored = manifest.read(folder)
    takes_arrays = stored.format in ("onnx", "openvino", "tvm")
    batches = [{name: x if takes_arrays else torch.from_numpy(x) for name, x in one.items()} for one in arrays]
    scope = dict(batches[0])
    lines = snippets.snippet(folder, stored).splitlines()
    exec("\n".join(lines), scope)
    call = [line for line in lines if line.startswith(("assert", "with", "    outputs", "outputs"))]
    return [partial(exec, compile("\n".join(call), "snippet", "exec"), scope | batch) for batch in batches]


WAYS = {"load": through_load, "snippet": through_snippet}


def serve(connection, way, folder, arrays):
    warnings.simplefilter("ignore")
    each = WAYS[way](folder, arrays)
    while seconds := connection.recv():
        each[-1]()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            for call in each:
                call()
            calls += len(each)
        connection.send(calls / elapsed)


@contextmanager
def fresh_process(way, folder, arrays):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, way, folder, arrays))
    process.start()
    theirs.close()
    handle = psutil.Process(process.pid)

    def turn(seconds=TURN_SECONDS):
        handle.resume()
        ours.send(seconds)
        throughput = ours.recv()
        handle.suspend()  # as a worker is, since idle threads spin
        return throughput

    try:
        turn(0.5)
        yield turn
    finally:
        process.kill()
        process.join()


def contest(pool, job, arrays, rounds):
    with ExitStack() as stack:
        worker = stack.enter_context(pool.worker(job, Deadline(job.settings.timeout)))
        worker.ask(Side.load)
        worker.ask(Side.convert, job.settings.timeout)
        worker.ask(Side.warm_up, [], hurried=False)
        draft = MODEL_FILES.take([worker])[0]
        if draft.folder is None:
            raise SystemExit(draft.reason)

        def reported():
            taken = worker.ask(Side.turn, TURN_SECONDS)
            return taken.samples / taken.seconds

        loaded = {way: stack.enter_context(fresh_process(way, draft.folder, arrays)) for way in WAYS}
        return in_turns({"load": loaded["load"], "reported": reported, "snippet": loaded["snippet"]}, rounds)


def main():
    import transformers  # not in the fresh processes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversions", nargs="+", default=CONVERSIONS)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--processes", type=int, default=3, help="how often all three sides start afresh")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(TEXT * 40, truncation=True, max_length=arguments.tokens, return_tensors="pt")
    batch = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    # The second length makes the file dynamic, so that its domain has conditions to check.
    batches = [batch, {name: tensor[:, :-1].clone() for name, tensor in batch.items()}]
    arrays = [{name: tensor.numpy() for name, tensor in one.items()} for one in batches]
    settings = Settings(device="cpu", threads=arguments.threads, dynamic_shapes=True, timeout=3600)
    with closing(Pool()) as pool:
        for name in arguments.conversions:
            with Experiment(parse(name), settings, model, batches).packed(pool) as packed:
                job = replace(packed, saves=True)
                runs = [contest(pool, job, arrays, arguments.rounds) for _ in range(arguments.processes)]
            figures = {side: [figure for run in runs for figure in run[side]] for side in runs[0]}
            for way in WAYS:
                print(f"{name}: {way} / reported: {ratio(figures[way], figures['reported'])}", flush=True)


if __name__ == "__main__":
    main()
