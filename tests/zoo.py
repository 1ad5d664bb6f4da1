"""Small models for the tests, each with batches that it takes."""

import torch
from torch import nn


def cnn():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, 16),
    )
    return model, [torch.randn(4, 3, 16, 16) for _ in range(3)]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 128)
        self.layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor):
        hidden = self.layer(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return {"hidden": hidden, "pooled": hidden.mean(1)}


def encoder():
    torch.manual_seed(0)
    mask = (torch.arange(16) < torch.tensor([[16], [12], [9], [16]])).long()
    return Encoder(), [{"input_ids": torch.randint(100, (4, 16)), "attention_mask": mask} for _ in range(3)]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), [torch.randn(4, 8) for _ in range(2)]


class Scorer(nn.Module):
    """Its inputs have one shape and type, so only the outputs show when they are mixed up."""

    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(100, 32), nn.Embedding(100, 32)
        self.mix, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, input_ids: torch.Tensor, token_type_ids: torch.Tensor, scale: float = 1.0):
        hidden = self.mix(self.words(input_ids) + self.kinds(token_type_ids)).relu()
        return {"logits": self.head(hidden.mean(1)) * scale, "hidden": hidden}


def scorer():
    torch.manual_seed(0)
    names = ("input_ids", "token_type_ids")
    return Scorer(), [{name: torch.randint(100, (4, length)) for name in names} for length in (6, 9)]


def llama(**changes):
    """Untrained, with weights large enough that its tokens depend on the prompt and on their positions."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | changes, initializer_range=0.2))


def t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0)
    return transformers.T5ForConditionalGeneration(config)
