"""What the scripts here share: the engine without pytest, and ratios taken side by side."""

import os
import subprocess
import sys
import time
from statistics import median, quantiles
from unittest.mock import patch

from pytest_alma.conversions.selectors import parse
from pytest_alma.measure import measuring, rounds
from pytest_alma.processes import environment
from pytest_alma.session.experiment import Experiment
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings


def measure(pool, name, model, batches, *, scenario="inference", **settings):
    experiment = Experiment(parse(name), Settings(device="cpu", **settings), model, batches, scenario)
    return Session(pool=pool).benchmark(experiment)


def measure_beside(their_turn, *arguments, **settings):
    """The result, and the turns of hand-written code that took one in each round of the same measurement."""
    theirs = []

    def with_theirs(sides, until, _foreign_seconds, **options):
        *ours, theirs[:] = rounds.take_rounds([*sides, their_turn], until, **options)
        return ours

    with patch.object(measuring, "take_rounds", with_theirs):
        return measure(*arguments, **settings), theirs


def throughput(taken):
    return sum(turn.samples for turn in taken) / sum(turn.seconds for turn in taken)


def restart_with_the_workers_allocator():
    """For the hand-written side. The settings are read when a process starts."""
    if (variables := environment.for_fork_server(os.environ)) != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, variables)


def in_turns(sides, repeats):
    """Each side's figures from `repeats` rounds, in an order that reverses every round."""
    figures = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in list(sides)[:: -1 if repeat % 2 else 1]:
            figures[name].append(sides[name]())
    return figures


def ratio(ours, theirs):
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    low, _, high = quantiles(ratios, n=4)
    return f"{median(ratios):.3f} (quartiles {low:.3f} to {high:.3f}, {len(ratios)} rounds)"


def python_seconds(*arguments, **options):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start
