"""An engine gets a model's weights and configuration, and has code of its own for the architecture."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ....errors import Unavailable, UnsupportedInput
from ....results.units import listed
from ....scenarios.generation.generating import Generating
from ....worker.context import Context

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "t5": "T5ForConditionalGeneration",
}
LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
_ACTIVATION_OPTIONS = {"gpt2": "activation_function", "t5": "dense_act_fn"}
# No engine has other values, and every converter would silently drop them.
_USUAL_GPT2 = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}


def stock_model(model: Any, context: Context, engine: str, known: Collection[str]) -> Any:
    """transformers' own class around this model's weights, with a configuration that a converter may change."""
    if (generating := context.brief(Generating)) and generating.static_cache:
        raise Unavailable(f"{engine} has a key-value cache of its own, so STATIC_CACHE would do nothing")
    kind: str = getattr(getattr(model, "config", None), "model_type", "")
    if kind not in known:
        raise Unavailable(
            f"the conversion to {engine} covers the architectures {', '.join(known)},"
            f" and this model is {kind or f'a {type(model).__name__}'}"
        )
    config = copy.deepcopy(model.config)
    config.architectures = [_CLASSES[kind]]
    with torch.device("meta"):
        stock = getattr(transformers, _CLASSES[kind])(config)
    weights = model.state_dict()
    _require_weights(stock, weights, engine)
    stock.load_state_dict(weights, strict=False, assign=True)
    # A head that was trained apart may still be declared as tied, and the other way round.
    config.tie_word_embeddings = torch.equal(stock.lm_head.weight, stock.get_input_embeddings().weight)
    config.dtype = stock.lm_head.weight.dtype
    if ignored := list(dict.fromkeys(_own_code(model, stock))):
        context.note(f"{engine} has its own code for {kind}, so it neither runs nor times {listed(ignored)}")
    return stock.eval()


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any) -> int | None:
    """Of any layer. Only Mistral's class applies a window without naming the layers."""
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return config.sliding_window if slides else None


def require_among(engine: str, option: str, value: object, known: Collection[object]) -> None:
    if value not in known:
        raise Unavailable(f"{engine} lacks {option}={value!r}; it has {', '.join(map(repr, known))}")


def require_support(engine: str, config: Any, activations: Collection[str], ropes: Collection[str]) -> None:
    """`activations` and `ropes` are those that the engine has for this architecture."""
    option = _ACTIVATION_OPTIONS.get(config.model_type, "hidden_act")
    require_among(engine, option, getattr(config, option), activations)
    if config.model_type in LLAMA_FAMILY:
        require_among(engine, f"a {config.model_type} with rope_type", config.rope_parameters["rope_type"], ropes)
    for option, value in _USUAL_GPT2.items() if config.model_type == "gpt2" else ():
        require_among(engine, option, getattr(config, option), [value])


def _require_weights(stock: nn.Module, weights: dict[str, Any], engine: str) -> None:
    for name, wanted in stock.state_dict().items():
        given = weights.get(name)
        if given is None or type(given) is not torch.Tensor or not given.is_floating_point():
            raise Unavailable(
                f"{engine} starts from the float weights of a {type(stock).__name__}, and {name} is"
                f" {'missing' if given is None else 'quantised'}. Pass the model unquantised, with any adapter merged"
            )
        if given.shape != wanted.shape:
            raise Unavailable(
                f"{engine} goes by the model's config, by which {name} is {list(wanted.shape)}, not {list(given.shape)}"
            )


def _own_code(model: nn.Module, stock: nn.Module) -> Iterator[str]:
    theirs = dict(stock.named_modules(remove_duplicate=False))
    for name, module in model.named_modules():
        kind = type(module)
        if kind is not type(theirs.get(name)):
            yield f"the class {kind.__name__}"
        elif any(map(_is_foreign, (module.forward, getattr(module, "generate", None)))):
            yield f"the patched {kind.__name__}"
        if any(map(_is_foreign, (*module._forward_hooks.values(), *module._forward_pre_hooks.values()))):
            yield f"a hook on {name or 'the model'}"
    for name, value in vars(inspect.getmodule(type(stock))).items():
        if inspect.isfunction(value) and _is_foreign(value):
            yield f"the patched {name}"


def _is_foreign(function: Any) -> bool:
    """`wraps` copies a function's names, but not the globals of the module that it was written in."""
    if function is None:
        return False
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in (
        "transformers",
        "torch",
        "huggingface_hub",
        "kernels",
        *sys.stdlib_module_names,
    )


class Limit(NamedTuple):
    """The longest sequence for which an engine computes what the model does. The last new token does not count."""

    tokens: int = sys.maxsize
    reason: str = ""

    def require(self, tokens: int) -> None:
        if tokens > self.tokens:
            raise UnsupportedInput(
                f"a sequence of {tokens} tokens is too long: {self.reason}. Shorten input_ids, or lower max_new_tokens."
            )


def limit_of(context: Context, engine: str, config: Any, *, positions: bool, window: bool = True) -> Limit | None:
    """By the model's `positions`, and by its sliding `window`, which changes nothing until a sequence outgrows it.

    Raises Unavailable if the item's own sequences exceed it.
    """
    limits, longest = [], Generating.of(context).longest
    if positions:
        limits.append(
            Limit(config.max_position_embeddings, f"the model has {config.max_position_embeddings} positions")
        )
    if window and (size := sliding_window(config)):
        limits.append(Limit(size, f"{engine} cannot follow this model's sliding window of {size} tokens"))
    limit = min(limits, default=None)
    if limit and longest - 1 > limit.tokens:
        raise Unavailable(f"{limit.reason}, and the longest prompt with its new tokens has {longest}")
    return limit
