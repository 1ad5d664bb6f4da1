"""How far right conversions' gradients are from eager's, on trained models: python benchmarks/training_check.py"""

from contextlib import closing

import torch
import transformers
from engine import measure
from training import minilm

from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.training.objective import Trainee


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = (torch.nn.functional.interpolate(coarse, size=96, mode="bicubic") for coarse in torch.randn(2, 8, 3, 8, 8))
    return model, [{"pixel_values": batch, "labels": torch.arange(8)} for batch in images], None


CASES = {minilm: ("ACTIVATION_CHECKPOINTING", "AUTOCAST_BF16"), resnet50: ("CHANNELS_LAST",)}

if __name__ == "__main__":
    with closing(Pool()) as pool:
        for build, conversions in CASES.items():
            torch.manual_seed(0)
            model, batches, loss = build()
            for name in conversions:
                result = measure(pool, name, Trainee(model, loss, None), batches, scenario="training", max_time=1)
                print(f"{build.__name__}, {name}: error {result.output_error:.2g}", *result.notes, sep="\n  ")
