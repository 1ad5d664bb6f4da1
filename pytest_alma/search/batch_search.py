"""Find the batch size with the best throughput within the latency and memory limits."""

from __future__ import annotations

from collections.abc import Callable

import psutil

from ..errors import ConversionError, Unavailable, UsageError, ran_out_of_memory
from ..results import Result
from ..session import limits
from ..settings import Settings

LARGEST = 2**16
# A larger batch costs latency and memory, so it has to gain more than noise does.
_GAIN = 1.04
_PATIENCE = 2


def search(probe: Callable[[int], Result], settings: Settings, *, trains: bool = False) -> tuple[int, str]:
    """Double the size until it stops paying. Returns the best size and what ended the search."""
    return _search_from(1, probe, settings, trains)


def _search_from(least: int, probe: Callable[[int], Result], settings: Settings, trains: bool) -> tuple[int, str]:
    best_size, best_throughput = least, 0.0
    fruitless: dict[int, float] = {}
    size, earlier_memory = least, 0
    while size <= LARGEST:
        try:
            result = probe(size)
        except (ConversionError, UsageError) as error:
            if trains and size == 1 and not ran_out_of_memory(error):
                # In train mode, batch norm refuses a single sample. Any other fault shows again.
                return _search_from(2, probe, settings, trains)
            if size == least or not ran_out_of_memory(error):
                raise
            return best_size, f"{size} ran out of memory"
        except Unavailable as refusal:
            if size == least:
                raise
            return best_size, str(refusal)
        if misses := limits.budget_misses(result, settings):
            return best_size, f"at {size}, {misses[0]}"
        throughput = result.throughput or 0.0
        if throughput > best_throughput * _GAIN:
            best_size, best_throughput, fruitless = size, throughput, {}
        else:
            fruitless[size] = throughput
        if len(fruitless) == _PATIENCE:
            # A slow spell of the machine looks just like a plateau, so the two best meet again, back to back.
            rival = max(fruitless, key=fruitless.__getitem__)
            defended, challenged = (_throughput_again(probe, one) for one in (best_size, rival))
            if challenged <= defended * _GAIN:
                return best_size, f"sizes up to {size} were no faster"
            best_size, best_throughput = rival, challenged
            fruitless = {larger: rate for larger, rate in fruitless.items() if larger > rival}
        memory = result.peak_memory or 0
        # The system's answer to a full host is to kill any process, so stop short. Each side needs it.
        copies = 2 if settings.processes == 1 else settings.processes + 2
        if copies * (memory + 2 * max(0, memory - earlier_memory)) > psutil.virtual_memory().available:
            return best_size, f"{2 * size} would not fit into memory"
        size, earlier_memory = 2 * size, memory
    return best_size, f"the search ends at {LARGEST}"


def _throughput_again(probe: Callable[[int], Result], size: int) -> float:
    """Zero if the size no longer fits, as on a GPU that others use too."""
    try:
        return probe(size).throughput or 0.0
    except ConversionError as error:
        if not ran_out_of_memory(error):
            raise
        return 0.0
