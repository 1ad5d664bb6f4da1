"""The proof that the ranks work together."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from ...errors import ConversionError
from ...results import units
from ...worker.context import Context
from ...worker.ranks import collectives
from ..shared import evidence


def count_collectives(context: Context, step: str, needed: Collection[str] = ()) -> None:
    """With several ranks, a call must make one of the `needed` kinds of collective, if any is named."""

    def verify(call_model: Callable[[], Any]) -> str:
        with ExitStack() as as_timed:
            for guard in context.guards:
                as_timed.enter_context(guard())
            found = collectives.counted(evidence.events_in(call_model))
        count = dist.get_world_size()
        if needed and count > 1 and not any(found[kind] for kind in needed):
            raise ConversionError(f"{step} made no {' or '.join(needed)}, so the ranks did not work together")
        text = f"{units.counted(found.total(), 'collective')} per call over {dist.get_backend()}"
        kinds = ", ".join(f"{number} {kind}" for kind, number in sorted(found.items()))
        return f"{text} on {units.counted(count, 'rank')}" + (f" ({kinds})" if kinds else "")

    context.verify(verify)
