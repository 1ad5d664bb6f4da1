"""`load(...).generate` against the reported tokens per second: python benchmarks/loaded_generation.py [--help]

A real worker times the conversion as a result does, and saves it. This process loads that folder, and the two take
turns of one call. The loaded model decodes greedily, without and with a repetition penalty in its configuration.
"""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median

import torch
import transformers
from engine import in_turns, ratio, restart_with_the_workers_allocator
from generation import NAME, NEW_TOKENS, PROMPT_TOKENS, STORY, ready, timed

import pytest_alma
from pytest_alma.conversions.selectors import parse
from pytest_alma.probes.files import MODEL_FILES
from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings

CONVERSIONS = ("LLAMA_CPP_Q8_0", "ONNX_GENAI_INT4", "CTRANSLATE2_INT8")


def compare(pool, name, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    translates = transformers.AutoConfig.from_pretrained(arguments.model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    model = pytest_alma.lazyload(kind.from_pretrained, arguments.model, dtype="float32")
    prompt = tokenizer(STORY).input_ids[:PROMPT_TOKENS]
    settings = Settings(device="cpu", threads=arguments.threads, timeout=3600)
    experiment = Experiment(parse(name), settings, model, Prompts(tokenizer, [prompt], NEW_TOKENS), "generation")
    with ExitStack() as stack:
        job = replace(stack.enter_context(experiment.packed(pool)), saves=True)
        reported, _, worker = ready(pool, stack, job)
        folder = MODEL_FILES.take([worker])[0].folder
        blank = kind.from_pretrained(arguments.model, dtype="float32") if any(folder.glob("*.safetensors")) else None
        loaded = pytest_alma.load(folder, blank, threads=arguments.threads)
        ids, start = torch.tensor([prompt]), 1 if translates else len(prompt)

        def writing(penalty):
            def call():
                loaded.generation_config.update(repetition_penalty=penalty, do_sample=False, eos_token_id=None)
                return loaded.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)[0, start:]

            return timed(call)

        sides = {"no penalty": writing(1.0), "reported": reported, "a penalty": writing(arguments.penalty)}
        seconds = in_turns(sides, arguments.rounds)
    print(f"{name}: {NEW_TOKENS / median(seconds['reported']):.1f} tokens/s reported")
    for side in ("no penalty", "a penalty"):
        print(f"{name}, loaded with {side} / reported: {ratio(seconds['reported'], seconds[side])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversions", nargs="*", default=CONVERSIONS)
    parser.add_argument("--model", default=NAME)
    parser.add_argument("--penalty", type=float, default=1.1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with closing(Pool()) as pool:
        for name in arguments.conversions:
            compare(pool, name, arguments)


if __name__ == "__main__":
    restart_with_the_workers_allocator()
    main()
