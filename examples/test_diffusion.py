"""A diffusion pipeline, from noise to images. It is small and has random weights, so it needs no download."""

import numpy as np
import pytest
import torch

import pytest_alma

diffusers = pytest.importorskip("diffusers", reason='pip install "pytest-alma[examples]"')


def painter():
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    decoder = diffusers.VQModel(block_out_channels=(32,), latent_channels=3)
    return diffusers.LDMPipeline(decoder, unet, diffusers.DDIMScheduler())


def painted(pipeline):
    images = pipeline(batch_size=3, num_inference_steps=7, generator=torch.Generator().manual_seed(1)).images
    return np.stack(images).astype(float)


@pytest.mark.conversions("EAGER", "ONNX_CPU", "OPENVINO")
def test_diffusion(alma):
    result = alma(painter(), num_inference_steps=4, generator=torch.Generator().manual_seed(0))
    if result.artifact:  # with --alma-save, the loaded pipeline takes other steps, batch sizes and seeds
        difference = painted(pytest_alma.load(result.artifact, painter())) - painted(painter())
        assert abs(difference).mean() < 1
