"""A fresh interpreter that does what a short-lived program would: load a saved model, and call it once."""

from __future__ import annotations

import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from .serving import take_on


def main(scratch: str) -> NoReturn:
    """Writes to its output once it has the answer. Whatever the model prints goes to the log."""
    report = os.dup(1)
    os.dup2(2, 1)
    job, folder, needs_original, cores = pickle.loads(Path(scratch, "request").read_bytes())
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # it was started by a thread that is pinned to one
    # The gate's confinement came with the worker's environment, and must not be set up twice.
    take_on(replace(job, origin=replace(job.origin, prepare=None)), dict(os.environ))

    import torch

    from ..saved.loading import load
    from ..system import torch_state

    # That also chooses the item's GPU, since another worker may be timing on the first. Not yet run on a GPU.
    with torch_state.applied(job.origin.torch_settings, job.device), torch.no_grad():
        original = None
        if needs_original:
            from ..worker import loading, models

            loading.take_on_the_tests_state(job)
            original = models.unwrapped(loading.fresh_model(job, torch.device("cpu")))
        args, kwargs = torch.load(Path(scratch, "call.pt"), weights_only=False)
        model = load(folder, original)
        if job.spec.generates:
            model.generate(kwargs["input_ids"], attention_mask=kwargs["attention_mask"], max_new_tokens=1)
        else:
            model(*args, **kwargs)
        os.write(report, b".")
        os._exit(0)
