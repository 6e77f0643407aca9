"""The host's time for one token of 256 rows, over `model.generate`'s. No GPU can shorten it.

The models are one-layer Llamas of width 16 with 128 tokens, so they cost almost nothing.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from random_models import random_model

from valuetree.decode.backends.choose import verified
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Sample
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Proxy
from valuetree.decode.text.task import Task
from valuetree.models.critics import CriticModel, linear_head
from valuetree.models.heads import TokenHead
from valuetree.storage.manifest import GoalScale

ROWS = 256
TOKENS = 20
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
SHAPE |= {"num_attention_heads": 2}


def random_critic(model: Any) -> CriticModel:
    """Its values have a spread of about 1, as a trained critic's have."""
    parts = torch.randn(1, 16) / 4
    token_head = TokenHead(16, model.get_input_embeddings().weight, 1).requires_grad_(False)
    token_head.up.normal_()
    head = linear_head(parts, torch.zeros(1), parts.device)
    return CriticModel(model, head, parts, torch.ones(1), token_head)


def works() -> dict[str, Callable[[], object]]:
    """Each writes 20 tokens after 256 prompts of 8."""
    model = random_model("llama", **SHAPE)
    prompts = torch.randint(1, 128, (ROWS, 8))
    policy, *small = (LocalPolicy(verified(model), name) for name in ("policy", "proxy", "other"))
    runner = verified(model, random_critic(model))
    proxied = ProxyPolicy(policy, (Proxy(small[0], small[1]),), (Strengths(1.0),))

    def decode(method: Method, roles: Roles) -> None:
        settings = JobSettings(method, roles)
        jobs = [Job(settings, n, Task(ids, TOKENS)) for n, ids in enumerate(prompts.tolist())]
        SharedEngine().in_order(jobs)

    lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    generate = partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), **lengths)
    goal_critic = LocalCritic(runner, GoalScale(slope=1, offset=0))
    return {
        "model.generate": partial(generate, do_sample=True, top_k=50, pad_token_id=0),
        "sample": partial(decode, Sample(top_k=50), Roles(policy)),
        "guided under a proxy": partial(decode, Guided(branching=50), Roles(proxied, goal_critic)),
        "mcts": partial(decode, Mcts(), Roles(policy, LocalCritic(runner))),
    }


def main() -> None:
    """Print each method's median, from timings that are taken in turns on one thread."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    jobs = works()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + options.repeats):  # The first round warms up.
        for name, work in jobs.items():
            started = time.process_time()
            work()
            times[name].append((time.process_time() - started) / TOKENS)
    steps = {name: median(each[1:]) for name, each in times.items()}
    for name, seconds in steps.items():
        print(f"{name:<24}{1000 * seconds:7.1f} ms{seconds / steps['model.generate']:7.2f}")


if __name__ == "__main__":
    main()
