"""The models and prompts that `speed.py` times, and how it times them."""

import argparse
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
from sizes import language_model, tokenizer

from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import read_prompts
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Counters
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.base import Method
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.text.task import Task
from valuetree.load import Models
from valuetree.models.critics import CriticModel, linear_head
from valuetree.models.inference import for_inference
from valuetree.networks import Networks
from valuetree.runtime.devices import device_of
from valuetree.runtime.settings import PromptSelection, Runtime

TOKENS = 20
Meanwhile = Callable[[float], None]


class Subject(NamedTuple):
    """A stock model for `generate`, its tokenizer, and the policy and critic that search uses."""

    model: Any
    tokenizer: Any
    policy: LocalPolicy
    critic: Critic


def load_subject(options: argparse.Namespace, backend: str) -> Subject:
    """A run's models, or ones of the given size with a random value head."""
    runtime = Runtime(device=options.device, dtype=options.dtype)
    if options.checkpoint:
        models = Models(ModelSettings.on(runtime, checkpoint=options.checkpoint, backend=backend))
        # `generate` gets the base model, which is as fast as the policy with its adapters merged.
        networks = Networks(models)
        policy = networks.local_policy("policy")
        return Subject(models.reference_model, models.tokenizer, policy, networks.critic())
    model = language_model(options.size, options.dtype).to(device_of(runtime))
    weight = torch.randn(1, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    head = linear_head(weight / weight.norm(), torch.zeros(1), model.device)
    critic = LocalCritic(verified(model, CriticModel(model, head), backend))
    return Subject(model, tokenizer(), LocalPolicy(verified(model, None, backend)), critic)


class Bench:
    """Runs our methods and transformers' `generate` on one subject, and keeps their timings."""

    def __init__(self, options: argparse.Namespace, backend: str = "tree") -> None:
        self.options = options
        self.model, self.tokenizer, self.policy, self.critic = load_subject(options, backend)
        self.caches = {**self.critic.caches, **self.policy.caches}
        prompts = read_prompts(options.prompts, PromptSelection(limit=256))
        self.prompts: list[list[int]] = self.tokenizer([each.text for each in prompts]).input_ids
        self.seconds: dict[str, float] = {}

    def clock(self) -> float:
        """The time, once the device has finished its work."""
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def race(self, repeats: int = 0, **works: Callable[[], float | None]) -> list[float]:
        """Each work's median seconds. They run in turns, so that a busy spell falls on all.

        A work may return seconds to deduct.
        """
        times: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(repeats or self.options.repeats):
            for name, work in works.items():
                started = self.clock()
                aside = work() or 0.0
                times[name].append(self.clock() - started - aside)
        self.seconds |= {name: median(each) for name, each in times.items()}
        return [self.seconds[name] for name in works]

    def decode(
        self,
        method: Method,
        prompts: Sequence[list[int]],
        samples: int = 1,
        tokens: int = TOKENS,
        meanwhile: Meanwhile | None = None,
        batch_size: int = 256,
    ) -> None:
        """Decode with our engine. Afterwards the caches' counters are of this call alone."""
        for cache in self.caches.values():
            cache.counters = Counters()
        settings = JobSettings(
            method,
            Roles(self.policy, self.critic if method.needs() else None),
            banned=frozenset([self.tokenizer.eos_token_id]),
            batch_size=batch_size,
            kv_budget_gb=self.options.kv_budget_gb,
        )
        jobs = [
            Job(settings, n, Task(ids, tokens), range(samples)) for n, ids in enumerate(prompts)
        ]
        list(SharedEngine().finished(jobs, meanwhile))

    def generate(self, prompts: Sequence[list[int]], tokens: int = TOKENS) -> None:
        """Sample with transformers, at top-k 50."""
        self.tokenizer.pad_token = self.tokenizer.eos_token
        ids = {"input_ids": list(prompts)}
        batch = self.tokenizer.pad(ids, padding_side="left", return_tensors="pt")
        self.model.generate(
            **batch.to(self.model.device),
            do_sample=True,
            top_k=50,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            pad_token_id=self.tokenizer.eos_token_id,
        )

    def useful_flops(self) -> float:
        """Of the last search's products with weights: two a weight a row, less speculative rows."""
        vocabulary = self.model.get_output_embeddings().weight.numel()
        matrices = [each for each in self.model.base_model.parameters() if each.dim() == 2]
        embeddings = [each for each in self.model.modules() if isinstance(each, torch.nn.Embedding)]
        layers = sum(each.numel() for each in matrices)
        layers -= sum(each.weight.numel() for each in embeddings)
        counters = [cache.counters for cache in self.caches.values()]
        rows = sum(each.generated + each.prefill - each.speculative for each in counters)
        policy = self.caches["policy"].counters
        return 2.0 * (layers * rows + vocabulary * (policy.generated - policy.speculative))

    def search_and_rate(
        self, name: str, search: Callable[[Meanwhile], None]
    ) -> tuple[float, float]:
        """A search's seconds, and the FLOP/s of large products that are timed all through it."""
        placement = {"device": self.model.device, "dtype": self.model.dtype}
        size = 2048 if self.model.device.type == "cpu" else 8192
        inputs = torch.randn(size, size, **placement)
        plain = torch.nn.Sequential(torch.nn.Linear(size, size, **placement)).requires_grad_(False)
        times: dict[torch.nn.Module, list[float]] = {plain: [], for_inference(plain): []}
        due = 0.0

        def multiply(_: float) -> None:
            nonlocal due
            if self.clock() < due:
                return
            for layer, own in times.items():
                started = self.clock()
                layer(inputs)
                own.append(self.clock() - started)
            due = self.clock() + 3

        def work() -> float:
            search(multiply)
            return sum(map(sum, times.values()))

        [seconds] = self.race(1, **{name: work})
        return seconds, 2 * size**3 / min(map(median, times.values()))
