"""What the first pins lack, through the public API and the command line alone.

fixtures/pins-2.json holds what commit dfa07ee gave for these functions. Never edit it.
"""

import contextlib
import io
import json
from pathlib import Path

import torch
import transformers

import valuetree
from tests.released.pins import PROMPTS, TRAINING, metrics, save_model, vowels
from valuetree.cli import main

LOOKAHEAD = f"{Path(__file__).parents[2] / 'examples/lookahead.py'}:Lookahead"
CRITIC_STEPS = {
    "plain": {"critic_steps": 2},
    "guided": {"critic_steps": 2, "critic_top_k": 8, "critic_strength": 3, "lr_schedule": "linear"},
}
DECODINGS = [
    ("guided", {}),
    ("guided", {"strength": 60, "branching": 6, "ban_eos": True}),
    ("guided", {"strength": 60, "mix": [0.1, 2]}),
    ("mcts", {"simulations": 6, "branching": 4, "mix": [0.1, 2]}),
    ("stepwise-value", {"branching": 4, "anneal": True, "mix": [2, 0]}),
    ("best-of-n", {"candidates": 3, "mix": [0.1, 2]}),
    ("block-search", {"block_tokens": 2}),
    ("block-search", {"block_end": "e", "num_beams": 3, "top_k": 8}),
    ("vote", {"candidates": 5, "answer": "[a-e]"}),
    ("vote", {"candidates": 5, "answer": "[a-e]", "guide": "critic"}),
    ("sample", {"stop": ["e", "ab"]}),
    ("plug-in", {"width": 3, "depth": 1}),
]


def spaces(completions):
    return [text.count(" ") + 0.1 * len(set(text)) for text in completions]


def token_ids(decoder, method, **settings):
    method = LOOKAHEAD if method == "plug-in" else method
    return [row["token_ids"] for row in decoder.decode(PROMPTS, method, samples=2, **settings)]


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(argument) for argument in arguments]) == 0
    return printed.getvalue()


def with_the_logits_processor(decoder, model):
    writer = transformers.AutoModelForCausalLM.from_pretrained(model)
    processor = decoder.logits_processor(strength=60, branching=8, mix=[1, 2])
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    prompts = torch.tensor([[5, 6, 7], [9, 4, 3]])
    mask = torch.ones_like(prompts)
    written = writer.generate(prompts, attention_mask=mask, logits_processor=[processor], **options)
    return written.tolist()


def results(kind, folder):
    model = save_model(kind, 0, folder / "model")
    reward = {vowels: 1.5, spaces: -0.5}
    runs = {
        name: valuetree.train_ppo(model, PROMPTS, reward, folder / name, **TRAINING | changes)
        for name, changes in CRITIC_STEPS.items()
    }
    run = runs["guided"]
    decoder = valuetree.Decoder(run)
    tokens = {
        f"{method} {settings}": token_ids(decoder, method, **settings)
        for method, settings in DECODINGS
    }
    tokens["logits processor"] = with_the_logits_processor(decoder, model)
    beside = valuetree.Decoder(model, critic=run)
    tokens["critic beside a model"] = token_ids(beside, "guided", strength=60, max_new_tokens=6)
    for name, flags in (("export", []), ("merged export", ["--merge"])):
        command("export", "--checkpoint", run, "--output_dir", folder / name, *flags)
        tokens[name] = token_ids(valuetree.Decoder(folder / name), "guided", strength=60)
    streams = {
        method: list(decoder.stream(PROMPTS[0], method, seed=3, ban_eos=True))
        for method in ("sample", "guided", "mcts", "best-of-n", "block-search")
    }
    flags = ["--method", "guided", "--strength", 60, "--mix", "1,3", "--prompt", PROMPTS[0]]
    streams["command"] = [command("decode", "--checkpoint", run, *flags)]
    return {
        "metrics": {name: metrics(each) for name, each in runs.items()},
        "tokens": tokens,
        "streams": streams,
        "values": decoder.values(PROMPTS[:2], [" sat", [4, 5]], mix=[1, 2]),
        "identity": json.loads((run / "run.json").read_text())["identity"],
    }
