"""From a Hugging Face name to a file to serve. Run it with --alma-report --alma-save=models."""

from pathlib import Path
from statistics import mean

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# A few made-up, model-labelled reviews, each after its label. Use some hundreds of your own.
REVIEWS = [line.split("\t") for line in Path(__file__).with_name("reviews.tsv").read_text().splitlines()]


@pytest.mark.conversions("EAGER", "ONNX_CPU", "ONNX_INT8_TUNED", "OPENVINO_INT8", max_metric_drop=0.01)
def test_sentiment(alma):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    labelled = [(tokenizer(text, return_tensors="pt"), int(label)) for label, text in REVIEWS]
    batches = [batch for batch, _ in labelled]

    def accuracy(model):
        return mean(model(**batch).logits.argmax().item() == label for batch, label in labelled[16:])

    alma.run(model, batches[-3:], calibration=batches[:16], metric=accuracy, dynamic_shapes=True)
