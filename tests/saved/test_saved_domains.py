"""A saved model answers as the original does, or refuses."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pytest_alma
from pytest_alma import ConversionError, UnsupportedInput
from pytest_alma.checking.capture import guards
from pytest_alma.saved import domain

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]

HERE = rf"{Path(__file__).name}:\d+"


class Net(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda hidden: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.before, self.after = nn.Linear(8, 8), before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)).tanh())


def draw(*shape):
    return torch.randn(*shape, 8, generator=torch.Generator().manual_seed(sum(shape)))


LENGTHS = [draw(2, 6), draw(3, 11), draw(2, 17)]


@pytest.fixture
def ship(measure, tmp_path):
    def run(name, model, batches, **settings):
        result = measure(name, model, batches, save=tmp_path, **settings)
        assert result.artifact, result.notes
        return result, pytest_alma.load(result.artifact)

    return run


def run_snippet(result, **inputs):
    takes_arrays = re.search("onnxruntime|openvino", result.snippet)
    scope = {name: x.numpy() if takes_arrays else x for name, x in inputs.items()}
    exec(result.snippet, scope)
    outputs = scope["outputs"]
    return torch.as_tensor(next(iter(outputs.values() if hasattr(outputs, "values") else outputs)))


def assert_right(saved, model, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(saved(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


def in_slow(*names):
    return [pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", ["ONNX_CPU", "EXPORT", *in_slow("EXPORT+AOT_INDUCTOR")])
def test_a_branch_on_the_length_bounds_the_file_and_its_snippet(ship, name):
    model = Net(after=lambda hidden: (hidden[:, ::2] if hidden.shape[1] > 24 else hidden).mean(1))
    result, saved = ship(name, model, LENGTHS, dynamic_shapes=True)
    for shape in [(1, 1), (1, 24), (9, 1), (5, 13)]:
        assert_right(saved, model, draw(*shape))
    refusal = rf"only where x.shape\[1\] <= 24 \(.*{HERE}\), and x is \[2, 25, 8\]. .*measure a batch of its sizes"
    with pytest.raises(UnsupportedInput, match=refusal):
        saved(draw(2, 25))
    with pytest.raises(UnsupportedInput, match="no size is 0"):
        saved(draw(0, 5))
    assert any("for x [any, any, 8], where x.shape[1] <= 24" in note for note in result.notes)
    strided = draw(20, 4).transpose(0, 1)
    torch.testing.assert_close(run_snippet(result, x=strided), saved(strided))
    with pytest.raises(AssertionError):
        run_snippet(result, x=draw(2, 40))


@pytest.mark.parametrize("name", ["ONNX_CPU", "JIT_TRACE", *in_slow("JIT_TRACE+OPTIMIZE_FOR_INFERENCE")])
def test_a_traced_file_checks_its_decisions_on_values(ship, name):
    model = Net(
        before=lambda x: x / x.abs().max() if x.abs().max() > 10 else x,
        after=lambda hidden: hidden if hidden.data[0, 0].item() < 0.999 else -hidden,
    )
    result, saved = ship(name, model, [draw(4), draw(4).flip(1)])
    assert_right(saved, model, 2 * draw(4).flip(0))
    with pytest.raises(UnsupportedInput, match=rf"values of x .*x.abs\(\).max\(\) > 10.* is false \(.*{HERE}\)"):
        saved(50 * draw(4))
    with pytest.raises(UnsupportedInput, match=r"item\(\) < 0.999.* is true"):
        saved(9 * model.layer.weight.detach()[0].sign().expand(4, 8))
    with pytest.raises(Exception, match=str(domain.REFUSING_SIZE)):
        run_snippet(result, x=50 * draw(4))


def test_a_number_that_stays_in_the_graph_is_right_for_any_input(ship):
    model = Net(before=lambda x: x / x.abs().max().item())
    assert_right(ship("ONNX_CPU", model, [draw(4)])[1], model, 50 * draw(4))


def write_to_a_view(x):
    total = torch.zeros(2)
    total[:1] += x.sum()
    return x if total.sum() < 50 else -x


@pytest.mark.parametrize(
    ("decide", "other"),
    [
        (write_to_a_view, draw(4, 6) + 1),
        (lambda x: x * len(x[x > 5]) if len(x[x > 5]) else x, 9 * draw(4, 6)),
        (lambda x: x * 2 if torch.equal(x, x.clamp(-9, 9)) else x, 9 * draw(4, 6)),
        (lambda x: x * int(x.max() / 20 + 1), 19 * draw(4, 6)),
        (lambda x: x * (torch.tensor([x.shape[1]]) < 60), draw(4, 70)),
        pytest.param(lambda x: x if torch.arange(x.shape[1]).max() < 24 else -x, draw(4, 40), marks=slow),
    ],
)
def test_no_way_of_reading_a_tensor_escapes_the_check(ship, decide, other):
    _, saved = ship("JIT_TRACE", Net(decide), [draw(4, 6), draw(4, 7)], dynamic_shapes=True)
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(other)


@pytest.mark.parametrize(
    ("name", "before", "message"),
    [
        ("JIT_TRACE", lambda x: x / float(x.abs().max()), "reads a number from a tensor"),
        ("ONNX_CPU", lambda x: x + torch.from_numpy(np.sort(x.numpy())), "takes a tensor's values out of torch"),
        ("JIT_TRACE", lambda x: x * (torch.tensor([x.max()]) < 10), "reads a number from a tensor"),
        ("EXPORT", lambda x: x if x.max() < 10 else -x, "decides on a tensor's values"),
    ],
)
def test_what_cannot_be_checked_fails_the_item_with_its_line(measure, name, before, message):
    with pytest.raises(ConversionError, match=rf"{HERE}: in `.*`, the model {message}"):
        measure(name, Net(before), [draw(1)])


def test_a_plain_number_in_the_outputs_is_a_condition_or_fails_the_item(ship, measure):
    model = Net(after=lambda hidden: (hidden.shape[1], hidden))
    assert_right(ship("JIT_TRACE", model, [draw(2)])[1], model, -draw(2))
    model = Net(after=lambda hidden: (hidden, (hidden.max() - 9).relu().item()))
    with pytest.raises(ConversionError, match=rf"{HERE}: in `model = .*`, the model reads a number"):
        measure("JIT_TRACE", model, [draw(2)])
    with pytest.raises(ConversionError, match=r"output\[1\] is a number that it read from a tensor"):
        measure("EXPORT", model, [draw(2)])


def test_static_int8_decides_on_an_input_before_it_is_clipped(ship):
    model = Net(before=lambda x: x if x.abs().max() < 10 else -x)
    _, saved = ship("ONNX_INT8_STATIC", model, [draw(32)])
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(30 * draw(32))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        hidden, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return hidden, hidden.topk(x.shape[0] // 2 + 1, dim=0).values


@pytest.mark.parametrize("name", ["ONNX_CPU", *in_slow("JIT_TRACE")])
def test_packed_sequences_and_sizes_that_only_operators_take_are_no_decisions(ship, name):
    model = Packed()
    batches = [{"x": draw(len(one), max(one)), "lengths": torch.tensor(one)} for one in ([3, 5], [6, 2, 4])]
    _, saved = ship(name, model, batches, dynamic_shapes=True)
    for lengths, padded in [([1], 1), ([9, 2, 9, 4], 9), ([2, 3], 5)]:
        assert_right(saved, model, draw(len(lengths), padded), torch.tensor(lengths))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, padding):
        return self.layers(x, src_key_padding_mask=padding)


def test_a_traced_encoder_that_drops_padding_at_the_end_refuses_padding_at_the_start(ship):
    model, padding = Encoder().eval(), torch.arange(5) >= torch.tensor([[3], [5]])
    _, saved = ship("JIT_TRACE", model, [{"x": draw(2, 5), "padding": padding}])
    assert_right(saved, model, draw(2, 5), padding.flip(0))
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(draw(2, 5), padding.flip(1))


def embed(texts):
    return torch.tensor([list(text.encode().ljust(8)) for text in texts]) / 128


def prompted(x, texts, mode="sum"):
    return x + embed(texts) if mode == "sum" else None


class Prompted(Net):
    def forward(self, x, texts):
        return self.layer(prompted(x, texts))


def test_of_a_model_that_computes_on_texts_only_the_modules_that_take_tensors_are_converted(measure):
    result = measure("ONNX_CPU", Prompted(), [{"x": draw(2), "texts": ["cat", "dog"]}])
    assert [part.name for part in result.parts if not part.reason] == ["layer"]


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (embed, ["a cat", "a dog"], "the call has no tensor"),
        (prompted, {"x": draw(2), "texts": ["cat", "dog"], "mode": "sum"}, "computes on texts, which a graph would"),
        (Net(lambda x: torch.ones(2, 8)), draw(2), "does not depend on the call's tensors"),
    ],
)
def test_a_graph_that_does_not_depend_on_what_was_passed_is_no_result(measure, model, batch, message):
    with pytest.raises(ConversionError, match=message):
        measure("ONNX_CPU", model, [batch])


class Hashed(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.rows, self.kinds, self.factor = nn.Embedding(101, 8), nn.Embedding(3, 8), factor

    def forward(self, ids, kinds):
        return self.rows(ids * self.factor % 101) + self.kinds(kinds.int())


def test_openvino_refuses_whole_numbers_that_it_would_round(ship):
    model, kinds = Hashed(factor=1000), torch.tensor([[0, 1, 2]])
    result, saved = ship("OPENVINO", model, [{"ids": torch.tensor([[5, 600, 77]]), "kinds": kinds}])
    assert_right(saved, model, torch.tensor([[16_777, 16_001, -3]]), kinds)
    with pytest.raises(UnsupportedInput, match=rf"ids holds 16,778, and must lie between .*{HERE}.* 32 bits"):
        saved(torch.tensor([[16_778, 1, 2]]), kinds)
    with pytest.raises(UnsupportedInput, match="kinds holds 3, and must lie between 0 and 2"):
        saved(kinds, kinds + 1)
    with pytest.raises(AssertionError):
        run_snippet(result, ids=kinds + 2**24, kinds=kinds)


@pytest.mark.parametrize(("limit_for_one", "is_taken"), [(10**6, True), (200, False)])
def test_a_decision_on_a_product_of_sizes_is_the_same_for_a_size_of_one(ship, limit_for_one, is_taken):
    def before(x):
        x = x.contiguous() if x.shape[0] != 1 else x
        return x * 2 if x.numel() > (limit_for_one if x.shape[0] == 1 else 10**6) else x

    _, saved = ship("JIT_TRACE", Net(before), LENGTHS, dynamic_shapes=True)
    if is_taken:
        assert_right(saved, Net(before), draw(1, 30))
    else:
        with pytest.raises(UnsupportedInput):
            saved(draw(1, 30))


def test_a_decision_on_a_size_of_one_is_kept_only_if_it_changes_the_path(ship):
    model = Net(
        before=lambda x: x.clamp(-99, 99) if x.shape[0] == 1 else x,
        after=lambda hidden: hidden * (2 if hidden.shape[1] > 1 and False else 1),
    )
    _, saved = ship("ONNX_CPU", model, LENGTHS, dynamic_shapes=True)
    assert_right(saved, model, draw(2, 1))
    with pytest.raises(UnsupportedInput, match=r"x.shape\[0\] != 1"):
        saved(draw(1, 5))


@pytest.mark.parametrize("name", ["JIT_TRACE", *in_slow("OPENVINO")])
def test_bert_takes_a_single_token(ship, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()

    def tokens(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(20, mask.shape), "token_type_ids": 0 * mask, "attention_mask": mask}

    _, saved = ship(name, model, [tokens(3, 6), tokens(9, 4, 7)], dynamic_shapes=True)
    for batch in (tokens(1), tokens(1, 1), tokens(12, 1)):
        torch.testing.assert_close(saved(**batch)[0], model(**batch)[0], rtol=1e-4, atol=1e-4)


@slow
def test_openvino_never_gets_more_keys_than_values(ship):
    class Attends(Net):
        def forward(self, x, keys, values):
            return nn.functional.scaled_dot_product_attention(self.layer(x), keys, values)

    def inputs(keys, values):
        return draw(1, 2, 1), draw(1, 2, keys), draw(1, 2, values).flip(-1)

    _, saved = ship("OPENVINO", Attends(), [inputs(5, 5), inputs(9, 9)], dynamic_shapes=True)
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(*inputs(7, 6))
    assert_right(saved, Attends(), *inputs(6, 6))


@slow
def test_openvino_takes_the_length_of_a_slice(ship):
    def regrouped(hidden):
        inner = hidden[:, 1:-1][:, :30]
        return inner.reshape(inner.shape[0], inner.shape[1], 2, 4)

    model = Net(after=regrouped)
    _, saved = ship("OPENVINO", model, LENGTHS, dynamic_shapes=True)
    for length in (3, 32):
        assert_right(saved, model, draw(1, length))
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(draw(2, 40))


def test_onnx_takes_a_last_piece_of_any_length(ship):
    model = Net(after=lambda hidden: torch.cat([piece.softmax(1) for piece in hidden.split(10, 1)], 1))
    _, saved = ship("ONNX_CPU", model, [draw(2, 12), draw(2, 17)], dynamic_shapes=True)
    assert_right(saved, model, draw(2, 20))
    with pytest.raises(UnsupportedInput, match=HERE):
        saved(draw(2, 21))


def test_a_size_that_only_the_exporter_baked_in_is_found_by_trying(ship):
    model = Net(after=lambda hidden: hidden if hidden.stride(0) < 200 else -hidden)
    _, saved = ship("JIT_TRACE", model, LENGTHS, dynamic_shapes=True)
    for batch in LENGTHS:
        assert_right(saved, model, batch)
    with pytest.raises(UnsupportedInput, match="a trial against the unconverted model"):
        saved(draw(2, 30))


class Keyed(Net):
    def forward(self, x, key=None, token="SECRET_DEFAULT", dtype=torch.float32):
        return self.layer(x).to(dtype)


def test_a_text_is_stored_as_its_digest_and_still_tells_calls_apart(ship):
    result, saved = ship("JIT_TRACE", Keyed(), [{"x": draw(2), "key": "SECRET_KEY", "dtype": torch.float32}])
    assert "SECRET" not in Path(result.artifact, "manifest.json").read_text() + result.snippet
    saved(draw(2), "SECRET_KEY", token="SECRET_DEFAULT")
    for other in ({"key": "SECRET_OTHER"}, {"token": "SECRET_OTHER"}, {"dtype": torch.float64}):
        with pytest.raises(UnsupportedInput, match=next(iter(other))) as refusal:
            saved(draw(2), **{"key": "SECRET_KEY"} | other)
        assert "SECRET" not in str(refusal.value)
    assert json.loads(Path(result.artifact, "manifest.json").read_text())["builds"][0]["domain"] == {}


@pytest.mark.parametrize("test", ["x.__class__", "[y for y in x.shape]", "x.shape[0] == 'a'", "(lambda: 1)()"])
def test_a_condition_in_a_manifest_can_hold_only_arithmetic(test):
    with pytest.raises(ValueError, match="no condition on sizes"):
        domain.predicate(test)


def test_a_decision_is_known_again_in_another_spelling():
    def form(test):
        return guards.normal_form(test, {"x.shape[0]": 1})

    general = form("64 * x.shape[0] * (1 + (-1 + x.shape[2]) // 2) <= 2048")
    assert form("2 * (32 + 32 * ((-1 + x.shape[2]) // 2)) <= 2048") == general
    assert form("2 * (32 + 32 * ((-1 + x.shape[2]) // 2)) <= 2047") != general
    assert form("2 * (32 + 32 * ((-1 + x.shape[2]) // 2)) < 2048") != general
