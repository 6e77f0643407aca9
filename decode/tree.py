"""The tree of prefixes that a prompt's searches share.

Nodes point only down and prefixes only up, so there are no cycles, and reference counts do the freeing.
A search that steps to a child lets go of the siblings' subtrees, unless another search is still above
them, while the child's prefix keeps the ancestors' KV alive. A method must therefore hold no node that
it has finished with.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from valuetree.core.prompts import Prompt

if TYPE_CHECKING:
    from valuetree.decode.kv import Pool

LONG_PROMPT = 64


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt to continue."""

    ids: Sequence[int]
    max_new_tokens: int
    stop: frozenset[int] = frozenset()
    prompt: Prompt = Prompt("")  # noqa: RUF009

    @property
    def stem(self) -> int:
        """How many leading tokens are stored as one block. A short prompt is cheaper as ordinary tree positions."""
        return len(self.ids) - 1 if len(self.ids) > LONG_PROMPT else 0


class Prefix:
    """A token after its parent's tokens. It owns a KV slot in each network that has read it."""

    __slots__ = ("depth", "logprob", "parent", "slots", "task", "token")

    def __init__(self, task: Task, parent: Prefix | None, token: int, depth: int) -> None:
        self.task, self.parent, self.token = task, parent, token
        self.depth = depth  # Generated tokens: 0 at the prompt's last token, and negative before it.
        self.logprob = 0.0
        self.slots: dict[Pool, int] = {}

    def __del__(self) -> None:
        for pool, slot in self.slots.items():
            pool.free.append(slot)

    def generated(self) -> list[Prefix]:
        """The positions after the prompt, in order."""
        path = []
        prefix: Prefix | None = self
        while prefix is not None and prefix.depth > 0:
            path.append(prefix)
            prefix = prefix.parent
        return path[::-1]


class Options(NamedTuple):
    """A node's likeliest next tokens, best first."""

    tokens: list[int]
    probabilities: list[float]
    log_ratios: list[float]
    """log p - log p_ref of each token; zeros where there is no reference model."""


class Node:
    """A prefix, what the networks have said about it, and the continuations tried so far."""

    __slots__ = ("children", "done", "options", "prefix", "score", "unused_options", "unused_value", "value")

    def __init__(self, prefix: Prefix, done: bool = False) -> None:
        self.prefix, self.done = prefix, done
        self.children: dict[int, Node] = {}
        self.options: Options | None = None
        self.value: float | None = None  # The critic's.
        self.score: float | None = None  # The reward's, normalised.
        self.unused_options = self.unused_value = False  # Computed on a guess, and not asked for yet.

    @classmethod
    def root(cls, task: Task) -> Node:
        prefix = None
        for position in range(task.stem, len(task.ids)):
            prefix = Prefix(task, prefix, task.ids[position], position + 1 - len(task.ids))
        assert prefix is not None, "a task has at least a start token"
        return cls(prefix)

    def child(self, token: int) -> Node:
        node = self.children.get(token)
        if node is None:
            task, depth = self.prefix.task, self.prefix.depth + 1
            done = depth == task.max_new_tokens or token in task.stop
            node = self.children[token] = Node(Prefix(task, self.prefix, token, depth), done)
        return node
