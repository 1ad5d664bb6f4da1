"""How often an error names the module in which a fault was planted: python benchmarks/faults.py [--quick]

Each case wraps one layer of a pretrained model, at a place drawn by its seed. The wrapper leaves the model's outputs as
they were, and the conversion cannot take it. With --quick, advice is tried only where the name depends on it,
which is for outliers.
"""

import json
import random
import sys
import time
from contextlib import closing, nullcontext
from itertools import cycle, product
from unittest.mock import patch

import torch
import transformers
from torch import nn

from pytest_alma import ConversionError, OutputMismatch, lazyload
from pytest_alma.conversions.selectors import parse
from pytest_alma.jobs.calls import Call
from pytest_alma.session import advice
from pytest_alma.session.experiment import Experiment
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings

CASES = 20
MODELS = {
    "BERT": "google-bert/bert-base-uncased",
    "ResNet-50": "microsoft/resnet-50",
    "ViT": "google/vit-base-patch16-224",
}
TEXTS = ["The committee met on Tuesday to discuss the budget.", "Rain is expected over the hills by the evening."]


class Planted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer


class Overflow(Planted):
    def forward(self, x):
        return self.layer(x) * 1e3 * 1e3 / 1e6


class Outlier(Planted):
    """One input feature is made far smaller, and its weights larger by as much. The layer that has them is at fault."""

    def __init__(self, layer):
        super().__init__(layer)
        scale = torch.ones(layer.weight.shape[1:2] + (1,) * (layer.weight.ndim - 2))
        scale[0] = 1e-4
        self.register_buffer("scale", scale)
        layer.weight.data /= scale

    def forward(self, x):
        return self.layer(x * self.scale)


class Operator(Planted):
    def forward(self, x):
        y = self.layer(x)
        return torch.minimum(y, y.cummax(-1).values)


class Branch(Planted):
    def forward(self, x):
        y = self.layer(x)
        return y / 2 if y.abs().max() > 1e9 else y


CONVERSIONS = {Overflow: "FP16+EAGER", Outlier: "OPTIMUM_QUANTO_WI8", Operator: "ONNX_CPU", Branch: "EXPORT+EAGER"}


def planted(name, fault, place):
    model = transformers.AutoModel.from_pretrained(
        MODELS[name], **({"add_pooling_layer": False} if name == "ViT" else {})
    )
    if place:
        model.set_submodule(place, fault(model.get_submodule(place)))
    return model


def call_for(name):
    if name == "BERT":
        return Call((), dict(transformers.AutoTokenizer.from_pretrained(MODELS[name])(TEXTS[:1], return_tensors="pt")))
    coarse = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(coarse, size=64, mode="bicubic")
    return Call((images,), {"interpolate_pos_encoding": True} if name == "ViT" else {})


def places_in(name):
    modules = planted(name, None, None).named_modules()
    return [path for path, module in modules if isinstance(module, nn.Linear | nn.Conv2d) and "patch" not in path]


def error_of(session, name, fault, place):
    model, conversion = lazyload(planted, name, fault, place), parse(CONVERSIONS[fault])
    is_quick = "--quick" in sys.argv and fault is not Outlier
    with patch.object(advice._Adviser, "_tried", return_value=advice._NO_TIME) if is_quick else nullcontext():
        error = session.run(Experiment(conversion, Settings(device="cpu", threads=1), model, [call_for(name)])).error
    if error and not isinstance(error, ConversionError | OutputMismatch):
        raise error
    return error


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    kinds = cycle(product(MODELS, CONVERSIONS))
    cases = zip(range(CASES), kinds, strict=False)
    places, right, advised = {name: places_in(name) for name in MODELS}, 0, 0
    with closing(Session(timed=False)) as session:
        for seed, (name, fault) in cases:
            # A fault that the conversion survives has no error to judge, so another place is drawn.
            for place in random.Random(seed).sample(places[name], len(places[name])):
                start = time.perf_counter()
                if error := error_of(session, name, fault, place):
                    break
                print(f"{seed}: {name} survives {fault.__name__} in {place}", flush=True)
            module = f"{place}.layer" if fault is Outlier else place
            is_right = str(error).startswith(f"{module} (")
            right += is_right
            advised += str(error).endswith(f"set keep={json.dumps([module])}")
            verdict = "right" if is_right else "WRONG"
            print(f"{seed}: {name}, {fault.__name__} in {module}: {verdict}, {time.perf_counter() - start:.0f} s")
            print(f"    {error}", flush=True)
    print(f"the right module in {right} of {CASES}; keeping just that one was tried and passed in {advised}")
