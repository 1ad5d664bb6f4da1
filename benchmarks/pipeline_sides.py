"""One side of benchmarks/pipelines.py, in a process of its own. A peer's environment needs nothing of this project.

It answers the rows that are evaluated, and then times one pass over the timed rows for each line that it reads.
"""

import csv
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-base"
RATE, NEW_TOKENS, STEPS = 16_000, 64, 8


def encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu").encode


class Transcriber:
    def __init__(self):
        import transformers

        self.features = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def __call__(self, sound):
        features = self.features(sound, sampling_rate=RATE, return_tensors="pt").input_features
        ids = self.whisper.generate(features, language="en", task="transcribe", max_new_tokens=NEW_TOKENS)
        return self.tokenizer.decode(ids[0], skip_special_tokens=True)


class Painter:
    def __init__(self):
        import diffusers
        import torch

        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(
            sample_size=32,
            block_out_channels=(64, 128),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        # Not a VQModel: a random codebook has near ties, which rounding flips.
        decoder = diffusers.AutoencoderKL(block_out_channels=(32, 64), latent_channels=3, **blocks)
        self.pipeline = diffusers.LDMPipeline(decoder.eval(), unet.eval(), diffusers.DDIMScheduler())
        self.pipeline.set_progress_bar_config(disable=True)

    def __call__(self, seed):
        import torch

        generator = torch.Generator().manual_seed(seed)
        return self.pipeline(num_inference_steps=STEPS, generator=generator, output_type="np").images


ORIGINALS = {"encode": encoder, "transcribe": Transcriber, "paint": Painter}


def openvino_settings(threads):
    """Those that pytest-alma gives OpenVINO, so that every side has the same cores and precision."""
    cores = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    return {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", **cores}


def own_float32(folder, threads, _, file="openvino_model.xml"):
    from sentence_transformers import SentenceTransformer

    if not (folder / "minilm/modules.json").exists():
        SentenceTransformer(MINILM, backend="openvino", model_kwargs={"export": True}).save(str(folder / "minilm"))
    options = {"file_name": f"openvino/{file}", "ov_config": openvino_settings(threads)}
    return SentenceTransformer(str(folder / "minilm"), backend="openvino", model_kwargs=options).encode


def own_int8(folder, threads, calibration):
    from optimum.intel import OVQuantizationConfig
    from sentence_transformers import export_static_quantized_openvino_model

    texts = [text for batch in calibration for text in batch]
    suffix = f"int8_{len(texts)}"
    if not (folder / f"minilm/openvino/openvino_model_{suffix}.xml").exists():
        (data := folder / suffix).mkdir(exist_ok=True)
        with (data / "train.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([text] for text in ["text", *texts])
        export_static_quantized_openvino_model(
            own_float32(folder, threads, calibration).__self__,
            OVQuantizationConfig(num_samples=len(texts)),
            str(folder / "minilm"),
            dataset_name=str(data),
            dataset_config_name="default",
            dataset_split="train",
            column_name="text",
            file_suffix=suffix,
        )
    return own_float32(folder, threads, calibration, f"openvino_model_{suffix}.xml")


def genai(folder, threads, _):
    import openvino_genai

    exported = folder / WHISPER.replace("/", "--")
    if not (exported / "openvino_detokenizer.xml").exists():
        export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", WHISPER]
        export += ["--task", "automatic-speech-recognition-with-past", "--weight-format", "int8", exported]
        subprocess.run(export, check=True)
    pipeline = openvino_genai.WhisperPipeline(str(exported), "CPU", **openvino_settings(threads))
    options = {"language": "<|en|>", "task": "transcribe", "max_new_tokens": NEW_TOKENS}
    return lambda sound: pipeline.generate(sound, **options).texts[0]


def swapped_by_hand(_, threads, __):
    import diffusers
    import openvino
    import torch

    def swap(module, method, example, result):
        class Tensors(torch.nn.Module):
            def forward(self, *tensors):
                return getattr(self.inner, method)(*tensors).sample

        flat = Tensors()
        flat.inner = module
        converted = openvino.convert_model(flat.eval(), example_input=example)
        request = openvino.compile_model(converted, "CPU", openvino_settings(threads)).create_infer_request()

        def run(*tensors):
            return result(torch.from_numpy(request.infer([one.numpy() for one in tensors], share_inputs=True)[0]))

        setattr(module, method, run)

    painter, noise = Painter(), torch.randn(1, 3, 32, 32)
    swap(painter.pipeline.unet, "forward", (noise, torch.tensor(1)), diffusers.models.unets.unet_2d.UNet2DOutput)
    swap(painter.pipeline.vqvae, "decode", (noise,), diffusers.models.autoencoders.vae.DecoderOutput)
    return painter


PEERS = {
    "sentence-transformers' OpenVINO float32": own_float32,
    "sentence-transformers' OpenVINO int8": own_int8,
    "OpenVINO GenAI with int8 weights": genai,
    "OpenVINO swapped in by hand": swapped_by_hand,
}


def main(task, side, folder, threads):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    calibration, evaluated, timed = pickle.load(sys.stdin.buffer)
    function = PEERS[side](Path(folder), int(threads), calibration) if side in PEERS else ORIGINALS[task]()
    if side not in (*PEERS, "eager"):
        import pytest_alma

        function = pytest_alma.load(folder, function, threads=int(threads))

    def say(value):
        pickle.dump(value, answers)
        answers.flush()

    say(list(map(function, evaluated)))
    while sys.stdin.buffer.readline():
        start = time.perf_counter()
        for row in timed:
            function(row)
        say(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
