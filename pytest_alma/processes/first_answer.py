"""A fresh interpreter that does what a short-lived program would: load a saved model, and call it once."""

from __future__ import annotations

import os
import pickle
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
    take_on(job, dict(os.environ))

    import torch

    from ..saved.loading import load

    original = None
    if needs_original:
        from ..worker import loading, models

        original = models.unwrapped(loading.fresh_model(job, torch.device("cpu")))
    args, kwargs = torch.load(Path(scratch, "call.pt"), weights_only=False)
    model = load(folder, original)
    with torch.no_grad():
        if job.spec.generates:
            model.generate(kwargs["input_ids"], attention_mask=kwargs["attention_mask"], max_new_tokens=1)
        else:
            model(*args, **kwargs)
    os.write(report, b".")
    os._exit(0)
