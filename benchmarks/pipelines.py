"""Whole pipelines against their peers: python benchmarks/pipelines.py TASK [--help]

  encode      MiniLM's `encode`, in batches of 32 texts. It needs --stsb, the STS Benchmark's development set, with two
              sentences and a score on each line (stsb-en-dev.csv in https://github.com/PhilipMay/stsb-multi-mt).
  transcribe  whisper-base, from sound to text, a sentence at a time. The speech is synthetic: espeak-ng speaks it.
  paint       A small diffusion pipeline with random weights, from a seed to an image.

Ours is the folder that the conversion saves, after `pytest_alma.load`. Each side has a process, and all take turns on
the same cores. The rows that calibrate and tune are neither evaluated nor timed. Converting takes minutes and needs no
quiet machine, so it can be done beforehand with --rounds 0 --save, and timed with --saved.

A peer needs an environment in the folder --peers, where its exports are kept too. In that folder:
  uv venv sentence-transformers
  uv pip install -p sentence-transformers --torch-backend=cpu "sentence-transformers[openvino]" datasets
  uv venv genai
  uv pip install -p genai --torch-backend=cpu optimum-intel nncf openvino-genai
"""

import argparse
import csv
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pipeline_sides as sides
from engine import in_turns, ratio
from scipy import signal, stats

from pytest_alma.backends.shared.processor import sums_can_overflow
from pytest_alma.conversions.selectors import parse
from pytest_alma.processes import environment
from pytest_alma.processes.pool import Pool
from pytest_alma.session.artifacts import Destination
from pytest_alma.session.experiment import Experiment
from pytest_alma.session.outcome import Label
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings
from pytest_alma.system import machine

MAX_DROP, BATCH = 0.01, 32
SPOKEN_TO_TUNE = (
    "The farmer opened the gate and let the horses run across the field before the rain began.",
    "Please put the letters on my table and close the window when you leave the office tonight.",
    "Our teacher said that the history of the city is much older than most people believe.",
)
SPOKEN = (
    "The morning train was late again so we walked along the river to the center of the town.",
    "She found a small wooden box under the stairs and carried it into the kitchen.",
    "Most of the students had never seen the ocean before they came to live on the island.",
    "If the weather is good tomorrow we will take the children to the park after lunch.",
    "The doctor told him to drink more water and to sleep a little longer every night.",
    "A large company is going to build a new factory on the other side of the mountain.",
    "My brother plays the piano every evening while I read the newspaper in the garden.",
    "They could not remember where they had left the car and it was already getting dark.",
    "The government will publish its report on public transport at the end of the year.",
    "You should always check the price of the ticket before you travel to another country.",
    "The old man smiled and asked whether anyone would like another cup of coffee.",
    "We need to finish the project this week because the customer is waiting for an answer.",
    "The museum opens at nine in the morning and stays closed on the first day of the week.",
    "Her father worked in a small shop near the station for more than twenty years.",
    "Nobody expected that the young team would win the last game of the season.",
    "I would like to know how long it takes to drive from here to the airport.",
    "The new bridge will make it much easier for people to reach the hospital.",
    "After dinner they sat by the fire and talked about their plans for the summer.",
    "Scientists have found that many birds return to the same place every spring.",
    "He forgot to bring his key and had to wait outside until his sister came home.",
    "The price of bread and milk has gone up again since the beginning of the winter.",
    "Could you please speak a little more slowly so that everyone can understand you.",
    "The library has a quiet room on the second floor where students can study together.",
    "When the music stopped the whole audience stood up and began to leave the building.",
)


@dataclass
class Rows:
    """Inputs of the pipeline, and what scores its answers to them. More is better."""

    inputs: list
    score: Callable | None = None

    def metric(self, function):
        return self.score(list(map(function, self.inputs)))


