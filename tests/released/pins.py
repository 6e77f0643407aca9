"""Seeded results on tiny models, through the public API alone, which any release can compute.

fixtures/pins.json holds what commit a54c82d gave for these functions. Never edit it.
"""

import json
from pathlib import Path

import torch
import transformers

import valuetree

TOKENIZER = Path(__file__).parents[1] / "fixtures/format-1/run/base"
PROMPTS = [
    "the cat",
    "a",
    "it was a dark and stormy night, and the rain fell in torrents, except at intervals",
]
TRAINING = {
    "steps": 2,
    "episodes_per_step": 8,
    "max_new_tokens": 6,
    "calibration_episodes": 8,
    "learning_rate": 1e-2,
}
TRAININGS = {
    "lora": {},
    "full": {"lora": False, "learning_rate": 1e-3},
    "bootstrapped": {
        "value_lam": 0.8,
        "gamma": 0.9,
        "epochs": 2,
        "temperature": 0.8,
        "lr_schedule": "linear",
    },
}
DECODINGS = [
    ("greedy", {}),
    ("sample", {}),
    ("sample", {"top_p": 0.7}),
    ("sample", {"top_k": 5, "temperature": 1.5, "ban_eos": True}),
    ("sample", {"typical_p": 0.8, "min_p": 0.02}),
    ("best-of-n", {"candidates": 4}),
    ("best-of-n", {"candidates": 4, "guide": "reward", "top_p": 0.8}),
    ("stepwise-value", {"branching": 5, "policy_weight": 0.5}),
    ("mcts", {"simulations": 8, "branching": 4}),
    ("mcts", {"simulations": 8, "branching": 4, "kl_term": True, "terminal_reward": True}),
    ("mcts", {"simulations": 6, "branching": 4, "guide": "reward"}),
    ("steer", {"accept": 3, "keep": 2, "floor": 0.05}),
    ("contrastive-decoding", {"num_beams": 3}),
    ("contrastive-decoding", {"do_sample": True, "amateur_context": "full"}),
    ("contrastive-search", {}),
]


def vowels(completions):
    return [sum(letter in "aeiou" for letter in text) for text in completions]


def save_model(kind, seed, folder):
    """Its weights come from the seed alone, whatever transformers would draw."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    }
    shape |= {"intermediate_size": 24, "num_key_value_heads": 2} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape
    )
    model, generator = (
        transformers.AutoModelForCausalLM.from_config(config),
        torch.Generator().manual_seed(seed),
    )
    for name, weight in sorted(model.named_parameters()):
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data = 0.6 * torch.rand(weight.shape, generator=generator) - 0.3 + is_gain
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def metrics(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [row | {"seconds": 0} for row in rows]


def results(kind, folder):
    model, amateur = (
        save_model(kind, 0, folder / "model"),
        save_model("gpt2", 1, folder / "amateur"),
    )
    runs = {
        name: valuetree.train_ppo(model, PROMPTS, vowels, folder / name, **TRAINING | changes)
        for name, changes in TRAININGS.items()
    }
    runs["refit"] = valuetree.fit_critic(
        runs["lora"], PROMPTS, vowels, steps=2, episodes_per_step=8, top_p=0.9
    )
    decoder = valuetree.Decoder(runs["lora"], amateur=amateur, reward=vowels)
    tokens = {
        f"{method} {settings}": [
            row["token_ids"] for row in decoder.decode(PROMPTS, method, samples=2, **settings)
        ]
        for method, settings in DECODINGS
    }
    calibrated = valuetree.Decoder(model, reward=vowels).decode(
        PROMPTS, "mcts", guide="reward", max_new_tokens=4
    )
    tokens["calibrated"] = [row["token_ids"] for row in calibrated]
    return {"metrics": {name: metrics(run) for name, run in runs.items()}, "tokens": tokens}
