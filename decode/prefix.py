"""The tree of prefixes that a prompt's searches share.

Nodes point only down and prefixes only up, so there are no cycles, and reference counts do the
freeing. A search that steps to a child lets go of the siblings' subtrees, unless another search is
still above them, while the child's prefix keeps the ancestors' KV alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os.path import commonprefix
from typing import Any, Protocol
from weakref import ref

from valuetree.data.prompts import Prompt
from valuetree.decode.stops import Mark, MarkedText
from valuetree.errors import ValuetreeError

LONG_PROMPT = 64
_CONTEXT = 4  # A character has at most this many bytes, and so spans at most this many tokens.


def _as_characters(before: Sequence[int], tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt to continue."""

    ids: Sequence[int]
    max_new_tokens: int
    stop: frozenset[int] = frozenset()
    prompt: Prompt = Prompt("")  # noqa: RUF009
    stop_texts: Sequence[str] = ()
    spell: Callable[[Sequence[int], Sequence[int]], str] = _as_characters
    """The text that some tokens add to those before them."""
    silent: Mapping[int, str] = field(default_factory=dict, repr=False)
    """The tokens that add no text, and the names by which a stop text may mean them."""
    cache_salt: str | None = ""
    """Prompts share a remembered start only if their salts are equal, and never under None."""
    forking: set[SlotOwner] = field(default_factory=set, init=False, repr=False)
    """The back ends that keep `Forks` in this task's tree. Until one does, nodes make no room."""

    def completion(self, tokens: Sequence[int]) -> str:
        """The tokens' text, up to the first stop text in it."""
        marked = self.marked(self.ids, tokens, self.stop_texts)
        return marked.text[: marked.first_stop(self.stop_texts)]

    def marked(
        self, before: Sequence[int], tokens: Sequence[int], texts: Sequence[str]
    ) -> MarkedText:
        """What `tokens` add to those `before`, with the special tokens that `texts` name."""
        whole = self.spell(before, tokens)
        marks = []
        for place, token in enumerate(tokens if texts else ()):
            name = self.silent.get(token)
            if name and any(name in text for text in texts):
                earlier = commonprefix([self.spell(before, tokens[:place]), whole])
                marks.append(Mark(len(earlier), name))
        return MarkedText(whole, marks)

    def context(self, backwards: Iterable[int]) -> list[int]:
        """Given a text's tokens from last to first, those that bear on how the next is spelt."""
        spoken = (token for token in backwards if token not in self.silent)
        return list(islice(spoken, _CONTEXT))[::-1]

    @property
    def shared(self) -> int:
        """The length of the prefix that is stored as one block. Short prompts do better without."""
        return len(self.ids) - 1 if len(self.ids) > LONG_PROMPT else 0


class SlotOwner(Protocol):
    """A back end's cache, as the tree sees it."""

    free: list[int]


class Forks(dict[SlotOwner, Any]):
    """What back ends need to go on from a prefix, when it is too large to keep for ancestors."""


class Prefix:
    """A token after its parent's. It owns a slot in the cache of each back end that has read it."""

    __slots__ = (
        "answers",
        "depth",
        "held_forks",
        "logprob",
        "parent",
        "prefetched",
        "slots",
        "task",
        "token",
    )

    def __init__(self, task: Task, parent: Prefix | None, token: int, depth: int) -> None:
        self.task = task
        self.parent = parent
        self.token = token
        self.depth = depth  # Generated tokens: 0 at the prompt's last token, negative before it.
        self.logprob = 0.0
        self.held_forks: ref[Forks] | None = None
        self.slots: dict[SlotOwner, int] = {}
        self.answers: dict[Hashable, Any] = {}  # By query, so each serves only its own question.
        self.prefetched: dict[Hashable, Any] = {}  # Answers that no search has asked for yet.

    def __del__(self) -> None:
        for cache, slot in self.slots.items():
            cache.free.append(slot)

    def fork(self, owner: SlotOwner) -> Any | None:
        """What `keep_fork` was given, unless it has been dropped."""
        held = self.held_forks() if self.held_forks else None
        return None if held is None else held.get(owner)

    def keep_fork(self, owner: SlotOwner, fork: Any) -> None:
        """Keep a back end's state for as long as this prefix's node, or a child's, is alive."""
        self.task.forking.add(owner)
        held = self.held_forks() if self.held_forks else None
        if held is not None:
            held[owner] = fork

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
        # A token that is not silent is a byte or more, so this many cover any of the texts.
        wanted = max(len(text.encode()) for text in texts) + 1
        backwards = self._backwards()
        recent = []
        for token in islice(backwards, self.depth - depth):
            recent.append(token)
            wanted -= token not in self.task.silent
            if not wanted:
                break
        tail = self.task.marked(self.task.context(backwards), recent[::-1], texts)
        return tail.first_stop(texts) is not None

    @property
    def length(self) -> int:
        """Of the whole text, in tokens."""
        return len(self.task.ids) + self.depth

    def _backwards(self) -> Iterator[int]:
        prefix: Prefix | None = self
        while prefix is not None and prefix.depth > 0:
            yield prefix.token
            prefix = prefix.parent
        yield from reversed(self.task.ids)


class Node:
    """A prefix, and the continuations tried so far."""

    __slots__ = ("_forks", "_parent_forks", "children", "done", "prefix")

    def __init__(self, prefix: Prefix, done: bool = False) -> None:
        self.prefix = prefix
        self.done = done
        self.children: dict[int, Node] = {}
        self._forks: Forks | None = None

    @classmethod
    def root(cls, task: Task) -> Node:
        """A new tree, whose one node is the whole prompt."""
        # A copy ties the shared prefix's KV to this tree, not to the caller's list of tasks.
        task = replace(task)
        prefix = None
        for position in range(task.shared, len(task.ids)):
            prefix = Prefix(task, prefix, task.ids[position], position + 1 - len(task.ids))
        assert prefix is not None, "a task has at least a start token"
        root = cls(prefix)
        root._hold_forks(None)
        return root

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
        if node is not None:
            return node
        if self.done:
            raise ValuetreeError("the method went on from a finished node: check node.done first")
        task = self.prefix.task
        prefix = Prefix(task, self.prefix, token, self.prefix.depth + 1)
        done = prefix.depth == task.max_new_tokens or token in task.stop
        if task.stop_texts and not done:
            done = prefix.ends_in(task.stop_texts)
        node = self.children[token] = Node(prefix, done)
        if task.forking:
            node._hold_forks(self._forks)
        return node

    def _hold_forks(self, parent_forks: Forks | None) -> None:
        self._forks = Forks()
        self._parent_forks = parent_forks
        self.prefix.held_forks = ref(self._forks)