@dataclass
class Task:
    """`peers` gives each one's environment, or None for this one. `targets` are the least ratios to other sides."""

    tuning: Rows
    evaluated: Rows
    timed: list
    conversion: str
    score_name: str = ""
    peers: dict = field(default_factory=dict)
    targets: dict = field(default_factory=dict)


def in_batches(texts):
    return [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]


def spearman(scores, answers):
    first, second = np.split(np.concatenate(answers), 2)
    return stats.spearmanr((first * second).sum(1), scores).statistic  # the vectors have a length of 1


def encode(arguments):
    def rows(pairs):
        texts = [pair[column] for column in (0, 1) for pair in pairs]
        return Rows(in_batches(texts), partial(spearman, [float(pair[2]) for pair in pairs]))

    with arguments.stsb.open(newline="", encoding="utf-8") as file:
        pairs = list(csv.reader(file))
    np.random.default_rng(0).shuffle(pairs)
    tuning, evaluated = rows(pairs[:128]), rows(pairs[128:][: arguments.evaluate])
    float32, int8 = (f"sentence-transformers' OpenVINO {precision}" for precision in ("float32", "int8"))
    peers = dict.fromkeys((float32, int8), "sentence-transformers")
    targets = {int8: 1} if sums_can_overflow() else {"eager": 3, int8: 1}
    return Task(tuning, evaluated, evaluated.inputs[:4], "OPENVINO_INT8", "STS-B score", peers, targets)


def spoken(sentence):
    """espeak-ng writes a header of 44 bytes, and then 22,050 samples a second."""
    wave = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", sentence])
    return signal.resample_poly(np.frombuffer(wave[44:], np.int16) / 2**15, sides.RATE, 22_050).astype(np.float32)


def word_accuracy(sentences, answers):
    errors = total = 0
    for pair in zip(sentences, answers, strict=True):
        said, heard = (re.findall(r"[\w']+", text.lower()) for text in pair)
        distances = list(range(len(heard) + 1))
        for word in said:
            above, distances = distances, [distances[0] + 1]
            for at, other in enumerate(heard):
                distances.append(min(above[at] + (word != other), above[at + 1] + 1, distances[at] + 1))
        errors, total = errors + distances[-1], total + len(said)
    return 1 - errors / total


def transcribe(arguments):
    tuning, evaluated = (
        Rows(list(map(spoken, sentences)), partial(word_accuracy, sentences))
        for sentences in (SPOKEN_TO_TUNE, SPOKEN[: arguments.evaluate])
    )
    genai, name = "OpenVINO GenAI with int8 weights", "1 - word error rate on synthetic speech"
    targets = {"eager": 2, genai: 1}
    return Task(tuning, evaluated, evaluated.inputs[:1], "OPENVINO_INT8", name, {genai: "genai"}, targets)


def paint(_):
    by_hand = "OpenVINO swapped in by hand"
    return Task(Rows([0]), Rows([1]), [1], "OPENVINO", peers={by_hand: None}, targets={by_hand: 0.97})


TASKS = {"encode": encode, "transcribe": transcribe, "paint": paint}


def saved(task, name, folder, arguments):
    """The conversion sees only the rows to tune on."""
    batches = [(row,) for row in task.tuning.inputs]
    quality = {"metric": task.tuning.metric, "max_metric_drop": MAX_DROP} if task.tuning.score else {}
    common = {"device": "cpu", "threads": arguments.threads, "timeout": arguments.timeout}
    settings = Settings(calibration=batches, parts="auto", samples_per_call=1, **common, **quality)
    experiment = Experiment(parse(name), settings, sides.ORIGINALS[arguments.task](), batches[:1])
    start = time.perf_counter()
    with closing(Pool()) as pool, closing(Destination.of(str(folder), Path.cwd())) as destination:
        result = Session(pool=pool, timed=False, destination=destination).benchmark(experiment, Label(name))
    print(f"{name} was converted and saved in {time.perf_counter() - start:.0f} s", *result.notes, sep="\n  ")
    for part in result.parts:
        print(f"  {part.name}, {part.share:.0%} of the time: {part.reason or f'{part.speedup:.2f} times as fast'}")
    return result.artifact or sys.exit(f"{name} saved nothing")


