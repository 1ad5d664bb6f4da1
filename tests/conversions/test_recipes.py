"""`Result.recipe` is for a model that has no file, and does what its conversion did."""

import pytest
import torch
import zoo

from pytest_alma.conversions.recipes import recipe
from pytest_alma.conversions.selectors import parse

pytestmark = pytest.mark.usefixtures("torch_as_it_was")


def follow(code, model, *args, **kwargs):
    exec(code, scope := {"model": model, "args": args, "kwargs": kwargs})
    return scope


def test_which_conversions_have_a_file():
    with_file = {"BF16", "BF16+STATIC_CACHE", "EXPORT+EAGER", "JIT_TRACE", "BF16+ONNX_CPU", "EXPORT+AOT_INDUCTOR"}
    without = {"EAGER", "STATIC_CACHE", "BF16+COMPILE_INDUCTOR_DEFAULT", "EXPORT+PT2E_INT8", "JAX", "DDP"}
    assert {name for name in with_file | without if parse(name).has_file} == with_file


@pytest.mark.parametrize("name", ["EAGER", "FP16", "AUTOCAST_BF16", "CHANNELS_LAST", "EXPORT"])
def test_a_step_that_can_come_before_a_compiler_gives_the_models_output(name):
    model, (batch, *_) = zoo.cnn()
    expected = model.eval()(batch).detach()
    output = follow(recipe(parse(name), "cpu", 1), model, batch)["output"]
    assert (output.float() - expected).norm() < 0.05 * expected.norm()


def test_a_graph_with_dynamic_shapes_has_none():
    chain = parse("EXPORT+COMPILE_INDUCTOR_DEFAULT")
    assert "torch.compile" in recipe(chain, "cpu", 1)
    assert recipe(chain, "cpu", 1, dynamic=True) is None


def test_a_model_has_a_recipe_only_once_it_turns_out_to_have_no_file(measure, tmp_path):
    class Echo(torch.nn.Linear):
        def forward(self, x, name):
            return super().forward(x), name

    model, batch = Echo(4, 4), {"x": torch.randn(2, 4), "name": "a text that no file keeps"}
    assert measure("EXPORT", model, [batch]).recipe is None
    result = measure("EXPORT", model, [batch], save=tmp_path)
    assert result.artifact is None
    assert "a text that no" not in result.recipe
    torch.testing.assert_close(follow(result.recipe, model, **batch)["output"][0], model(**batch)[0])


@pytest.mark.slow
def test_a_compiled_model_keeps_dynamic_shapes_and_takes_keywords_in_any_order(measure):
    model, batches = zoo.scorer()
    code = measure("COMPILE_INDUCTOR_DEFAULT", model, batches, dynamic_shapes=True).recipe
    assert "dynamic=True" in code
    ids = torch.arange(44).reshape(4, 11)
    compiled = follow(code, model, **batches[0])["model"]
    torch.testing.assert_close(compiled(token_type_ids=ids % 3, input_ids=ids), model(ids, ids % 3))
