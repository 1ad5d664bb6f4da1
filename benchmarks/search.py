"""How good the choice of `pytest-alma optimize` is, what it costs, and whether its figure holds.

    python benchmarks/search.py --texts FILE --images FOLDER [--models distilbert] [--optimum PYTHON] [--catalogue]

FILE has one text on each line. The last two models played no part in the making of the search. Given a Python that has
optimum-intel, the winner is also compared with the float and int8 models of `optimum-cli export openvino`, which count
if they agree with the original as well as the winner has to. --catalogue tries every conversion, which takes an hour
for the smallest model, or only those that its selectors name.
"""

import argparse
import logging
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from types import SimpleNamespace

import torch
from engine import in_turns, ratio

import pytest_alma
from pytest_alma.conversions import selectors
from pytest_alma.jobs import sampling
from pytest_alma.results import results_file
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.search import fitness
from pytest_alma.session.outcome import Label
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings
from pytest_alma.tasks import plan as plans

# Its name, the end of the name of the class that loads it, and the argument that has its data.
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", "texts"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "FeatureExtraction", "texts"),
    "resnet50": ("microsoft/resnet-50", "ImageClassification", "images"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "texts"),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", "texts"),
    "e5": ("intfloat/e5-small-v2", "FeatureExtraction", "texts"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "FeatureExtraction", "texts"),
}
OPTIMUM_TASKS = {
    "SequenceClassification": "text-classification",
    "FeatureExtraction": "feature-extraction",
    "ImageClassification": "image-classification",
    "CausalLM": "text-generation-with-past",
}
THREADS, NEW_TOKENS, TIMED_BATCHES = 2, 32, 8
LENGTH = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}


def optimized(name, data, folder, search_time):
    """The command's result, and the samples that it used. Its caches are empty."""
    flags = [f"--data={data}", f"--search-time={search_time}", f"--threads={THREADS}", "--device=cpu"]
    flags += [f"--max-new-tokens={NEW_TOKENS}", f"--save={folder / 'alma'}", f"--write-test={folder / 'test_it.py'}"]
    command = [Path(sys.executable).with_name("pytest-alma"), "optimize", name, *flags, f"--output={folder}/r.json"]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"PYTEST_ALMA_CACHE": str(folder / "cache")}, check=False)
    seconds, (result,) = time.perf_counter() - start, results_file.load(folder / "r.json").results
    samples = result.artifact and re.search(r"samples=(\d+)", (folder / "test_it.py").read_text())
    return result, seconds, int(samples[1]) if samples else None


def catalogue(prepared, names, folder, timeout):
    """Each conversion as an ordinary item within the same limits, with no saving and no search for a fault."""
    os.environ["PYTEST_ALMA_CACHE"] = str(folder / "cache-of-all")
    experiment = plans.of(prepared, None, 1e9, NEW_TOKENS).experiment({"device": "cpu", "threads": THREADS})
    usual = {"max_time": Settings.max_time, "timeout": timeout, **experiment.spec.defaults}
    experiment = replace(experiment, settings=replace(experiment.settings, **usual))
    start, results = time.perf_counter(), {}
    with closing(Session(explains=False)) as session:
        for name in names:
            result = session.run(replace(experiment, conversion=selectors.parse(name)), Label(name, "all")).result
            if result.status != "skipped":
                results[name] = result
                said = (result.reason or getattr(fitness.objection(result), "reason", ""))[:100]
                print(
                    f"    {name}: {result.speedup or 0:.2f} after {time.perf_counter() - start:.0f} s {said}",
                    flush=True,
                )
    return results, time.perf_counter() - start


def calls_of(prepared, generates):
    """Those to time, those that show the quality, and for a generator the original's texts, which it is to read."""
    if not generates:
        batches = prepared.batches
        timed = [batches[at].kwargs for at in sampling.spread(list(map(sampling.size_of, batches)), TIMED_BATCHES)]
        return timed, [call.kwargs for call in prepared.unseen.calls], None
    prompts = Prompts(prepared.tokenizer, prepared.prompts, NEW_TOKENS)
    rows = prompts.as_data(Settings(), calibrates=False).timing.batches
    ids = [torch.tensor([row]) for row in rows]
    made = [prepared.model.generate(one, do_sample=False, **LENGTH) for one in ids]
    return [with_mask(one) for one in ids], [with_mask(one[:, :-1]) for one in made], made


