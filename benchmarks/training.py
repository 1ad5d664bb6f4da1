"""Reported training throughput against a hand-written loop: python benchmarks/training.py [cnn] [minilm]

The loop takes a turn in each round of the product's own measurement.
"""

import copy
import os
import sys
import time
from contextlib import closing
from itertools import cycle
from statistics import median

import torch
from engine import measure_beside, ratio, restart_with_the_workers_allocator, throughput
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.worker.observations import Turn

ROWS = 8


def cnn():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    model = nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 8 * 8, 10))
    batches = [(torch.randn(ROWS, 3, 32, 32), torch.randint(10, (ROWS,))) for _ in range(4)]
    return model, batches, lambda model, batch: cross_entropy(model(batch[0]), batch[1])


def minilm():
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    batches = [{"input_ids": ids, "labels": torch.arange(ROWS) % 2} for ids in torch.randint(30000, (4, ROWS, 32))]
    return model, batches, lambda model, batch: model(**batch).loss


def by_hand(original, batches, loss, lead_in):
    """A function that trains for a fifth of a second, or for one step."""
    model = copy.deepcopy(original).train()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = cycle(batches)

    def step():
        loss(model, next(loader)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def turn():
        for _ in range(lead_in):  # the other side has had the caches, which a real loop keeps
            step()
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.2:
            step()
            steps += 1
        return Turn(steps * ROWS, elapsed, [elapsed / steps])

    turn()
    turn()
    return turn


def compare(pool, build, max_time, runs, lead_in):
    model, batches, loss = build()
    settings = {"scenario": "training", "threads": 1, "max_time": max_time, "check": False}
    ours, theirs = [], []
    for _ in range(runs):
        loop = by_hand(model, batches, loss, lead_in)
        result, turns = measure_beside(loop, pool, "EAGER", Trainee(model, loss, None), batches, **settings)
        ours.append(result.throughput)
        theirs.append(throughput(turns))
    step = 1000 * ROWS / median(theirs)
    print(f"{build.__name__}, {step:.1f} ms a step, reported / loop:", ratio(ours, theirs), flush=True)


if __name__ == "__main__":
    restart_with_the_workers_allocator()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # both on the same core
    cases = {"cnn": (cnn, 5, 9, 3), "minilm": (minilm, 45, 5, 0)}
    with closing(Pool()) as shared:
        for chosen in sys.argv[1:] or cases:
            compare(shared, *cases[chosen])
