"""The critic's values along texts that were written elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.part_weights import mixed_values
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node, Prefix
from valuetree.runtime.batching import even_slices

_POSITIONS_AT_ONCE = 4096


def token_values(
    critic: Critic, mix: Sequence[float] | None, texts: Sequence[tuple[Task, Sequence[int]]]
) -> Iterator[list[float]]:
    """For each task and its completion's tokens: the prompt's value, then that after each token.

    The critic must be the caller's own, since this does not go through an engine.
    """
    longest = max((len(task.ids) + len(tokens) for task, tokens in texts), default=1)
    for part in even_slices(len(texts), max(1, _POSITIONS_AT_ONCE // longest)):
        paths = [_path(task, tokens, critic.vocabulary) for task, tokens in texts[part]]
        prefixes = [prefix for path in paths for prefix in path]
        with torch.inference_mode():
            values = iter(mixed_values(critic, prefixes, [mix] * len(prefixes)))
        for path in paths:
            yield [next(values) for _ in path]


def _path(task: Task, tokens: Sequence[int], vocabulary: int | None) -> list[Prefix]:
    unending = replace(task, max_new_tokens=len(tokens) + 1, stop=frozenset(), stop_texts=())
    nodes = [Node.root(unending)]
    for token in tokens:
        is_padding = vocabulary is not None and token >= vocabulary  # It spells nothing.
        nodes.append(nodes[-1] if is_padding else nodes[-1].child(token))
    return [node.prefix for node in nodes]
