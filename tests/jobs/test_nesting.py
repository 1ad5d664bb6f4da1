from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from pytest_alma.errors import UsageError
from pytest_alma.jobs import trees
from pytest_alma.jobs.calls import Call
from pytest_alma.jobs.data import draw
from pytest_alma.settings import Settings


def nested(levels, width=1):
    return reduce(lambda inner, _: [inner] * width, range(levels), torch.ones(2))


def list_in_itself():
    values = [torch.ones(2)]
    values.append({"all": values})
    return values


def tuple_in_itself():
    holder = SimpleNamespace()
    holder.pair = torch.ones(2), holder
    return holder.pair


def family():
    parent = SimpleNamespace(x=torch.randn(2, 3))
    parent.children = [SimpleNamespace(parent=parent, x=torch.randn(2, 3))]
    return parent


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (list_in_itself, r"list that contains itself, at batch.*\[1\]\.all\. Pass only"),
        (tuple_in_itself, "tuple that contains itself"),
        (lambda: nested(5000), "more than 150 levels deep"),
    ],
)
def test_an_endless_input_is_refused_by_whichever_way_it_comes(build, fault):
    ways = [([build()], None), (DataLoader([0], collate_fn=lambda _: build()), None), ([0], lambda _: build())]
    for batches, inputs in ways:
        with pytest.raises(UsageError, match=fault):
            draw(batches, Settings(inputs=inputs))


def test_an_input_that_unfolds_beyond_counting_is_refused():
    with pytest.raises(UsageError, match="its own parts in over 100,000 ways"):
        draw([nested(60, width=2)], Settings())


def test_a_copy_refers_back_to_its_own_parent():
    twin = trees.clone(original := family())
    assert twin.children[0].parent is twin
    assert twin.x is not original.x


def test_objects_that_refer_to_each_other_and_deep_lists_are_converted(measure):
    call = Call((family(), nested(140)), {})
    assert measure("JIT_TRACE", lambda top, _: top.children[0].parent.x + top.children[0].x, [call]).output_error == 0
