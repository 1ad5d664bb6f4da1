"""How far right gradients are from eager's, and how small a fault fails: python benchmarks/training_check.py"""

from contextlib import closing

import torch
import transformers
from engine import measure
from training import minilm

from pytest_alma import OutputMismatch, register_step
from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.training.objective import Trainee


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = (torch.nn.functional.interpolate(coarse, size=96, mode="bicubic") for coarse in torch.randn(2, 8, 3, 8, 8))
    return model, [{"pixel_values": batch, "labels": torch.arange(8)} for batch in images], None


def steeper(model, context):
    """The values stay the same, and the gradient that passes through one convolution is 1% too large."""
    layer = model.get_submodule("resnet.encoder.stages.2.layers.1.layer.1.convolution")
    layer.register_forward_hook(lambda _, __, y: y + 0.01 * (y - y.detach()))
    return model


CASES = {minilm: ("ACTIVATION_CHECKPOINTING", "AUTOCAST_BF16"), resnet50: ("CHANNELS_LAST", "STEEPER+CHANNELS_LAST")}

if __name__ == "__main__":
    register_step("STEEPER", steeper)
    with closing(Pool()) as pool:
        for build, conversions in CASES.items():
            torch.manual_seed(0)
            model, batches, loss = build()
            for name in conversions:
                try:
                    result = measure(pool, name, Trainee(model, loss, None), batches, scenario="training", max_time=1)
                    print(f"{build.__name__}, {name}: error {result.output_error:.2g}", *result.notes, sep="\n  ")
                except OutputMismatch as error:
                    print(f"{build.__name__}, {name}: fails, {error}")
