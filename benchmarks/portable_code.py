"""The speed of AOTInductor's library as we build it, over that of -march=native: python benchmarks/portable_code.py"""

import argparse
import time
from functools import partial

import torch
import torch._inductor
from engine import in_turns, ratio
from torch import nn

from pytest_alma.backends.inductor import ahead_of_time

TURN_SECONDS = 0.1


def compiled(program, options):
    return torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
    )


def calls_per_second(model, batch):
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        model(batch)
        calls += 1
    return calls / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    if not (options := ahead_of_time.portable_options()):
        parser.error("here the library is built with -march=native anyway")
    torch.set_num_threads(1)
    torch.backends.mha.set_fastpath_enabled(False)
    # Narrow, so that inductor's own kernels take much of the time, and the matmuls of MKL little.
    model = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True).eval()
    batch = torch.randn(8, 64, 64)
    with torch.no_grad():
        program = torch.export.export(model, (batch,))
        builds = {"portable": compiled(program, options), "native": compiled(program, {})}
        figures = in_turns({name: partial(calls_per_second, build, batch) for name, build in builds.items()}, rounds)
    print(f"-march={options['cpp.march']} over -march=native: {ratio(figures['portable'], figures['native'])}")


if __name__ == "__main__":
    main()
