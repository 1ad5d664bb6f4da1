"""What only llama.cpp has: a vocabulary inside its file, and types that a matrix may not fit."""

import shutil

import language_models
import pytest
import tokenizers
import transformers
from language_models import converted, model

from pytest_alma.errors import ConversionError, Unavailable, UsageError

pytestmark = language_models.NEEDS_LLAMA_CPP

TEXT = "The sky's 100 hills:\n  blue, grün 🙂"


def with_byte_fallback():
    """As Llama 2's and Mistral's."""
    merges = [("h", "e"), ("▁", "T"), ("▁T", "he"), ("l", "l"), ("▁", "s"), ("i", "ll")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Thelsi", *map("".join, merges)]
    made = transformers.LlamaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=merges)
    made.add_bos_token = True
    made.backend_tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
    made.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    return made


def with_single_digits():
    return language_models.tokenizer(tokenizers.pre_tokenizers.Digits(individual_digits=True))


@pytest.mark.parametrize("make", [language_models.tokenizer, with_single_digits, with_byte_fallback])
def test_the_file_has_the_vocabulary_and_the_chat_template(make, tmp_path):
    import llama_cpp

    words = make()
    _, context = converted(
        "LLAMA_CPP_Q8_0", model("llama", eos_token_id=[7, words.eos_token_id, 9]), tmp_path, words=words
    )
    assert context.report.notes == []
    (file,) = tmp_path.glob("engines/*/model.gguf")
    served = llama_cpp.Llama(str(file), vocab_only=True, verbose=False)
    assert served.tokenize(TEXT.encode()) == words.encode(TEXT)
    assert served.metadata.get("tokenizer.chat_template") == words.chat_template
    assert served.token_eos() == words.eos_token_id
    ends = [llama_cpp.llama_vocab_is_eog(llama_cpp.llama_model_get_vocab(served.model), token) for token in (7, 8, 9)]
    assert ends == [True, False, True]


def test_a_tokenizer_that_llama_cpp_cannot_follow_is_left_out(tmp_path):
    words = language_models.tokenizer()
    words.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    engine, context = converted("LLAMA_CPP_F16", model("llama"), tmp_path, words=words)
    assert "takes token ids only" in context.report.notes[0]
    assert len(engine.generate([[1, 2]], 3, lambda: None)[0]) == 3


def test_matrices_that_do_not_fit_the_type_are_counted(tmp_path):
    _, context = converted("LLAMA_CPP_Q4_K_M", model("llama", intermediate_size=256), tmp_path)
    (note,) = context.report.notes
    assert note.startswith("14 of 16 matrices fell back from Q4_K_M to other types")
    assert "12 q5_0, 2 q8_0, 1 q4_K, 1 q6_K" in note
    with pytest.raises(Unavailable, match="multiple of 32"):
        converted("LLAMA_CPP_Q8_0", model("llama", hidden_size=48, intermediate_size=48), tmp_path)


def test_the_evidence_fails_if_nothing_is_quantised(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_cpp.llama_model_quantize", lambda source, target, _: not shutil.copy(source, target))
    _, context = converted("LLAMA_CPP_Q8_0", model("llama"), tmp_path)
    with pytest.raises(ConversionError, match="loaded no Q8_0 weights, but 16 f16 matrices"):
        context.verifications[0](None)


def test_a_weight_beyond_float16_and_an_unknown_option_are_errors(tmp_path):
    given = model("llama")
    with pytest.raises(UsageError, match="Did you mean 'n_ubatch'"):
        converted("LLAMA_CPP_F16", given, tmp_path, options={"ubatch": 8})
    given.lm_head.weight.data[0, 0] = 1e6
    with pytest.raises(ConversionError, match=r"output\.weight has weights of up to 1e\+06"):
        converted("LLAMA_CPP_F16", given, tmp_path)


@pytest.mark.parametrize(("features", "explained"), [(b"AVX512 = 1 | AMX_INT8 = 1 |", True), (b"AVX512 = 1 |", False)])
def test_the_log_has_the_fix_for_a_crash_in_amx_kernels(features, explained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("llama_cpp.llama_print_system_info", lambda: features)
    converted("LLAMA_CPP_Q8_0", model("llama"), tmp_path)
    assert ("-fno-tree-dse" in capsys.readouterr().err) == explained
