"""Reported training throughput on two DDP ranks against a hand-written torchrun script: python benchmarks/ranks.py

The script, ranks_by_hand.py, takes a turn in each round of the product's own measurement.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import torch
import transformers
from engine import measure_beside, throughput

from pytest_alma.processes import environment
from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.worker.observations import Turn

RANKS, BATCHES = 2, 4


def cnn():
    nn, layers = torch.nn, []
    for given, made in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return model, [[torch.randn(16, 3, 32, 32), torch.randint(10, (16,))] for _ in range(BATCHES)]


def minilm():
    model = transformers.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, [[torch.randint(1000, 20000, (8, 32)), torch.randint(2, (8,))] for _ in range(BATCHES)]


def loss(model, batch):
    output = model(batch[0])
    return torch.nn.functional.cross_entropy(getattr(output, "logits", output), batch[1])


@contextmanager
def by_hand(model, batches, *, same_allocator):
    """A function that has the script make some steps."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = environment.for_fork_server(os.environ) if same_allocator else os.environ
    with tempfile.TemporaryDirectory() as folder:
        torch.save((model, batches), f"{folder}/task.pt")
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        with subprocess.Popen(
            [*launch, str(Path(__file__).with_name("ranks_by_hand.py")), f"{folder}/task.pt"],
            env={**variables, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as script:

            def turn(steps):
                print(steps, file=script.stdin, flush=True)
                latencies = json.loads(script.stdout.readline())
                return Turn(steps * RANKS * len(batches[0][1]), sum(latencies), latencies)

            yield turn


def compared(pool, model, batches, script, max_time):
    """The result, and the script's samples over its seconds in the same rounds."""
    steps = max(2, round(0.2 / median(script(4).latencies)))
    settings = {"scenario": "training", "threads": 1, "processes": RANKS, "max_time": max_time, "check": False}
    result, theirs = measure_beside(lambda: script(steps), pool, "DDP", Trainee(model, loss, None), batches, **settings)
    return result, throughput(theirs), len(theirs)


MODELS = {model.__name__: model for model in (cnn, minilm)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-time", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--default-allocator", action="store_true", help="without the workers' malloc settings")
    arguments = parser.parse_args()
    with closing(Pool()) as pool:
        for name in arguments.models:
            torch.manual_seed(0)
            model, batches = MODELS[name]()
            with by_hand(model, batches, same_allocator=not arguments.default_allocator) as script:
                for _ in range(arguments.repeats):
                    result, theirs, count = compared(pool, model, batches, script, arguments.max_time)
                    print(
                        f"{name}: reported {result.throughput:.1f} / by hand {theirs:.1f} samples/s ="
                        f" {result.throughput / theirs:.3f} in {count} rounds; scaling efficiency"
                        f" {result.scaling_efficiency:.2f}, communication {result.communication_share:.2f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
