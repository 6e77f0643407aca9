"""The models that are timed. This file is also read from TRL's environment, so it imports nothing of ours."""

from typing import Any

import torch
import transformers

REAL = "distilbert/distilgpt2"
SIZES = {
    "distilgpt2": None,
    "gpt2": (12, 768, 12),
    "gpt2-medium": (24, 1024, 16),
    "gpt2-large": (36, 1280, 20),
    "gpt2-xl": (48, 1600, 25),
}


def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(REAL)


def language_model(size: str, dtype: str, auto: Any = transformers.AutoModelForCausalLM, **options: Any) -> Any:
    torch.manual_seed(0)
    if (shape := SIZES[size]) is None:
        return auto.from_pretrained(REAL, dtype=getattr(torch, dtype), **options).eval()
    config = transformers.GPT2Config(n_layer=shape[0], n_embd=shape[1], n_head=shape[2], **options)
    return auto.from_config(config, dtype=getattr(torch, dtype)).eval()
