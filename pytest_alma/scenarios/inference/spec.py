"""`alma` and `alma.run`."""

from ..spec import Spec


class _Inference(Spec):
    name = "inference"
    converts_parts = True


INFERENCE = _Inference()