def with_mask(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def started(stack, python, *arguments):
    script = Path(__file__).with_name("search_side.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return stack.enter_context(subprocess.Popen([python, script, *map(str, arguments)], **pipes))


def asked(process, request):
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def agreement(prepared, process, judged, made):
    outputs = iter(asked(process, ("answer", judged)))
    if made is None:
        return prepared.unseen(lambda **_: SimpleNamespace(**next(outputs)))
    hits = [next(outputs)["tokens"][0, -NEW_TOKENS:] == one[0, -NEW_TOKENS:] for one in made]
    return float(torch.cat(hits).float().mean())


def in_fresh_processes(key, prepared, sides, arguments):
    """The seconds of each side's turns, and the agreement of the peers. Each process has a bias of its own."""
    name, head, _ = MODELS[key]
    timed, judged, made = calls_of(prepared, head == "CausalLM")
    request = ("time", timed, LENGTH if made else None)
    seconds, agreements = {side: [] for side in sides}, {}
    for _ in range(arguments.processes):
        with ExitStack() as stack:
            running = {side: started(stack, *how, name, head, THREADS) for side, how in sides.items()}
            for side, process in running.items():
                asked(process, request)
                if side.startswith("optimum") and side not in agreements:
                    agreements[side] = agreement(prepared, process, judged, made)
            turns = {side: lambda process=process: asked(process, request) for side, process in running.items()}
            for side, taken in in_turns(turns, max(2, arguments.rounds // (4 if made else 1))).items():
                seconds[side] += taken
    return seconds, agreements


def compare(key, arguments, folder):
    """Prints the model's figures, and returns the winner's speed-up."""
    name, head, kind = MODELS[key]
    data = getattr(arguments, kind)
    auto, whole, samples = optimized(name, data, folder, arguments.search_time)
    print(f"\n{key}, on {auto.machine.cpu}: {auto.chosen} at {auto.speedup:.2f} times eager")
    print(f"  the search's time / search_time: {auto.total_elapsed_time / arguments.search_time:.3f} (1.1 or less)")
    print(f"  the whole command took {whole:.0f} s", flush=True)
    prepared = pytest_alma.prepare(name, data, samples=samples)
    sides = {"eager": (sys.executable, "eager", "")}
    sides["alma"] = (sys.executable, "alma", auto.artifact) if auto.artifact else sides["eager"]
    for weights in ("fp32", "int8") if arguments.optimum else ():
        flags = [f"--model={name}", f"--task={OPTIMUM_TASKS[head]}", "--library=transformers"]
        export = [
            arguments.optimum.with_name("optimum-cli"),
            "export",
            "openvino",
            *flags,
            f"--weight-format={weights}",
        ]
        subprocess.run([*export, folder / weights], check=True, capture_output=True)
        sides[f"optimum's {weights}"] = arguments.optimum, "optimum", folder / weights
    seconds, agreements = in_fresh_processes(key, prepared, sides, arguments)
    print(f"  a pass in a fresh process: {', '.join(f'{side} {median(own):.3f} s' for side, own in seconds.items())}")
    scaled = [one * auto.speedup for one in seconds["alma"]]
    print(f"  its speed-up in a fresh process / the reported one: {ratio(seconds['eager'], scaled)} (0.95 to 1.05)")
    for side, value in agreements.items():
        verdict = "1.0 or more" if value >= prepared.measure.least else "it does not agree well enough to count"
        print(f"  the winner / {side}, which agrees {value:.4f}: {ratio(seconds[side], seconds['alma'])} ({verdict})")
    if arguments.catalogue is not None:
        chosen = [one.name for text in arguments.catalogue for one in selectors.select(text)]
        names = dict.fromkeys([*(chosen or selectors.listed_names()), auto.chosen])
        results, all_seconds = catalogue(prepared, names, folder, arguments.timeout)
        best = max((one for one in results.values() if not fitness.objection(one)), key=lambda one: one.speedup)
        share = results[auto.chosen].speedup / best.speedup
        print(f"  the winner / the best of all {len(results)}, {best.conversion}: {share:.3f} (0.95 or more)")
        print(f"  the command's time / that of trying all: {whole / all_seconds:.3f} (0.25 or less)")
    return auto.speedup


def main():
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimum", type=Path, metavar="PYTHON")
    parser.add_argument("--catalogue", nargs="*", metavar="SELECTOR")
    parser.add_argument("--timeout", type=float, default=600, help="for each conversion of the catalogue")
    parser.add_argument("--search-time", type=float, default=300)
    parser.add_argument("--processes", type=int, default=3, help="fresh processes for each side")
    parser.add_argument("--rounds", type=int, default=8, help="in each set of processes")
    arguments = parser.parse_args()
    if lacking := {MODELS[key][2] for key in arguments.models if getattr(arguments, MODELS[key][2]) is None}:
        parser.error(f"these models need --{' and --'.join(sorted(lacking))}")
    speedups = []
    for key in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            speedups.append(compare(key, arguments, Path(scratch)))
    print(f"\nThe winners / eager, the geometric mean: {geometric_mean(speedups):.2f} (4 or more, with VNNI)")


if __name__ == "__main__":
    main()
