"""Episodes: sampled by the decoding engine, scored by the reward, and read back by the networks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from random import Random
from typing import Any

import torch
from torch import Tensor

from valuetree.core.batching import most_tokens
from valuetree.core.codec import Codec
from valuetree.core.models import project
from valuetree.decode.engine import Engine, Job
from valuetree.decode.models import Models
from valuetree.decode.network import read_texts
from valuetree.decode.sample import Sample as Sampling
from valuetree.rewards.reward import Reward, Sample, Score


@dataclass
class Episode:
    """Lists have an entry a token. Values and targets have one more, for the finished text."""

    number: int
    prompt_ids: Sequence[int]
    tokens: list[int]
    prompt: str
    completion: str
    score: Score
    logprobs: list[float]
    reference: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return Random(f"{seed}/order/{epoch}").sample(range(count), count)


def prompt_order(count: int, seed: int, first: int, episodes: int) -> list[int]:
    """The prompts of episodes `first` onwards. A function of the seed alone, so resuming needs no state."""
    return [_shuffled(count, seed, n // count)[n % count] for n in range(first, first + episodes)]


def sample_episodes(
    models: Models, sampling: Sampling, jobs: Sequence[Job], seed: str, width: int, codec: Codec, reward: Reward
) -> list[Episode]:
    tasks = {job.number: job.task for job in jobs}
    done = sorted(Engine(models, sampling, seed, width).run(jobs))
    samples = [Sample(tasks[n].prompt, codec.completion(tasks[n].ids, tokens), tokens) for n, _, tokens, *_ in done]
    return [
        Episode(
            each.number,
            tasks[each.number].ids,
            each.tokens,
            sample.prompt.text,
            sample.completion,
            score,
            each.logprobs,
        )
        for each, sample, score in zip(done, samples, reward(samples), strict=True)
    ]


def microbatches(episodes: Sequence[Episode], size: int, device: torch.device) -> Iterator[Sequence[Episode]]:
    """At most `size` episodes at a time, and fewer if they are long."""
    ordered = sorted(episodes, key=_length)
    while ordered:
        count = min(size, max(1, most_tokens(device) // _length(ordered[-1])))
        yield ordered[-count:]
        del ordered[-count:]


def _length(episode: Episode) -> int:
    return len(episode.prompt_ids) + len(episode.tokens)


def hidden_states(model: Any, episodes: Sequence[Episode], finished: bool) -> Tensor:
    """[tokens, width]: the state before each generated token and, if `finished`, the one after the last."""
    texts = [[*episode.prompt_ids, *(episode.tokens if finished else episode.tokens[:-1])] for episode in episodes]
    wanted = [
        row
        for episode, text, end in zip(episodes, texts, accumulate(map(len, texts)), strict=True)
        for row in range(end - len(text) + len(episode.prompt_ids) - 1, end)
    ]
    hidden = read_texts(model, texts)
    return hidden.index_select(0, torch.tensor(wanted, device=hidden.device))


def tempered_logits(model: Any, hidden: Tensor, temperature: float, banned: Sequence[int]) -> Tensor:
    """[tokens, vocabulary], in fp32."""
    logits = project(model, hidden)
    logits = logits if temperature == 1 else logits / temperature
    # Finite, so that 0 times it is 0 in the entropy. Its gradient is 0 anyway, and autograd would copy the rest.
    logits.detach().index_fill_(1, torch.tensor(list(banned), dtype=torch.long, device=logits.device), -1e9)
    return logits


def column(episodes: Sequence[Episode], name: str, device: torch.device | None = None) -> Tensor:
    """One of the episodes' lists, end to end."""
    return torch.tensor([entry for episode in episodes for entry in getattr(episode, name)], device=device)


def deal(flat: Tensor, episodes: Sequence[Episode], name: str, extra: int = 0) -> None:
    """The inverse of `column`."""
    for episode, part in zip(episodes, flat.cpu().split([len(each.tokens) + extra for each in episodes]), strict=True):
        setattr(episode, name, part.tolist())
