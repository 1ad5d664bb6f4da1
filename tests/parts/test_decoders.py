"""Decoders with a key-value cache, on models of two layers with random weights."""

from pathlib import Path

import pytest
import torch
import transformers

import pytest_alma
from pytest_alma import UnsupportedInput, cli
from pytest_alma.backends.shared import workarounds
from pytest_alma.checking.outputs import comparing
from pytest_alma.jobs.calls import Call
from pytest_alma.parts import caches, obstacles
from pytest_alma.parts.names import method_replaced
from pytest_alma.parts.recording import record

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **TOKENS,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=20,
        max_target_positions=64,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        suppress_tokens=[2],
        init_std=0.3,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        **TOKENS, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def llama(kind="Llama", **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **TOKENS, **sizes, num_hidden_layers=2, initializer_range=0.3, **more
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sound(rows, _):
    return {"input_features": torch.randn(rows, 8, 40, generator=torch.Generator().manual_seed(rows))}


def text(rows, length):
    ids = torch.randint(3, 96, (rows, length), generator=torch.Generator().manual_seed(rows))
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


MODELS = {"whisper": (whisper, sound, "model.decoder"), "t5": (t5, text, "decoder"), "llama": (llama, text, "model")}


def scores(generate, given, **options):
    found = generate(**given, max_new_tokens=20, return_dict_in_generate=True, output_scores=True, **options)
    return found["sequences"], torch.stack(list(found["scores"])).clamp(min=-1e4)


@pytest.mark.parametrize("name", MODELS)
def test_beams_are_the_same_with_the_cache_as_tensors(name):
    make, inputs, path = MODELS[name]
    model, returned = make(), []
    graph = caches.as_graph(make().get_submodule(path), "forward")
    graph.register_forward_hook(lambda _, __, outputs: returned.append(caches.entries_in(outputs)))
    with method_replaced(model.get_submodule(path), "forward", caches.around(graph)):
        actual = scores(model.generate, inputs(2, 5), num_beams=3)
    torch.testing.assert_close(actual, scores(model.generate, inputs(2, 5), num_beams=3))
    assert {tensor.shape[2] for later in returned[1:] for layer in later.own for tensor in layer} == {1}
    assert not any(any(later.cross or ()) for later in returned[1:])


def test_a_decoder_may_start_its_own_cache():
    decoder, ids = llama().model, torch.tensor([[3, 4, 5]])
    through_tensors = caches.around(caches.as_graph(decoder, "forward"))
    _, cache = through_tensors(ids[:, :2], use_cache=True).values()
    last = through_tensors(ids[:, 2:], None, None, cache)[0]
    torch.testing.assert_close(last, decoder(ids)[0][:, 2:])
    assert cache.get_seq_length() == 3


def forgetful():
    model = llama()
    original = model.model.forward

    def forward(**given):
        outputs = original(**given)
        outputs[1].layers[0].keys = outputs[1].layers[0].keys / 2
        return outputs

    model.model.forward = forward
    return model


@pytest.mark.parametrize(
    ("make", "options", "name", "reason"),
    [
        (llama, {}, "model", None),
        (llama, {}, "model.layers.0", "does not return it"),
        (llama, {"cache_implementation": "static"}, "model", "in a StaticCache"),
        (lambda: llama("Mistral", sliding_window=4), {}, "model", "in a DynamicSlidingWindowLayer"),
        (forgetful, {}, "model", "does more with its key-value cache"),
    ],
)
def test_a_cache_that_is_more_than_its_tensors_is_an_obstacle(make, options, name, reason):
    with torch.no_grad():
        call = Call((), {**text(1, 3), "max_new_tokens": 3, **options})
        found = obstacles.first(record(make().generate, [call], only=[name]).sites[name])
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("name", "conversion"),
    [
        ("whisper", "ONNX_CPU"),
        pytest.param("llama", "OPENVINO", marks=pytest.mark.slow),
        pytest.param("llama", "ONNX_CPU", marks=pytest.mark.slow),
    ],
)
def test_a_saved_decoder_takes_other_batches_lengths_and_beams(measure, tmp_path, name, conversion):
    make, inputs, path = MODELS[name]
    result = measure(conversion, make().generate, [Call((), {**inputs(1, 5), "max_new_tokens": 4})], save=tmp_path)
    assert {part.name: part.reason or part.conversion for part in result.parts}[path] == conversion
    generate = pytest_alma.load(result.artifact, make())
    plain = [(inputs(*sizes), {}) for sizes in [(1, 9), (1, 1), (3, 7)]]
    for given, options in [*plain, (inputs(2, 4), {"num_beams": 3})]:
        expected = scores(make().generate, given, **options)
        torch.testing.assert_close(scores(generate, given, **options), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(UnsupportedInput, match=rf"^{path}: .*StaticCache"):
        generate(**inputs(1, 5), max_new_tokens=4, cache_implementation="static")
    assert cli.main(["verify", result.artifact]) == 0
    manifests = "".join(one.read_text() for one in Path(result.artifact).glob("*/manifest.json"))
    assert ("SNIPPETS_MODE" in manifests, "usual_shapes" in manifests) == (conversion == "OPENVINO", False)


def test_the_tracing_exporters_diff_is_torchs():
    x = torch.arange(24).view(2, 3, 4) ** 2 % 7
    calls = [(x, {}), (x > 2, {"dim": 0}), (x, {"n": 2, "dim": 1, "prepend": x[:, :1], "append": x[:, 1:]})]
    with workarounds.for_onnx_tracing(dynamic=True):
        given = [torch.diff(one, **options) for one, options in calls]
    torch.testing.assert_close(given, [torch.diff(one, **options) for one, options in calls])


@pytest.mark.slow
def test_a_call_without_a_cache_converts_as_for_detecting_the_language(measure, tmp_path):
    def given(rows):
        return {**sound(rows, 0), "decoder_input_ids": torch.ones(rows, 1, dtype=torch.long), "use_cache": False}

    result = measure("ONNX_CPU", whisper(), [Call((), given(1))], parts=("model.decoder",), save=tmp_path)
    loaded = pytest_alma.load(result.artifact, whisper())
    torch.testing.assert_close(loaded(**given(3)).logits, whisper()(**given(3)).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_openvino_rounds_only_the_weights_of_a_decoder(measure):
    calls = [Call((), {**sound(1, 5), "max_new_tokens": 4})]
    result = measure("OPENVINO_INT8", whisper().generate, calls, parts=("model.decoder",), tolerance=0.5)
    assert "model.decoder: only the weights are int8, since it runs once for each token" in result.notes
    assert result.layers_converted == 16  # in the later steps' graph, which lacks cross-attention's keys and values
    assert 0 < next(part.output_error for part in result.parts if part.name == "model.decoder") < 0.2


def test_a_changed_word_counts_as_its_share_where_rounding_is_allowed():
    def error(actual, expected, tolerance):
        check = comparing.compare([(comparing.snapshot(actual), comparing.snapshot(expected))], tolerance)
        return None if check.mismatch else check.error

    said = "one two three four five six seven eight nine ten"
    heard = said.replace("two", "too")
    assert [error(heard, said, tolerance) for tolerance in (1e-4, 0.05, 0.2)] == [None, None, pytest.approx(0.1)]
    assert error("cat", "dog", 0.9) is None
    ids = torch.arange(10)[None]
    assert [error(ids[:, 1:], ids, tolerance) for tolerance in (0.2, 0.9)] == [None, pytest.approx(1 / 19)]
