import inspect
from pathlib import Path
from types import SimpleNamespace

import torch
import zoo
from torch import nn

import pytest_alma
from pytest_alma.saved import attributes


class Head(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.token, self.config = "SECRET", SimpleNamespace(width=4, sizes=(1, 2), key="SECRET")


def test_a_loaded_model_is_a_module_with_the_originals_plain_attributes(measure, tmp_path):
    head, x = Head(), torch.randn(3, 4)
    folder = measure("JIT_TRACE", head, [x], save=tmp_path).artifact
    loaded, outer = pytest_alma.load(folder), nn.Sequential(nn.Identity(), head)
    expected = outer(x)
    outer[1] = loaded
    torch.testing.assert_close(outer.eval().double()(x), expected)
    assert (loaded.out_features, loaded.dtype, loaded.config.width, loaded.config["sizes"]) == (2, x.dtype, 4, (1, 2))
    assert list(inspect.signature(loaded.forward).parameters) == list(inspect.signature(loaded).parameters) == ["input"]
    assert "SECRET" not in Path(folder, "manifest.json").read_text()


def test_a_published_configuration_keeps_its_texts_but_no_path_and_no_argument():
    model = zoo.llama()
    model.config.update({"folder": "/home/someone", "prompt": "say OPEN SESAME"})
    config = attributes.rebuilt(attributes.described(model, ["OPEN SESAME"]))["config"]
    assert (config.model_type, config.id2label[1]) == ("llama", "LABEL_1")
    assert not {"folder", "prompt"} & set(config)
