"""Whisper as it is shipped: from sound to text. The speech is synthetic, so that it needs no recordings."""

import difflib
import re
import shutil
import subprocess

import numpy as np
import pytest

import pytest_alma

transformers = pytest.importorskip("transformers", reason='pip install "pytest-alma[examples]"')
pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="install espeak-ng, which speaks the sentences")

NAME, RATE = "openai/whisper-tiny", 16_000
# A real test needs some minutes of speech, so that one word does not decide it.
SAID = ["the morning train was late again", "she carried the small box into the kitchen"]


class Transcriber:
    def __init__(self):
        self.processor = transformers.WhisperProcessor.from_pretrained(NAME)
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)

    def __call__(self, sounds):
        features = self.processor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
        ids = self.whisper.generate(features, language="en", max_new_tokens=64)
        return self.processor.batch_decode(ids, skip_special_tokens=True)


def spoken(sentence):
    """espeak-ng writes a header of 44 bytes, and then 22,050 samples a second."""
    wave = subprocess.run(["espeak-ng", "-s", "140", "--stdout", sentence], capture_output=True, check=True).stdout
    samples = np.frombuffer(wave[44:], np.int16) / 2**15
    return np.interp(np.arange(0, len(samples), 22050 / RATE), np.arange(len(samples)), samples).astype(np.float32)


def words_right(transcribe):
    heard = re.findall(r"\w+", " ".join(transcribe(list(map(spoken, SAID)))).lower())
    return difflib.SequenceMatcher(None, heard, " ".join(SAID).split()).ratio()


@pytest.mark.conversions(
    "EAGER", "ONNX_INT8_DYNAMIC", "OPENVINO", "OPENVINO_INT8", max_metric_drop=0.1, samples_per_call=1
)
def test_whisper(alma):
    timed, calibration = [([spoken("We will walk along the river.")],)], [([spoken("Please close the window.")],)]
    result = alma.run(Transcriber(), timed, calibration=calibration, metric=words_right)
    if result.artifact:  # with --alma-save
        assert words_right(pytest_alma.load(result.artifact, Transcriber())) == pytest.approx(result.metric)
