"""The models that are timed. TRL's environment reads this file, so it imports nothing of ours."""

from typing import Any

import torch
import transformers

REAL = "distilbert/distilgpt2"
SIZES = {  # Layers, width and heads.
    "distilgpt2": None,
    "gpt2": (12, 768, 12),
    "gpt2-medium": (24, 1024, 16),
    "gpt2-large": (36, 1280, 20),
    "gpt2-xl": (48, 1600, 25),
}


def tokenizer() -> Any:
    """GPT-2's, which every size shares."""
    return transformers.AutoTokenizer.from_pretrained(REAL)


def language_model(
    size: str, dtype: str, auto: Any = transformers.AutoModelForCausalLM, **options: Any
) -> Any:
    """The real distilgpt2, or a random model of a larger size."""
    torch.manual_seed(0)
    shape = SIZES[size]
    if shape is None:
        return auto.from_pretrained(REAL, dtype=getattr(torch, dtype), **options).eval()
    layers, width, heads = shape
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=heads, **options)
    return auto.from_config(config, dtype=getattr(torch, dtype)).eval()
