"""Latency under arriving requests: python benchmarks/arrivals.py [theory] [loadgen] [loadgen_constant]

The last two need `pip install mlcommons-loadgen`.
"""

import queue
import re
import sys
import tempfile
import threading
import time
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import torch
from engine import in_turns, measure, ratio
from torch import nn

from pytest_alma.processes.pool import Pool

SECONDS = 4
CALL = 0.002


def constant(x):
    end = time.perf_counter() + CALL
    while time.perf_counter() < end:
        pass
    return x


def theory(pool, rounds=3):
    def mean_latency(load):
        rate = load / CALL
        return measure(
            pool, "EAGER", constant, [torch.ones(1)], threads=1, request_rate=rate, max_time=SECONDS
        ).latency.mean

    figures = in_turns({load: partial(mean_latency, load) for load in (0.3, 0.5, 0.7, 0.8)}, rounds)
    for load, means in figures.items():
        expected = CALL * (1 + load / (2 * (1 - load)))
        print(f"load {load}, mean latency / M/D/1's:", ratio(means, [expected] * rounds))


def loadgens_p99(call, rate, seed):
    """Its server scenario, with the queue and the serving thread that its reference programs have."""
    import mlperf_loadgen as lg

    waiting = queue.SimpleQueue()

    def serve():
        with torch.no_grad():
            while (sample := waiting.get()) is not None:
                call()
                lg.QuerySamplesComplete([lg.QuerySampleResponse(sample, 0, 0)])

    settings = lg.TestSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, 10**10
    settings.min_duration_ms, settings.min_query_count, settings.schedule_rng_seed = round(1000 * SECONDS), 1, seed
    system = lg.ConstructSUT(lambda samples: [waiting.put(sample.id) for sample in samples] and None, lambda: None)
    library = lg.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    server = threading.Thread(target=serve)
    server.start()
    with tempfile.TemporaryDirectory() as folder:
        log = lg.LogSettings()
        log.log_output.outdir, log.log_output.copy_summary_to_stdout, log.enable_trace = folder, False, False
        lg.StartTestWithLogSettings(system, library, settings, log)
        summary = Path(folder, "mlperf_log_summary.txt").read_text()
    waiting.put(None)
    server.join()
    lg.DestroyQSL(library)
    lg.DestroySUT(system)
    return int(re.search(r"99\.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e9


def beside_loadgen(pool, model, x, rate, rounds):
    seeds = count(1)
    for _ in range(50):
        model(x)
    sides = {
        "ours": lambda: measure(pool, "EAGER", model, [x], threads=1, request_rate=rate, max_time=SECONDS).latency.p99,
        "theirs": lambda: loadgens_p99(partial(model, x), rate, next(seeds)),
    }
    figures = in_turns(sides, rounds)
    for name, found in figures.items():
        print(f"p99 in ms, {name}:", *(f"{1000 * one:.1f}" for one in found))
    print(
        f"{rate} requests/s, LoadGen's p99 {1000 * median(figures['theirs']):.1f} ms, ours / LoadGen's:",
        ratio(*figures.values()),
    )


def loadgen(pool, rounds=12):
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).eval().requires_grad_(False)
    x = torch.randn(200, 512)
    capacity = measure(pool, "EAGER", model, [x], threads=1, max_time=1).throughput / len(x)
    beside_loadgen(pool, model, x, round(0.4 * capacity), rounds)


def loadgen_constant(pool, rounds=10):
    """The machine's speed does not change this call's length, so what is left is the two harnesses."""
    beside_loadgen(pool, constant, torch.ones(1), round(0.5 / CALL), rounds)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (theory, loadgen, loadgen_constant)}
    with closing(Pool()) as shared:
        for chosen in sys.argv[1:] or parts:
            parts[chosen](shared)
