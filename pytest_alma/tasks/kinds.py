"""The tasks that are known, and which of them a transformers model is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

TEXT, IMAGES, SOUND = "text", "images", "sound"


@dataclass(frozen=True)
class Task:
    """`heads` end the names of the Auto classes that load it, as in AutoModelForCTC. It takes any `medium` if None."""

    name: str
    medium: str | None
    heads: tuple[str, ...] = ()


TEXT_CLASSIFICATION = Task("text-classification", TEXT, ("SequenceClassification",))
TOKEN_CLASSIFICATION = Task("token-classification", TEXT, ("TokenClassification",))
EMBEDDINGS = Task("embeddings", None)
SPEECH = Task("speech", SOUND, ("SpeechSeq2Seq", "CTC"))
TEXT_GENERATION = Task("text-generation", TEXT, ("Seq2SeqLM", "CausalLM"))
IMAGE_CLASSIFICATION = Task("image-classification", IMAGES, ("ImageClassification",))
OTHER = Task("other", None)
TASKS = {
    one.name: one
    for one in (
        TEXT_CLASSIFICATION,
        TOKEN_CLASSIFICATION,
        EMBEDDINGS,
        SPEECH,
        TEXT_GENERATION,
        IMAGE_CLASSIFICATION,
        OTHER,
    )
}


def of(config: Any, architecture: str | None) -> Task:
    """By the class that the model was saved from. One without a head gives embeddings."""
    if found := next((task for task in TASKS.values() if head_of(task, config, architecture)), None):
        return found
    return EMBEDDINGS if _is_loaded_by("", config, architecture) else OTHER


def head_of(task: Task, config: Any, architecture: str | None) -> str | None:
    return next((head for head in task.heads if _is_loaded_by(head, config, architecture)), None)


def auto_class(head: str) -> str:
    return f"AutoModelFor{head}" if head else "AutoModel"


def processor_class(task: Task, medium: str) -> str:
    """Only a model that writes down what it hears comes with a tokenizer for that."""
    for_sound = "AutoProcessor" if task is SPEECH else "AutoFeatureExtractor"
    return {TEXT: "AutoTokenizer", IMAGES: "AutoImageProcessor", SOUND: for_sound}[medium]


def _is_loaded_by(head: str, config: Any, architecture: str | None) -> bool:
    import transformers

    if own := getattr(config, "auto_map", {}).get(auto_class(head)):
        return bool(own.rpartition(".")[2] == architecture)
    classes = getattr(transformers, auto_class(head))._model_mapping._model_mapping.get(config.model_type, ())
    return architecture in ([classes] if isinstance(classes, str) else classes)
