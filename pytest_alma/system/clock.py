"""The clock behind every deadline and every wall-clock figure."""

import time
from functools import partial

# The partial hides the real function from freezegun, which swaps every module attribute that is one.
now = partial(time.perf_counter)
cpu_time = partial(time.process_time)
sleep = partial(time.sleep)