def started(stack, python, task, side, folder, arguments):
    """A side's answers, and a function that gives its speed in one turn."""
    variables = environment.for_fork_server(os.environ) | {"CI": "true", "OMP_NUM_THREADS": str(arguments.threads)}
    command = [python, sides.__file__, arguments.task, side, folder, str(arguments.threads)]
    process = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    stack.enter_context(process)

    def ask(message):
        process.stdin.write(message)
        process.stdin.flush()
        if not process.stdout.peek(1):
            sys.exit(f"{side} failed; its error is above")
        return pickle.load(process.stdout)

    def turn():
        time.sleep(0.1)  # the last side's threads spin that long
        return 1 / ask(b"\n")

    return ask(pickle.dumps((task.tuning.inputs, task.evaluated.inputs, task.timed))), turn


def compare(task, ours, arguments):
    places = {"eager": (sys.executable, "")} | {name: (sys.executable, folder) for name, folder in ours.items()}
    for name, own in task.peers.items():
        places[name] = (arguments.peers / own / "bin/python", arguments.peers / own) if own else places["eager"]
    answers, turns = {}, {}
    with ExitStack() as stack:
        for name, (python, folder) in places.items():
            answers[name], turns[name] = started(stack, python, task, name, folder, arguments)
        speeds = in_turns(turns, arguments.rounds)
    for name, given in answers.items():
        if score := task.evaluated.score:
            verdict = "" if score(given) >= score(answers["eager"]) - MAX_DROP else ", which MISSES the limit"
            quality = f"{task.score_name}: {score(given):.4f}{verdict}"
        else:
            quality = f"mean difference from eager's pixels: {abs(np.subtract(given, answers['eager'])).mean():.1e}"
        print(f"{name}: {1000 / median(speeds[name]):.0f} ms a turn; {quality}")
    for name in ours:
        for other in ("eager", *task.peers):
            target = f"; the target is {task.targets[other]}" if other in task.targets else ""
            print(f"{name} / {other}: {ratio(speeds[name], speeds[other])}{target}")
    for name in task.peers:
        print(f"{name} / eager: {ratio(speeds[name], speeds['eager'])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--stsb", type=Path, metavar="FILE", help="the labelled pairs, for encode")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="without it, peers that need one are left out")
    parser.add_argument("--conversions", nargs="*", help="default: OPENVINO_INT8, or OPENVINO for paint")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the converted pipelines here")
    parser.add_argument("--saved", nargs="+", type=Path, default=[], metavar="FOLDER", help="time such folders instead")
    parser.add_argument("--evaluate", type=int, metavar="ROWS", help="use only so many rows, to try this script out")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each conversion")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10, help="with 0, it only converts")
    arguments = parser.parse_args()
    if arguments.task == "encode" and not arguments.stsb:
        parser.error("encode needs --stsb; --help says where to get the file")
    os.environ.update(environment.NO_TELEMETRY)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, machine.allowed_cores()[: arguments.threads])  # the same cores for every side
    print(f"{machine.cpu_name()}, {'without' if sums_can_overflow() else 'with'} VNNI, {arguments.threads} threads")
    task = TASKS[arguments.task](arguments)
    task.peers = {name: own for name, own in task.peers.items() if arguments.peers or not own}
    with tempfile.TemporaryDirectory() as scratch:
        ours = {folder.name: folder for folder in arguments.saved}
        for name in [task.conversion] * (not ours) if arguments.conversions is None else arguments.conversions:
            ours[name] = saved(task, name, arguments.save or Path(scratch), arguments)
            print(f"  it is in {ours[name]}", flush=True)
        if arguments.rounds:
            compare(task, ours, arguments)


if __name__ == "__main__":
    main()
