"""llama.cpp, onnxruntime-genai and CTranslate2 compute what transformers does, or refuse."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import language_models
import psutil
import pytest
import torch
from language_models import END, VOCABULARY, case, converted, error, logits, model

from pytest_alma.errors import ConversionError, Unavailable, UsageError
from pytest_alma.scenarios.generation.prompts import Prompts

LLAMA_CPP, GENAI, CT2 = FLOAT = ("LLAMA_CPP_F16", "ONNX_GENAI", "CTRANSLATE2")
EACH = [case(name) for name in FLOAT]
EACH_SLOWLY = [case(name, slow=True) for name in FLOAT]
ERRORS = {LLAMA_CPP: 5e-3, GENAI: 1e-5, CT2: 1e-5}
# They hold the end token, which is also the padding, and tokens that the tokenizer lacks.
PROMPTS = [[5, END, 7, VOCABULARY - 1, 9, END, 44, 45, 46, 47, 48, 49, 50], [11, 12], [3, VOCABULARY - 5, END]]
CONTINUATION = [9, END, VOCABULARY - 1, 100, 7, 8, 21, 22, 23, 24]


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


_ODD = {"tie_word_embeddings": True, "head_dim": 32, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# Each with the engines that have it.
VARIANTS = {
    "odd-llama": ("llama", _ODD | rope("default"), FLOAT),
    "llama3": ("llama", rope("llama3", **_LLAMA3), FLOAT),
    "qwen2": ("qwen2", rope("linear", factor=4.0), FLOAT),
    "yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128), [LLAMA_CPP]),
    "qwen3": ("qwen3", {"head_dim": 32}, FLOAT),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 64}, FLOAT),
    "mistral-without-window": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}, FLOAT),
    "short-window": ("mistral", {"sliding_window": 8}, [GENAI]),
    "one-layer-slides": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, [GENAI]),
    "dynamic-rope": ("llama", rope("dynamic", factor=2.0), []),
    "narrow-heads": ("llama", {"head_dim": 24}, [LLAMA_CPP, CT2]),
    "gelu": ("llama", {"hidden_act": "gelu"}, [GENAI]),
    "gpt2": ("gpt2", {"layer_norm_epsilon": 0.01}, [LLAMA_CPP, CT2]),
    "unscaled-gpt2": ("gpt2", {"scale_attn_weights": False}, []),
    "t5": ("t5", {"layer_norm_epsilon": 0.01}, [CT2]),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, [CT2]),
    "gemma": ("gemma", {"head_dim": 16}, []),
}


def assert_greedy(engine, given, prompts, count):
    steps = []
    rows = engine.generate(prompts, count, lambda: steps.append(None))
    assert len(steps) == count
    assert [len(row) for row in rows] == [count] * len(prompts)
    for prompt, row in zip(prompts, rows, strict=True):
        right = logits(given, prompt, row)
        # Rounding may decide between two tokens that are nearly as likely.
        assert (right.amax(1) - right[range(count), row]).max() < 0.01 * right.std()
    return rows


@pytest.mark.parametrize(
    ("name", "variant"),
    [case(name, variant, slow=variant not in ("odd-llama", "t5")) for name in FLOAT for variant in VARIANTS],
)
def test_an_engine_gives_the_models_logits_and_tokens_or_refuses_before_any_work(name, variant, tmp_path):
    kind, changes, engines = VARIANTS[variant]
    given = model(kind, **changes)
    if name not in engines:
        with pytest.raises(Unavailable, match=r"lacks|covers the architectures|sliding window of 8"):
            converted(name, given, tmp_path)
        assert not [path for path in tmp_path.rglob("*") if path.is_file() or path.name.startswith("draft")]
        return
    engine, context = converted(name, given, tmp_path)
    assert context.report.notes == []
    for prompt in (PROMPTS[0], [11]):
        for way in (engine.follow, engine.read):
            assert error(way(prompt, CONTINUATION), logits(given, prompt, CONTINUATION)) < ERRORS[name]
    assert_greedy(engine, given, PROMPTS, 8)
    assert_greedy(engine, given, [*PROMPTS, [11]], 3)
    assert_greedy(engine, given, [[11]], 1)


@pytest.mark.parametrize(
    ("name", "evidence", "most_error", "most_bytes"),
    [
        case("LLAMA_CPP_Q8_0", "llama.cpp loaded 16 q8_0 matrices on the CPU", 0.1, 1.1),
        case("LLAMA_CPP_Q4_K_M", "llama.cpp loaded 13 q4_K, 3 q6_K matrices on the CPU", 0.3, 0.7),
        # Embeddings that are not tied stay in float32.
        case("ONNX_GENAI_INT4", "onnxruntime-genai loaded 11 of 11 matmuls in int4 for CPU", 0.4, 1.2),
        case("CTRANSLATE2_INT8", "CTranslate2 computes in int8_float32 on cpu", 0.1, 1.1),
    ],
)
def test_a_quantised_engine_is_small_and_near_and_leaves_the_model_alone(
    name, evidence, most_error, most_bytes, tmp_path
):
    given = model("llama", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    right = logits(given, PROMPTS[0], CONTINUATION)
    engine, context = converted(name, given, tmp_path)
    assert 1e-3 < error(engine.follow(PROMPTS[0], CONTINUATION), right) < most_error
    assert [verify(None) for verify in context.verifications] == [evidence]
    assert context.report.notes == []
    assert 0.5 < context.report.model_size / given.num_parameters() < most_bytes
    assert torch.equal(logits(given, PROMPTS[0], CONTINUATION), right)


@pytest.mark.parametrize("name", EACH)
def test_no_token_ends_a_row(name, tmp_path):
    """The head is not the tied one that the config declares, and makes only the end token and the last two."""
    given = model("llama", tie_word_embeddings=True)
    head = torch.zeros(VOCABULARY, 64)
    head[[END, -1]] = torch.randn(2, 64)
    head[-2] = -head.sum(0)
    given.lm_head.weight = torch.nn.Parameter(head)
    engine, _ = converted(name, given, tmp_path)
    rows = assert_greedy(engine, given, PROMPTS, 12)
    assert {token for row in rows for token in row[:-1]} == {END, VOCABULARY - 1, VOCABULARY - 2}


@pytest.mark.parametrize("name", EACH_SLOWLY)
def test_an_engine_serves_several_callers_and_grows_up_to_its_limit(name, tmp_path):
    given = model("mistral", sliding_window=300, max_position_embeddings=300)
    engine, _ = converted(name, given, tmp_path, callers=3, longest=8)
    alone = [engine.generate([prompt], 20, lambda: None) for prompt in PROMPTS]
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(lambda prompt: engine.generate([prompt], 20, lambda: None), PROMPTS * 5)) == alone * 5
    long = list(range(1, 299))
    assert_greedy(engine, given, [long], 3)
    assert_greedy(engine, given, [[token, 9] for token in range(260)], 2)
    assert error(engine.read(long, [1, 2, 3]), logits(given, long, [1, 2, 3])) < ERRORS[name]
    with pytest.raises(UsageError, match="a sequence of 301 tokens is too long"):
        engine.generate([long], 4, lambda: None)


@pytest.mark.parametrize("name", EACH_SLOWLY)
def test_the_first_token_is_reported_after_the_longest_prompt_and_before_the_later_tokens(name, tmp_path):
    engine, _ = converted(name, model("llama", num_hidden_layers=4), tmp_path, longest=512, rows=2)

    def share_before_first_token(prompts, count):
        spent = [time.process_time()]
        engine.generate(prompts, count, lambda: spent.append(time.process_time()))
        return (spent[1] - spent[0]) / (time.process_time() - spent[0])

    assert min(share_before_first_token([[1, 2], [3]], 400) for _ in range(3)) < 0.2
    # The last of these would be quick if a prompt's cache were reused.
    assert min(share_before_first_token([[1, 2], [3] * 500], 2) for _ in range(3)) > 0.5


@pytest.mark.parametrize("name", EACH_SLOWLY)
def test_an_engine_gets_the_items_threads(name, tmp_path, torch_as_it_was):
    def threads_added(threads):
        engine, _ = converted(name, model("llama", hidden_size=256), tmp_path, threads=threads)
        # OpenMP keeps a team for each thread that calls it, for as long as that thread lives.
        with ThreadPoolExecutor(1) as caller:
            caller.submit(engine.generate, [list(range(100))], 1, lambda: None).result()
            return engine, {thread.id for thread in psutil.Process().threads()}

    torch.set_num_threads(1)
    kept = [threads_added(1), threads_added(1), threads_added(4)]
    (_, first), (_, second), (_, third) = kept
    with_one, with_four = len(second - first), len(third - second)
    assert with_one == (2 if name == CT2 else 1)  # the caller, and CTranslate2's worker
    # On an Intel CPU, CTranslate2 multiplies with MKL, which trims each of its teams to the number of cores.
    assert with_four - with_one in (range(1, 7) if name == CT2 else [3])


@pytest.mark.parametrize("name", EACH_SLOWLY)
def test_a_bfloat16_model_converts_and_the_result_names_the_precision_that_ran(name, tmp_path):
    given = model("qwen2").bfloat16()
    engine, context = converted(name, given, tmp_path)
    assert context.report.precision == ("fp16" if name == LLAMA_CPP else "fp32")
    assert error(engine.follow(PROMPTS[0], CONTINUATION), logits(given.float(), PROMPTS[0], CONTINUATION)) < 0.01


@pytest.mark.parametrize("name", EACH_SLOWLY)
def test_a_build_is_kept_until_the_weights_the_config_the_tokenizer_or_an_option_changes(name, tmp_path):
    def builds_after(given, **how):
        engine, _ = converted(name, given, tmp_path, **how)
        assert "options" in how or error(engine.read([1], [2, 3]), logits(given, [1], [2, 3])) < ERRORS[name]
        return len(list((tmp_path / "engines").iterdir()))

    given, words = model("llama"), language_models.tokenizer()
    assert [builds_after(given), builds_after(model("llama"))] == [1, 1]
    given.lm_head.weight.data[-1, -1] += 1
    words.chat_template += " "
    option = {LLAMA_CPP: {"file_type": "Q8_0"}, GENAI: {"prune_lm_head": True}, CT2: {"int8": True}}[name]
    assert builds_after(given) == 2
    assert builds_after(model("llama", **rope("default"))) == 3
    assert builds_after(given, words=words) == 4
    assert builds_after(given, options=option) == 5


def test_code_that_an_engine_would_ignore_is_named(tmp_path, monkeypatch):
    given = model("llama")
    module = sys.modules[type(given).__module__]
    given.__class__ = type("Mine", (type(given),), {})
    given.model.norm.register_forward_hook(lambda *_: None)
    (note,) = converted(GENAI, given, tmp_path)[1].report.notes
    assert note.endswith("own code for llama, so it neither runs nor times the class Mine, a hook on model.norm")
    monkeypatch.setattr(module.LlamaMLP, "forward", lambda _, hidden: hidden)
    monkeypatch.setattr(module, "rotate_half", lambda hidden: hidden)
    (note,) = converted(GENAI, model("llama"), tmp_path)[1].report.notes
    assert note.endswith("times the patched LlamaMLP, the patched rotate_half")


def test_weights_that_are_not_the_architectures_are_refused(tmp_path):
    wrapped, pruned = model("llama"), model("llama")
    wrapped.lm_head = torch.nn.Sequential(wrapped.lm_head)
    pruned.model.layers[0].mlp.up_proj = torch.nn.Linear(64, 100, bias=False)
    with pytest.raises(Unavailable, match=r"lm_head\.weight is missing.*adapter merged"):
        converted(CT2, wrapped, tmp_path)
    with pytest.raises(Unavailable, match=r"up_proj.weight is \[128, 64\], not \[100, 64\]"):
        converted(CT2, pruned, tmp_path)


def test_the_genai_builder_is_not_confused_by_the_users_modules_and_a_pruned_head_takes_any_batch(
    tmp_path, monkeypatch
):
    users = ModuleType("quantization")
    monkeypatch.setitem(sys.modules, "quantization", users)
    given = model("llama")
    engine, _ = converted(GENAI, given, tmp_path, options={"prune_lm_head": True})
    assert sys.modules["quantization"] is users
    assert_greedy(engine, given, PROMPTS, 4)


@pytest.mark.parametrize(
    ("name", "how", "reason"),
    [
        case(GENAI, {"rows": 33}, "at most 32 prompts"),
        case(LLAMA_CPP, {"rows": 1000}, "prompts in a batch, not 1000"),
        case(GENAI, {"prompts": PROMPTS, "options": {"prune_lm_head": True}}, "unequal length"),
    ],
)
def test_a_batch_that_an_engine_would_have_to_split_is_not_timed(name, how, reason, tmp_path):
    with pytest.raises(Unavailable, match=reason):
        converted(name, model("llama"), tmp_path, **how)


def test_ctranslate2_says_that_it_reads_unequal_prompts_slowly(tmp_path):
    (note,) = converted(CT2, model("gpt2"), tmp_path, prompts=PROMPTS)[1].report.notes
    assert "shortest prompt" in note


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        case("CTRANSLATE2_INT8", {"compute_type": "float32"}, "computes in float32 on cpu, not in int8", slow=True),
        case("ONNX_GENAI_INT4", {}, "quantised none", slow=True),
    ],
)
def test_the_evidence_fails_if_nothing_is_quantised(name, options, complaint, tmp_path, monkeypatch):
    if name == "ONNX_GENAI_INT4":
        monkeypatch.setattr("onnxruntime.quantization.matmul_nbits_quantizer.MatMulNBitsQuantizer.process", lambda _: 0)
    _, context = converted(name, model("llama"), tmp_path, options=options)
    with pytest.raises(ConversionError, match=complaint):
        context.verifications[0](None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", [*FLOAT, "LLAMA_CPP_Q8_0", "ONNX_GENAI_INT4", "CTRANSLATE2_INT8"])
def test_an_engine_generates_on_the_gpu_with_a_padded_batch_and_two_callers(name, dtype, measure):
    given = model("llama", hidden_size=256, initializer_range=0.05).to(dtype)
    prompts = Prompts(language_models.tokenizer(), PROMPTS, 8)
    try:
        result = measure(
            name, given, prompts, scenario="generation", device="cuda", timed=True, batch_size=3, callers=2
        )
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert any(word in " ".join(result.evidence).lower() for word in ("cuda", "on the gpu"))
    assert result.peak_device_memory != 0
