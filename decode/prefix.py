"""The tree of prefixes that a prompt's searches share.

Nodes point only down and prefixes only up, so there are no cycles, and reference counts do the freeing.
A search that steps to a child lets go of the siblings' subtrees, unless another search is still above
them, while the child's prefix keeps the ancestors' KV alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol
from weakref import ref

from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError

LONG_PROMPT = 64
_CONTEXT = 4  # Tokens before it that can bear on how a token is spelt.


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt to continue."""

    ids: Sequence[int]
    max_new_tokens: int
    stop: frozenset[int] = frozenset()
    prompt: Prompt = Prompt("")  # noqa: RUF009
    stop_texts: Sequence[str] = ()
    spell: Callable[[Sequence[int], Sequence[int]], str] = lambda before, tokens: "".join(map(chr, tokens))
    """The text that some tokens add to those before them."""

    def completion(self, tokens: Sequence[int]) -> str:
        """The tokens' text, up to the first stop text in it."""
        text = self.spell(self.ids, tokens)
        return text[: min((text.find(stop) for stop in self.stop_texts if stop in text), default=None)]

    @property
    def shared(self) -> int:
        """The length of the shared prefix, which is stored as one block. Short prompts are cheaper without one."""
        return len(self.ids) - 1 if len(self.ids) > LONG_PROMPT else 0


class SlotOwner(Protocol):
    """A back end's cache, as the tree sees it."""

    free: list[int]


class Forks(dict[SlotOwner, Any]):
    """What back ends need in order to go on from a prefix, and that is too large to keep for every ancestor."""


class Prefix:
    """A token after its parent's tokens. It owns a slot in the cache of each back end that has read it."""

    __slots__ = ("answers", "depth", "held_forks", "logprob", "parent", "prefetched", "slots", "task", "token")

    def __init__(self, task: Task, parent: Prefix | None, token: int, depth: int) -> None:
        self.task, self.parent, self.token = task, parent, token
        self.depth = depth  # Generated tokens: 0 at the prompt's last token, and negative before it.
        self.logprob = 0.0
        self.held_forks: ref[Forks] | None = None
        self.slots: dict[SlotOwner, int] = {}
        self.answers: dict[Hashable, Any] = {}  # By query, so that an answer serves only the question that was asked.
        self.prefetched: dict[Hashable, Any] = {}  # Answers that no search has asked for yet.

    def __del__(self) -> None:
        for cache, slot in self.slots.items():
            cache.free.append(slot)

    def forks(self) -> Forks:
        """They last as long as its node or a child's does. After that, what is put here is dropped."""
        held = self.held_forks() if self.held_forks else None
        return Forks() if held is None else held

    def generated(self) -> list[Prefix]:
        """The positions after the prompt, in order."""
        path = []
        prefix: Prefix | None = self
        while prefix is not None and prefix.depth > 0:
            path.append(prefix)
            prefix = prefix.parent
        return path[::-1]

    def tokens(self) -> list[int]:
        """The completion so far."""
        return [prefix.token for prefix in self.generated()]

    def ends_in(self, texts: Sequence[str], depth: int = 0) -> bool:
        """Whether the last few tokens, of those after the first `depth`, hold one of the texts."""
        count = min(self.depth - depth, max(len(text.encode()) for text in texts) + 1)  # A token is a byte or more.
        recent, prefix = list[int](), self
        while len(recent) < count + _CONTEXT:
            recent.insert(0, prefix.token)
            if prefix.parent is None:
                break
            prefix = prefix.parent
        tail = self.task.spell(recent[: len(recent) - count], recent[len(recent) - count :])
        return any(text in tail for text in texts)

    @property
    def length(self) -> int:
        """Of the whole text, in tokens."""
        return len(self.task.ids) + self.depth


class Node:
    """A prefix, and the continuations tried so far."""

    __slots__ = ("_forks", "_parent_forks", "children", "done", "prefix")

    def __init__(self, prefix: Prefix, done: bool = False, parent_forks: Forks | None = None) -> None:
        self.prefix, self.done = prefix, done
        self._forks, self._parent_forks = Forks(), parent_forks
        prefix.held_forks = ref(self._forks)
        self.children: dict[int, Node] = {}

    @classmethod
    def root(cls, task: Task) -> Node:
        task = replace(task)  # A copy ties the shared prefix's KV to this tree, not to the caller's list of tasks.
        prefix = None
        for position in range(task.shared, len(task.ids)):
            prefix = Prefix(task, prefix, task.ids[position], position + 1 - len(task.ids))
        assert prefix is not None, "a task has at least a start token"
        return cls(prefix)

    @property
    def tokens(self) -> list[int]:
        """The completion's token ids so far."""
        return self.prefix.tokens()

    @property
    def text(self) -> str:
        """The completion so far."""
        return self.prefix.task.completion(self.tokens)

    def child(self, token: int) -> Node:
        """The node one token further."""
        node = self.children.get(token)
        if node is None:
            if self.done:
                raise ValuetreeError("the method went on from a finished node: check node.done first")
            task = self.prefix.task
            prefix = Prefix(task, self.prefix, token, self.prefix.depth + 1)
            done = prefix.depth == task.max_new_tokens or token in task.stop
            if task.stop_texts and not done:
                done = prefix.ends_in(task.stop_texts)
            node = self.children[token] = Node(prefix, done, self._forks)
        return node
