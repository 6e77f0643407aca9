"""Episodes: sampled by the decoding engine, and scored by the reward."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from valuetree.data.degeneracy import loops
from valuetree.decode.draw_rule import Choice
from valuetree.decode.engine.jobs import Finished, Job, JobSettings, Roles
from valuetree.decode.engine.scheduler import BudgetError
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.base import Method
from valuetree.decode.text.from_prompts import end_tokens, reward_input, to_tasks
from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError
from valuetree.models.structure import input_embeddings, window_of
from valuetree.rewards.reward import RewardInput, Score
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.console import progress
from valuetree.runtime.processes import World
from valuetree.runtime.signals import interruptible
from valuetree.train.inputs import TrainingInputs
from valuetree.train.settings import FitSettings

_SAMPLES_LOGGED = 4


@dataclass(frozen=True)
class Episode:
    """One sampled completion, with its score."""

    number: int
    """Its place among the step's episodes, and its row in their tables."""
    prompt_ids: Sequence[int]
    tokens: list[int]
    prompt: str
    completion: str
    score: Score
    logprobs: list[float]
    """Of each token, as the sampler saw it."""
    choices: Sequence[Choice] = ()
    """How each steered token was drawn, if that was asked for."""
    reason: str = "stop"
    """Why it ended: `stop` or `length`."""
    second_score: float | None = None
    """By the second reward, if that was asked and applies."""


class Environment:
    """The prompts and the reward. All randomness is a function of the seed and the step."""

    def __init__(self, settings: FitSettings, inputs: TrainingInputs, world: World) -> None:
        self.settings = settings
        self.world = world
        self.reward = inputs.reward
        self.scale = inputs.scale or Scale.fit(inputs.reward)
        readers = filter(None, [inputs.critic.model if inputs.critic else None, inputs.large])
        window = min(filter(None, (window_of(each.config) for each in readers)), default=None)
        prompts = [*inputs.prompts, *inputs.held_out]
        length = settings.max_new_tokens
        tasks = to_tasks(prompts, inputs.tokenization, length, settings.chat, window)
        self.tasks = tasks[: len(inputs.prompts)]
        self.held_out = tasks[len(inputs.prompts) :]
        self.longest_text = max(len(task.ids) for task in tasks) + length
        self.banned = end_tokens(self.tasks) if settings.ban_eos else []
        if inputs.large:  # It may pad its vocabulary with ids that the policy cannot read.
            sizes = (len(input_embeddings(model)) for model in (inputs.model, inputs.large))
            self.banned += range(*sizes)

    def tasks_of(self, step: int, count: int) -> list[Task]:
        """A step's prompts, if each step takes `count`. Every epoch has an order of its own."""
        total = len(self.tasks)
        places = (divmod(number, total) for number in range((step - 1) * count, step * count))
        return [self.tasks[_shuffled(total, self.settings.seed, epoch)[at]] for epoch, at in places]

    def play(
        self,
        tasks: Sequence[Task],
        method: Method,
        roles: Roles,
        stream: str,
        siblings: int = 1,
        keep_choices: bool = False,
        label: str | None = None,
        second_reward: WeightedSum | None = None,
    ) -> list[Episode]:
        """Scored episodes, from the named random stream. Each process samples some and gets all.

        Each task has `siblings` episodes, one after another. A `label` shows progress.
        """
        settings = JobSettings(
            method,
            roles,
            f"{self.settings.seed}/{stream}",
            frozenset(self.banned),
            keep_logprobs=True,
            measures_kl=keep_choices,
            batch_size=4 * self.settings.batch_size,  # Sampling keeps no activations.
        )
        jobs = [Job(settings, number, task, range(siblings)) for number, task in enumerate(tasks)]
        own: list[Finished] = []
        self.world.each(lambda: own.extend(_sampled(self.world.shard(jobs), siblings, label)))
        texts = [reward_input(each.job.task, each.tokens) for each in own]
        written = self.world.gather([(text.prompt.text, text.completion) for text in texts])
        self.reward.compare_with(list(chain(*written)))
        shards = self.world.each(lambda: self._scored(own, texts, siblings, second_reward))
        return sorted(chain(*shards), key=lambda episode: episode.number)

    @interruptible()
    def _scored(
        self,
        samples: Sequence[Finished],
        texts: Sequence[RewardInput],
        siblings: int,
        second_reward: WeightedSum | None,
    ) -> list[Episode]:
        scores = self.reward(texts)
        seconds = second_reward(texts) if second_reward else [None] * len(texts)
        return [
            Episode(
                number=each.job.number * siblings + each.sample,
                prompt_ids=each.job.task.ids,
                tokens=each.tokens,
                prompt=text.prompt.text,
                completion=text.completion,
                score=score,
                logprobs=each.logprobs,
                choices=each.choices,
                reason=each.reason,
                second_score=second.value if second and second.applies else None,
            )
            for each, text, score, second in zip(samples, texts, scores, seconds, strict=True)
        ]

    def scores(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, parts], normalised."""
        return torch.tensor([self.scale.normalise(episode.score.parts) for episode in episodes])

    def describe(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """The episodes' figures that need no model, and the first few of them as `samples`."""
        threshold = self.settings.goal_threshold
        names = self.reward.names
        scores = [episode.score for episode in episodes]
        collapsed = [not each.completion.strip() or loops(each.completion) for each in episodes]
        row = {
            "reward": fmean([score.value for score in scores if score.applies] or [0]),
            "length": fmean(len(episode.tokens) for episode in episodes),
            "empty_or_looping": 100 * fmean(collapsed),
        }
        if scores[0].meets(threshold) is not None:
            row["goal_rate"] = 100 * fmean(bool(score.meets(threshold)) for score in scores)
        logged = defaultdict(list)
        for score in scores:
            parts = zip(names, score.parts, strict=True) if len(names) > 1 else ()
            for name, value in [*parts, *score.metrics.items()]:
                if value is not None:
                    logged[f"reward/{name}"].append(value)
        row |= {name: fmean(values) for name, values in logged.items()}
        return row | {"samples": list(map(_as_sample, episodes[:_SAMPLES_LOGGED]))}


@interruptible()
def _sampled(jobs: Sequence[Job], siblings: int, label: str | None) -> list[Finished]:
    try:
        with progress(label, len(jobs) * siblings) if label else nullcontext() as advance:
            return SharedEngine().in_order(jobs, advance)
    except BudgetError as error:
        problem = str(error).rpartition(";")[0]
        raise ValuetreeError(f"{problem}; shorten it, or lower --max_new_tokens") from None


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return Random(f"{seed}/order/{epoch}").sample(range(count), count)


def _as_sample(episode: Episode) -> dict[str, Any]:
    texts = {"prompt": episode.prompt, "completion": episode.completion}
    return {**texts, "reward": episode.score.value, **episode.score.extras}
