"""Random models, prompts and runs, for checks that download nothing."""

import json
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

LETTERS = "abcdefghijklmnopqrstuvwxyz"
LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 64}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
GOAL = {"critic_steps": 1, "critic_target": "goal", "goal_threshold": 1}
"""With the reward `odd_vowels`, these settings leave a run with a goal critic."""


def random_model(kind: str, device: torch.device | str = "cpu", /, **shape: Any) -> Any:
    """A frozen model of this family, built on the device, always with the same weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.eval().requires_grad_(False)


def letter_tokenizer(size: int) -> Any:
    """It has a token for each letter, and numbers the other ids."""
    others = [f"{LETTERS[n % 26]}{n}" for n in range(27, size)]
    vocabulary = {token: number for number, token in enumerate(["<eos>", *LETTERS, *others])}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


def save_with_tokenizer(model: Any, folder: Path) -> str:
    """Returns the folder, as a model's name."""
    letter_tokenizer(model.config.vocab_size).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(count: int, shortest: int, longest: int, seed: int = 0) -> list[str]:
    """Strings of letters, each of which is one token."""
    rng = Random(seed)
    return ["".join(rng.choices(LETTERS, k=rng.randint(shortest, longest))) for _ in range(count)]


def odd_vowels(completions: list[str]) -> list[int]:
    """A reward that half of the texts of any length get."""
    return [sum(map(text.count, "aeiou")) % 2 for text in completions]


def metrics(run: Path) -> list[dict[str, Any]]:
    """A run's figures, by step."""
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
