"""A plain DDP loop for torchrun, which ranks.py starts. Each line of input asks for that many timed steps."""

import json
import sys
import time
from itertools import cycle

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model, batches = torch.load(sys.argv[1], weights_only=False)
model = torch.nn.parallel.DistributedDataParallel(model.train())
optimizer = torch.optim.AdamW(model.parameters())
own_batches = cycle(batches[rank:] + batches[:rank])


def step():
    start = time.perf_counter()
    inputs, labels = next(own_batches)
    output = model(inputs)
    torch.nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


while True:
    wanted = torch.tensor(int(sys.stdin.readline() or 0) if rank == 0 else 0)
    dist.broadcast(wanted, 0)
    if not wanted:
        break
    step()  # other processes have had the caches
    latencies = [step() for _ in range(wanted)]
    dist.barrier()
    if rank == 0:
        print(json.dumps(latencies), flush=True)
dist.destroy_process_group()
