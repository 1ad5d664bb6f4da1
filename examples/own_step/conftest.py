import torch

from pytest_alma import register_step


@register_step("FOLD_BATCH_NORM")
def fold_batch_norm(model, context):
    """Fold each batch norm into the convolution before it."""
    from torch.fx.experimental.optimization import fuse

    fused = fuse(model)
    context.note(f"{sum(isinstance(m, torch.nn.BatchNorm2d) for m in fused.modules())} batch norms are left")
    return fused


register_step("ONNX_OPSET_17", base="ONNX_CPU", options={"opset_version": 17})
