"""Our engines against llama-bench, hand-written use and eager: python benchmarks/generation.py [--help]

Ours run in real workers, the others open the same files, and all take turns of one call. The llama-bench on PATH must
use the same library as llama-cpp-python. Build the target llama-bench in vendor/llama.cpp of that package's source, and
set LLAMA_CPP_LIB_PATH to the folder that it is in.
"""

import argparse
import json
import subprocess
import time
from contextlib import ExitStack, closing
from statistics import median

import transformers
from engine import in_turns, ratio, restart_with_the_workers_allocator

from pytest_alma import lazyload
from pytest_alma.conversions.selectors import parse
from pytest_alma.processes.deadline import Deadline
from pytest_alma.processes.pool import Pool
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings
from pytest_alma.worker.protocol import Side

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 64
LEAST_AGREEMENT = 0.95
STORY = (
    "The night train to the coast was late again, so the two of us walked from the junction along the old canal. My"
    " aunt had kept a bakery in the town for thirty years, and she knew every lock keeper by name. She told me how "
    "the barges once carried salt and coal, how the winter of the great frost held forty of them in the ice, and "
    "how the crews came to her door each morning for bread that they could not pay for until spring. When we "
    "reached the harbour, the lamps were still lit and a single boat was coming in. The man at the wheel saw her on"
    " the quay, cut his engine, and called across the water to ask whether she"
)
CONVERSIONS = (
    *("LLAMA_CPP_F16", "LLAMA_CPP_Q8_0", "LLAMA_CPP_Q4_K_M"),
    *("ONNX_GENAI", "ONNX_GENAI_INT4", "CTRANSLATE2", "CTRANSLATE2_INT8"),
)


def timed(call):
    def seconds():
        start = time.perf_counter()
        assert len(call()) == NEW_TOKENS
        elapsed = time.perf_counter() - start
        time.sleep(0.25)  # idle threads spin for a while
        return elapsed

    seconds()
    return seconds


def llama_bench(folder, prompt, threads):
    # The prompt's pass gives the first token, so there is one step fewer than there are tokens.
    sizes = ["-p", "0", "-n", "0", "-pg", f"{len(prompt)},{NEW_TOKENS - 1}", "-t", str(threads), "-r", "1"]
    command = ["llama-bench", "-m", folder / "model.gguf", *sizes, "-o", "json"]
    return lambda: json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ns"] / 1e9


def genai_by_hand(folder, prompt, threads):
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def call():
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(min_length=len(prompt) + NEW_TOKENS, max_length=len(prompt) + NEW_TOKENS)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[len(prompt) :]

    return timed(call)


def ctranslate2_by_hand(folder, prompt, threads):
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), intra_threads=threads)
    names = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(prompt)
    options = {"max_length": NEW_TOKENS, "end_token": [], "include_prompt_in_result": False}
    return timed(lambda: generator.generate_batch([names], **options)[0].sequences_ids[0])


RIVALS = {"LLAMA_CPP": llama_bench, "ONNX_GENAI": genai_by_hand, "CTRANSLATE2": ctranslate2_by_hand}


def ready(pool, stack, job, reference=None):
    """A worker's turn as seconds per call, its check, and the worker."""
    worker = stack.enter_context(pool.worker(job, Deadline(job.settings.timeout)))
    worker.ask(Side.load)
    worker.ask(Side.convert, job.settings.timeout)
    check = worker.ask(Side.check if reference else Side.expect)
    worker.ask(Side.warm_up, [], True)

    def seconds():
        turn = worker.ask(Side.turn, 0)
        return turn.seconds * NEW_TOKENS / turn.samples

    return seconds, check, worker


def contest(pool, name, tokenizer, arguments):
    """The speed-up over eager and the agreement."""
    prompt = tokenizer(STORY).input_ids[:PROMPT_TOKENS]
    assert len(prompt) == PROMPT_TOKENS
    model = lazyload(transformers.AutoModelForCausalLM.from_pretrained, NAME, dtype="float32")
    settings = Settings(device="cpu", threads=arguments.threads, timeout=3600)
    experiment = Experiment(parse(name), settings, model, Prompts(tokenizer, [prompt], NEW_TOKENS), "generation")
    with ExitStack() as stack:
        job = stack.enter_context(experiment.packed(pool))
        eager, *_ = ready(pool, stack, job.as_eager())
        ours, check, _ = ready(pool, stack, job, eager)
        seconds = in_turns({"ours": ours, "eager": eager}, arguments.eager_rounds)
        quality = f"agreement {check.token_agreement:.3f}, KL divergence {check.kl_divergence:.2g}"
        print(f"{name}: {NEW_TOKENS / median(seconds['ours']):.1f} tokens/s, {quality}")
        print(f"{name} / EAGER: {ratio(seconds['eager'], seconds['ours'])}", flush=True)
        for rival in (RIVALS[engine] for engine in RIVALS if name.startswith(engine) and arguments.rounds):
            (folder,) = job.built_folder.glob("model.*")
            theirs = rival(folder, prompt, arguments.threads)
            both = in_turns({"ours": ours, "theirs": theirs}, arguments.rounds)
            print(f"{name} / {rival.__name__}: {ratio(both['theirs'], both['ours'])}", flush=True)
    return median(seconds["eager"]) / median(seconds["ours"]), check.token_agreement


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversions", nargs="*", default=CONVERSIONS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10, help="against the engine's own use")
    parser.add_argument("--eager-rounds", type=int, default=4)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    with closing(Pool()) as pool:
        found = {name: contest(pool, name, tokenizer, arguments) for name in arguments.conversions}
    if good := {name: speedup for name, (speedup, agreement) in found.items() if agreement >= LEAST_AGREEMENT}:
        best = max(good, key=good.get)
        print(f"best with an agreement of at least {LEAST_AGREEMENT}: {best}, {good[best]:.2f} x eager")


if __name__ == "__main__":
    restart_with_the_workers_allocator()
    main()
