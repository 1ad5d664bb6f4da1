"""Steps that spread a model over the ranks."""

from typing import Any

from ...conversions.step import INFERENCE, PYTHON, TRAINING, Backend, Form, Step

_DATA_PARALLEL_MODULES = ("torch._dynamo", "torch.distributed.fsdp")


def _spreading(name: str, module: str, function: str, summary: str, **traits: Any) -> Step:
    return Step(
        name,
        Backend(f"distributed.{module}", function),
        summary,
        devices=("cpu", "cuda"),
        accepts=PYTHON,
        produces=Form.MODULE,
        **{"scenarios": INFERENCE | TRAINING, **traits},
    )


STEPS = (
    _spreading(
        "DDP",
        "data_parallel",
        "replicate",
        "`DistributedDataParallel`: a copy of the model and a batch for each rank",
        spreads="data",
        options={"find_unused_parameters": None},
        preload=_DATA_PARALLEL_MODULES,
    ),
    _spreading(
        "FSDP",
        "data_parallel",
        "shard",
        "`fully_shard`: a share of the weights and a batch for each rank",
        spreads="data",
        preload=_DATA_PARALLEL_MODULES,
    ),
    _spreading(
        "TENSOR_PARALLEL",
        "tensor_parallel",
        "split",
        "linear layers split over the ranks, with DTensor",
        spreads="model",
        options={"plan": None},
        preload=("torch._dynamo", "torch.distributed.tensor.parallel"),
    ),
    _spreading(
        "PIPELINE",
        "pipeline",
        "split",
        "`torch.distributed.pipelining`: a run of layers for each rank",
        spreads="model",
        options={"microbatches": None},
        fixes_shapes=True,
        scenarios=INFERENCE,
        preload=("torch._dynamo", "torch.distributed.pipelining"),
    ),
)
