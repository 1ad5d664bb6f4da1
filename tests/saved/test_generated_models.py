"""Generated models in every format, on inputs that were not measured: no wrong answer, and no needless refusal."""

import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import pytest_alma

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]


def repeated(hidden, times):
    for _ in range(times):
        hidden = hidden.tanh() + 0.1
    return hidden


def halved(hidden, limit):
    while hidden.abs().max() > limit:
        hidden = hidden / 2
    return hidden


# Each takes [batch, length, 8] and a number from 18 to 70, which is beyond the measured lengths.
PLAIN = {
    "softmax": lambda h, k: h.softmax(1) * 3,
    "attention": lambda h, k: (h @ h.transpose(1, 2) / 8).softmax(-1) @ h,
    "centre": lambda h, k: h - h.mean(1, keepdim=True) / 2,
    "reshape": lambda h, k: h.reshape(h.shape[0], -1, 2, 4).flip(2).reshape(h.shape),
    "scale": lambda h, k: h + h.sum(1, keepdim=True) / h.shape[1],
    "positions": lambda h, k: h + torch.arange(h.shape[1])[:, None] / k,
    "pad": lambda h, k: functional.pad(h, (0, 0, 1, 2)),
    "pool": lambda h, k: functional.max_pool1d(h.transpose(1, 2), 3, 2, 1).transpose(1, 2),
    "where": lambda h, k: torch.where(h.abs().max() > k, h / k, h),
}
ON_SIZES = {
    "long": lambda h, k: h[:, ::2] if h.shape[1] > k else h,
    "far": lambda h, k: -h if h.shape[1] > 4 * k else h,
    "short": lambda h, k: h + 1 if h.shape[1] < 4 else h,
    "single": lambda h, k: h * 2 if h.shape[0] == 1 else h,
    "single and long": lambda h, k: h * 2 if h.shape[0] == 1 and h.shape[1] > k else h,
    "multiple": lambda h, k: h + 1 if h.shape[1] % k == 0 else h,
    "elements": lambda h, k: h / 2 if h.numel() > 40 * k else h,
    "loop": lambda h, k: repeated(h, 1 + h.shape[1] // k),
    "pad to": lambda h, k: functional.pad(h, (0, 0, 0, max(0, k - h.shape[1]))),
    "pad to a multiple": lambda h, k: functional.pad(h, (0, 0, 0, -h.shape[1] % k)),
    "head": lambda h, k: h[:, :k],
    "tail": lambda h, k: h[:, -min(k, h.shape[1]) :],
    "pieces": lambda h, k: torch.cat([piece.softmax(1) for piece in h.split(k, 1)], 1),
}
ON_VALUES = {
    "loud": lambda h, k: h / h.abs().max() if h.abs().max() > k else h,
    "loud item": lambda h, k: -h if h.abs().max().item() > k else h,
    "halving": halved,
    "cut": lambda h, k: h[:, int(h.abs().max() > k) :],
    "count": lambda h, k: h + len(h[h > k]),
}
OPERATIONS = PLAIN | ON_SIZES | ON_VALUES
MEASURED = [(2, 6), (3, 11), (2, 17)]


class Generated(nn.Module):
    def __init__(self, steps):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.steps = nn.Linear(8, 8), nn.Linear(8, 4), steps

    def forward(self, x):
        hidden = self.first(x)
        for name, number in self.steps:
            hidden = OPERATIONS[name](hidden, number)
        return self.last(hidden).mean(1)


def generated(seed):
    """Every third has no decision, and the others one or two."""
    chance = random.Random(seed)
    pools = [[PLAIN] * 3, [PLAIN, ON_SIZES, ON_SIZES], [PLAIN, ON_SIZES | ON_VALUES, ON_VALUES]][seed % 3]
    steps = [(chance.choice(list(pool)), chance.randint(18, 70)) for pool in pools]
    chance.shuffle(steps)
    return Generated(steps)


def unmeasured(model, is_dynamic):
    lengths = {1, 2, 3, 5, 40, 300, *(size for _, k in model.steps for size in (k - 1, k, k + 1, 2 * k, 4 * k + 1))}
    shapes = [(batch, length) for batch in (1, 2, 7) for length in sorted(lengths)] if is_dynamic else MEASURED[:1]
    return [scale * torch.randn(*shape, 8) for shape in shapes for scale in (1, 60)]


DYNAMIC = ("JIT_TRACE", "ONNX_CPU", "ONNX+DYNAMO_EXPORT", "OPENVINO", "EXPORT", "EXPORT+AOT_INDUCTOR")
FIXED = ("EXECUTORCH", "EXPORT+COMPILE_TVM", "COMPILE_TVM")
QUICK = [(name, seed) for name in DYNAMIC[:2] for seed in range(6)]
SLOW = [(name, 6 + 3 * at + seed) for at, name in enumerate((*DYNAMIC[2:], *FIXED[:2])) for seed in range(2)]
WIDE = [(name, seed) for name in (*DYNAMIC, *FIXED) for seed in range(100, 130 if name in DYNAMIC[:5] else 109)]


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        *QUICK,
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW),
        *(pytest.param(*case, marks=pytest.mark.matrix) for case in WIDE),
    ],
)
def test_a_file_answers_as_the_model_does_or_refuses(measure, tmp_path, record_property, name, seed):
    model, is_dynamic = generated(seed), name in DYNAMIC
    decides = any(step not in PLAIN for step, _ in model.steps)
    batches = [torch.randn(*shape, 8) for shape in (MEASURED if is_dynamic else MEASURED[:1])]
    try:
        result = measure(name, model, batches, dynamic_shapes=is_dynamic, save=tmp_path, isolate=name in FIXED)
    except (pytest_alma.ConversionError, pytest_alma.OutputMismatch) as failure:
        reason = str(failure)
        record_property("failed", reason)
        assert decides, reason
        assert re.search(r"test_generated_models.py:\d+|baked in the shape|not with dynamic ones|left out$", reason)
        return
    if result.artifact is None:
        assert decides, result.notes
        return
    saved, refused = pytest_alma.load(result.artifact), 0
    for x in batches:
        saved(x)
    inputs = unmeasured(model, is_dynamic)
    for x in inputs:
        try:
            answer = saved(x)
        except pytest_alma.UnsupportedInput:
            assert decides, (model.steps, x.shape)
            refused += 1
        else:
            expected = model(x).detach()
            assert (answer - expected).norm() <= 1e-3 * expected.norm(), (model.steps, x.shape)
    record_property("answered", len(inputs) - refused)
    record_property("refused", refused)
