"""How good AUTO's choice is, what it costs, and whether its figure holds.

    python benchmarks/search.py TEXTS [--models distilbert minilm] [--images FOLDER] [--optimum PYTHON]

TEXTS has one text on each line. Trying the whole catalogue takes hours for each model. The last two models
played no part in the order of the candidates. Given a Python that has optimum-intel, the winner is also
compared with the float and int8 models of `optimum-cli export openvino`, if they are as exact as it has to be.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean, median

import torch
import transformers

# Its name, the classes that load it in transformers and in optimum-intel, and its task.
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", "text"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "", "text"),
    "resnet50": ("microsoft/resnet-50", "ImageClassification", "images"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "generation"),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", "images"),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", "generation"),
}
THREADS, NEW_TOKENS, BATCHES, PROCESSES = 2, 64, 24, 5


def original(key):
    name, head, _ = MODELS[key]
    return getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_pretrained(name).eval()


def batches_for(key, arguments):
    name, _, task = MODELS[key]
    if task == "images":
        from PIL import Image

        processor = transformers.AutoImageProcessor.from_pretrained(name)
        paths = sorted(arguments.images.iterdir())[:BATCHES]
        return [dict(processor(Image.open(path).convert("RGB"), return_tensors="pt")) for path in paths]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [dict(tokenizer(text, return_tensors="pt")) for text in arguments.texts.read_text().splitlines()[:BATCHES]]


def time_here(key, how, folder, calls_file):
    """In a process of its own: the seconds for one pass, and the outputs. `how` is eager, alma or optimum."""
    torch.set_num_threads(THREADS)
    _, head, task = MODELS[key]
    if how == "optimum":
        import optimum.intel

        kind = getattr(optimum.intel, f"OVModelFor{head or 'FeatureExtraction'}")
        model = kind.from_pretrained(folder, ov_config={"INFERENCE_NUM_THREADS": THREADS})
    elif how == "alma":
        import pytest_alma

        model = pytest_alma.load(folder, original(key))
    else:
        model = original(key)

    def answer(call):
        if task != "generation":
            return model(**call)[0]
        made = model.generate(**call, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        return made[:, -NEW_TOKENS:]

    calls, seconds = torch.load(calls_file), []
    with torch.no_grad():
        while len(seconds) < 3 or sum(seconds) < 5:
            start = time.perf_counter()
            outputs = list(map(answer, calls))
            seconds.append(time.perf_counter() - start)
    print(json.dumps([median(seconds[1:]), [one.flatten().tolist() for one in outputs]]))


def in_fresh_processes(key, sides, calls_file):
    """For each side, its speed-up over eager, and how far its outputs are from eager's. The sides take turns."""
    sides = {"eager": (sys.executable, "eager", ""), **sides}
    runs = {name: [] for name in sides}
    for number in range(PROCESSES):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            python, how, folder = sides[name]
            printed = subprocess.check_output([python, __file__, "--time", key, how, folder, calls_file], text=True)
            runs[name].append(json.loads(printed.splitlines()[-1]))

    def distance(own, right):
        own, right = torch.tensor(own), torch.tensor(right)
        return float(
            (own != right).float().mean() if MODELS[key][2] == "generation" else (own - right).norm() / right.norm()
        )

    eager = runs.pop("eager")
    return {
        name: (
            median(theirs[0] / ours[0] for ours, theirs in zip(own, eager, strict=True)),
            max(map(distance, own[0][1], eager[0][1])),
        )
        for name, own in runs.items()
    }


def compare(key, arguments, scratch):
    """Prints the model's figures, and returns the winner's speed-up."""
    from pytest_alma.conversions import selectors
    from pytest_alma.scenarios import GENERATION, INFERENCE
    from pytest_alma.scenarios.generation.prompts import Prompts
    from pytest_alma.search import fitness
    from pytest_alma.session.artifacts import Destination
    from pytest_alma.session.experiment import Experiment
    from pytest_alma.session.session import Session
    from pytest_alma.settings import Settings

    name, _, task = MODELS[key]
    model, calls = original(key), batches_for(key, arguments)
    spec, batches = INFERENCE, calls
    if task == "generation":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        spec, batches = GENERATION, Prompts(tokenizer, [call["input_ids"][0] for call in calls], NEW_TOKENS)
    given = {"device": "cpu", "threads": THREADS, "dynamic_shapes": task == "text", "cold_cache": True}
    settings = Settings(**spec.defaults, **given, search_time=arguments.search_time)

    def timed(session, names):
        start = time.perf_counter()
        with closing(session):
            experiments = (Experiment(selectors.parse(one), settings, model, batches, spec.name) for one in names)
            results = [session.run(experiment).result for experiment in experiments]
            results = [session.destination.publish(one) if session.destination else one for one in results]
        return results, time.perf_counter() - start

    (auto,), seconds = timed(Session(), ["AUTO"])
    everything, all_seconds = timed(Session(explains=False), selectors.listed_names())
    best = max((one for one in everything if not fitness.objection(one)), key=lambda one: one.speedup)
    print(f"\n{key}, on {auto.machine.cpu}: {auto.chosen} at {auto.speedup:.2f} times eager")
    print(
        f"  the winner / the best of the catalogue, {best.conversion}: {auto.speedup / best.speedup:.3f} (0.95 or more)"
    )
    print(f"  its time / that of trying all: {seconds / all_seconds:.3f} (0.25 or less)")
    print(f"  its time / search_time: {seconds / arguments.search_time:.3f} (1.1 or less)")

    (saved,), _ = timed(Session(destination=Destination.of("models", scratch)), ["AUTO"])
    sides = {"alma": (sys.executable, "alma", saved.artifact)} if saved.artifact else {}
    for weights in ("fp32", "int8") if arguments.optimum else ():
        export = ["export", "openvino", f"--model={name}", f"--weight-format={weights}", scratch / weights]
        subprocess.run([arguments.optimum.with_name("optimum-cli"), *export], check=True)
        sides[weights] = arguments.optimum, "optimum", scratch / weights
    torch.save(calls[: 2 if task == "generation" else None], scratch / "calls.pt")
    fresh = in_fresh_processes(key, sides, scratch / "calls.pt")
    own, _ = fresh.pop("alma", (1.0, 0.0))
    print(
        f"  {saved.chosen}'s speed-up in a fresh process / the reported one: {own / saved.speedup:.3f} (0.95 to 1.05)"
    )
    for weights, (speedup, distance) in fresh.items():
        verdict = "1.0 or more" if distance <= saved.error_budget else "which is not exact enough to count"
        print(f"  the winner / optimum's {weights}, {distance:.3g} from eager: {own / speedup:.3f} ({verdict})")
    return auto.speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--optimum", type=Path, metavar="PYTHON")
    parser.add_argument("--search-time", type=float, default=300)
    arguments = parser.parse_args()
    if arguments.images is None and any(MODELS[key][2] == "images" for key in arguments.models):
        parser.error("a model of images needs --images")
    speedups = []
    for key in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            speedups.append(compare(key, arguments, Path(scratch)))
    print(f"\nThe winners / eager, the geometric mean: {geometric_mean(speedups):.2f} (4 or more, with VNNI)")


if __name__ == "__main__":
    time_here(*sys.argv[2:]) if sys.argv[1:2] == ["--time"] else main()
