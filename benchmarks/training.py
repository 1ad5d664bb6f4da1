"""Reported training throughput against a hand-written loop: python benchmarks/training.py [cnn] [minilm]"""

import copy
import os
import sys
import time
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from statistics import median

import torch
from engine import in_turns, measure, ratio
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma.jobs.objective import Trainee
from pytest_alma.processes.pool import Pool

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


def by_hand(original, batches, loss, seconds):
    model = copy.deepcopy(original).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    loader = cycle(batches)
    for batch in islice(loader, 3):
        step(batch)
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step(next(loader))
        steps += 1
    return steps * ROWS / elapsed


def compare(pool, build, seconds, rounds):
    model, batches, loss = build()
    settings = {"scenario": "training", "threads": 1, "max_time": seconds, "check": False}
    sides = {
        "ours": lambda: measure(pool, "EAGER", Trainee(model, loss, None), batches, **settings).throughput,
        "loop": partial(by_hand, model, batches, loss, seconds),
    }
    figures = in_turns(sides, rounds)
    step = 1000 * ROWS / median(figures["loop"])
    print(f"{build.__name__}, {step:.1f} ms a step, reported / loop:", ratio(*figures.values()), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # both on the same core
    cases = {"cnn": (cnn, 0.3, 50), "minilm": (minilm, 1.5, 16)}
    with closing(Pool()) as shared:
        for chosen in sys.argv[1:] or cases:
            compare(shared, *cases[chosen])
