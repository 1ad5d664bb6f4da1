"""Compare the outputs of two commits whose weights are random."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from ...jobs.job import Job
from ...worker.protocol import Side
from ..outputs.examples import DRIFT, Drift, drift, weight_samples
from ..reruns import Reruns


def with_borrowed_weights(candidate: Job, reference: Job, reruns: Reruns) -> Drift | None:
    """The ref borrows the weights that a second run of it draws anew. None if there are none."""
    pool, deadline = reruns.bench.pool, reruns.bench.deadline
    deadline.phase = DRIFT.phase
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(pool.worker(job, deadline)) for job in (candidate, reference))
        for answer in [worker.start(Side.load) for worker in (ours, theirs)]:
            answer()
        samples = theirs.run(weight_samples)
        if list(samples.values()) == list(ours.run(weight_samples).values()):
            return None
        again = reruns.weight_samples()
        if all(again.get(name, one) == one for name, one in samples.items()):
            return None
        samples = {name: replace(one, again=again.get(name, one).values) for name, one in samples.items()}
        return drift(ours, theirs, samples)
