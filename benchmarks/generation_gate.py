"""Does the gate catch, and name, a 10% slowdown of the prompt alone and of decoding alone?

python benchmarks/generation_gate.py [unchanged] [prompt] [decoding]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gate_project import git
from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = """\
import time

import transformers

SLOWED = {slowed!r}


class Model(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, logits_to_keep=0, **kwargs):
        start = time.perf_counter()
        output = super().forward(input_ids, attention_mask, position_ids, logits_to_keep=logits_to_keep, **kwargs)
        if SLOWED == ("prompt" if input_ids.shape[1] > 1 else "decoding"):
            end = start + {factor} * (time.perf_counter() - start)
            while time.perf_counter() < end:
                pass
        return output
"""
TEST = """\
from model import Model
from pytest_alma import lazyload
from transformers import AutoTokenizer

NAME = {folder!r}


def test_chat(alma):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The night train to the coast was late again, so we walked. " * 12).input_ids[:{prompt}]
    alma.generate(lazyload(Model.from_pretrained, NAME, dtype="float32"), tokenizer, [prompt], max_new_tokens={tokens})
"""


def downloaded() -> str:
    """Read once, so that no timed run is the one that waits for the network or the disk."""
    folder = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    Path(folder, "model.safetensors").read_bytes()
    return folder


def gated(
    slowed: str, tokens: int = 64, prompt: int = 128, extra: float = 0.1, threads: int = 2, **variables: str
) -> tuple[float, dict]:
    """The wall time and the result. The model's file differs in every case, so the item is always timed."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = .\nalma_device = cpu\nalma_threads = {threads}\n")
        (folder / "test_chat.py").write_text(TEST.format(folder=downloaded(), tokens=tokens, prompt=prompt))
        (folder / "model.py").write_text(MODEL.format(slowed=None, factor=1 + extra))
        git(folder, "init", "--initial-branch=main")
        git(folder, "add", ".")
        git(folder, "commit", "--message", "before")
        (folder / "model.py").write_text(MODEL.format(slowed=slowed, factor=1 + extra))
        start = time.perf_counter()
        command = [sys.executable, "-m", "pytest", "--alma-against=main", "--alma-output=results.json"]
        code = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True).returncode
        seconds = round(time.perf_counter() - start, 1)
        (result,) = json.loads((folder / "results.json").read_text())["results"]
    if not (result["comparison"] or {}).get("pairs"):
        sys.exit(f"the item was not timed against the ref: {result['reason'] or result['comparison']}")
    print(f"{slowed}: exit code {code} after {seconds:.0f} s, verdict {result['verdict']}")
    for figure in result["comparison"]["figures"]:
        if figure["limit"]:
            print(f"  {figure['name']}: {figure['outcome']}, {figure['change']:+.1%}")
    print(result["reason"] or "passed", flush=True)
    return seconds, result


if __name__ == "__main__":
    for case in sys.argv[1:] or ["unchanged", "prompt", "decoding"]:
        gated(case)
