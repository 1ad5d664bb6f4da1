"""One side of search.py, in a process of its own. It imports only what a program that serves this model would."""

import os
import pickle
import sys
import time

import torch
import transformers


def opened(how, folder, name, head, threads):
    if how == "alma":
        import pytest_alma

        return pytest_alma.load(folder)
    if how == "optimum":
        import optimum.intel

        kind = getattr(optimum.intel, f"OVModelFor{head}")
        return kind.from_pretrained(folder, ov_config={"INFERENCE_NUM_THREADS": threads})
    kind = getattr(transformers, "AutoModel" if head == "FeatureExtraction" else f"AutoModelFor{head}")
    return kind.from_pretrained(name, dtype=torch.float32)


def answer(model, call):
    outputs = model(**call)
    if "past_key_values" in outputs:
        return {"tokens": outputs.logits.argmax(-1)}
    return {name: value.clone() for name, value in outputs.items()}


def seconds(model, calls, length):
    """After a call that takes the caches back from the other sides. With a `length`, the model generates."""
    run = (lambda call: model.generate(**call, do_sample=False, **length)) if length else lambda call: model(**call)
    if not length:
        run(calls[0])
    start = time.perf_counter()
    for call in calls:
        run(call)
    taken = time.perf_counter() - start
    time.sleep(0.05)  # its threads spin for a moment, which would slow the next side
    return taken


def main(how, folder, name, head, threads):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(int(threads))
    model = opened(how, folder, name, head, int(threads))
    while sys.stdin.buffer.peek(1):
        wanted, calls, *rest = pickle.load(sys.stdin.buffer)
        with torch.no_grad():
            pickle.dump(
                seconds(model, calls, *rest) if wanted == "time" else [answer(model, c) for c in calls], answers
            )
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
