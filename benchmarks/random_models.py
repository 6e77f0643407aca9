"""Random models and prompts, for checks that download nothing."""

from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

LETTERS = "abcdefghijklmnopqrstuvwxyz"
LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 64}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 16},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"] * 2},
}


def random_model(kind: str, **shape: Any) -> Any:
    """A frozen model of this family, always with the same weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shape)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def save_with_tokenizer(model: Any, folder: Path) -> str:
    """The tokenizer has a token for each letter, and numbers the other ids."""
    others = [f"{LETTERS[n % 26]}{n}" for n in range(27, model.config.vocab_size)]
    vocabulary = {token: number for number, token in enumerate(["<eos>", *LETTERS, *others])}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(count: int, shortest: int, longest: int, seed: int = 0) -> list[str]:
    """Strings of letters, each of which is one token."""
    rng = Random(seed)
    return ["".join(rng.choices(LETTERS, k=rng.randint(shortest, longest))) for _ in range(count)]
