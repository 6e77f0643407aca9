"""Episodes: sampled by the decoding engine, scored by the reward, and read back by the models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valuetree.data.degeneracy import loops
from valuetree.decode.backends.runner import BackendFactory
from valuetree.decode.queries import Choice
from valuetree.decode.text.from_prompts import reward_input
from valuetree.models.texts import read_packed, read_padded
from valuetree.rewards.reward import Reward, Score
from valuetree.runtime.batching import sizes_for
from valuetree.train.sampler import Sampled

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
    """Of each token as the sampler saw it, if they were asked for."""
    choices: Sequence[Choice] = ()
    """How each steered token was drawn, where a stage's method notes that."""
    reason: str = "stop"
    """Why it ended: `stop` or `length`."""


@dataclass(frozen=True)
class Rollout:
    """What one step learns from."""

    episodes: list[Episode]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return Random(f"{seed}/order/{epoch}").sample(range(count), count)


def prompt_order(count: int, seed: int, first: int, episodes: int) -> list[int]:
    """The prompts of episodes `first` onwards. They follow from the seed, so no state is saved."""
    places = (divmod(number, count) for number in range(first, first + episodes))
    return [_shuffled(count, seed, epoch)[index] for epoch, index in places]


def scored_episodes(sampled: Sequence[Sampled], siblings: int, reward: Reward) -> list[Episode]:
    """Each prompt has `siblings` episodes, which are numbered one after another."""
    texts = [reward_input(each.task, each.tokens) for each in sampled]
    return [
        Episode(
            number=each.number * siblings + each.sample,
            prompt_ids=each.task.ids,
            tokens=each.tokens,
            prompt=text.prompt.text,
            completion=text.completion,
            score=score,
            logprobs=each.logprobs,
            choices=each.choices,
            reason=each.reason,
        )
        for each, text, score in zip(sampled, texts, reward(texts), strict=True)
    ]


def in_order(shards: Iterable[Iterable[Episode]]) -> list[Episode]:
    """Every process's episodes as one list, by number."""
    return sorted(chain(*shards), key=lambda episode: episode.number)


def microbatches(
    episodes: Sequence[Episode], size: int, device: torch.device
) -> Iterator[Sequence[Episode]]:
    """At most `size` episodes at a time, and fewer if they are long."""
    ordered = sorted(episodes, key=_length)
    while ordered:
        fitting = sizes_for(device).most_tokens // _length(ordered[-1])
        count = min(size, max(1, fitting))
        yield ordered[-count:]
        del ordered[-count:]


def _length(episode: Episode) -> int:
    return len(episode.prompt_ids) + len(episode.tokens)


def hidden_states(
    kind: BackendFactory, model: Any, episodes: Sequence[Episode], finished: bool
) -> Tensor:
    """[tokens, width]: the state before each generated token and, if `finished`, after the last."""
    texts = [
        [*episode.prompt_ids, *(episode.tokens if finished else episode.tokens[:-1])]
        for episode in episodes
    ]
    wanted: list[int] = []
    for episode, end in zip(episodes, accumulate(map(len, texts)), strict=True):
        wanted += range(end - len(episode.tokens) - finished, end)
    read = read_packed if kind.takes_our_attention else read_padded
    hidden = read(model, texts)
    return hidden.index_select(0, torch.tensor(wanted, device=hidden.device))


def flatten(table: Tensor, episodes: Sequence[Episode], finished: bool = False) -> Tensor:
    """The episodes' rows of a step's table, end to end, as `hidden_states` lays them out."""
    return torch.cat(
        [table[episode.number, : len(episode.tokens) + finished] for episode in episodes]
    )


def unflatten(
    flat: Tensor, episodes: Sequence[Episode], finished: bool = False
) -> dict[int, Tensor]:
    """The inverse of `flatten`: rows by episode number."""
    rows = flat.detach().cpu().split([len(episode.tokens) + finished for episode in episodes])
    return {episode.number: row.clone() for episode, row in zip(episodes, rows, strict=True)}


def to_table(shards: Iterable[Mapping[int, Tensor]]) -> Tensor:
    """Every process's rows as one table, padded with zeros."""
    rows = {number: row for shard in shards for number, row in shard.items()}
    return pad_sequence([rows[number] for number in range(len(rows))], batch_first=True)


def describe(
    episodes: Sequence[Episode], part_names: Sequence[str], threshold: float | None
) -> dict[str, float]:
    """The step's figures that need no model."""
    scores = [episode.score for episode in episodes]
    collapsed = [not each.completion.strip() or loops(each.completion) for each in episodes]
    row = {
        "reward": fmean([score.value for score in scores if score.applies] or [0]),
        "length": fmean(len(episode.tokens) for episode in episodes),
        "empty_or_looping": 100 * fmean(collapsed),
    }
    if episodes[0].score.meets(threshold) is not None:
        row["goal_rate"] = 100 * fmean(bool(score.meets(threshold)) for score in scores)
    logged = defaultdict(list)
    for score in scores:
        parts = zip(part_names, score.parts, strict=True) if len(part_names) > 1 else ()
        for name, value in [*parts, *score.metrics.items()]:
            if value is not None:
                logged[f"reward/{name}"].append(value)
    return row | {name: fmean(values) for name, values in logged.items()}


def logged_samples(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """The first few episodes, as rows for the log."""
    return [
        {
            "prompt": each.prompt,
            "completion": each.completion,
            "reward": each.score.value,
            **each.score.extras,
        }
        for each in episodes[:_SAMPLES_LOGGED]
    ]
