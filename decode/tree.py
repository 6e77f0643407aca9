"""The tree of prefixes that a prompt's searches share.

Nodes point only down and prefixes only up, so there are no cycles, and reference counts do the
freeing. A search that steps to a child lets go of the siblings' subtrees, unless another search is
still above them, while the child's prefix keeps the ancestors' KV alive.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import ref

from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError


class SlotOwner:
    """A back end's pool, as the tree sees it."""

    def __init__(self) -> None:
        self.free: list[int] = []


class Forks(dict[Hashable, Any]):
    """What back ends need to go on from a prefix, when it is too large to keep for ancestors."""


class Prefix:
    """A token after its parent's. It owns a slot in the pool of each back end that has read it.

    A prefix with no parent is the whole prompt, whose slots live as long as its task.
    """

    __slots__ = (
        "answers",
        "depth",
        "held_forks",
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
        self.depth = depth  # Generated tokens: 0 at the prompt.
        self.held_forks: ref[Forks] | None = None
        self.slots: dict[SlotOwner, int] = {}
        self.answers: dict[Hashable, Any] = {}  # By query, so each serves only its own question.
        self.prefetched: dict[Hashable, Any] = {}  # Answers that no search has asked for yet.

    def __del__(self) -> None:
        if self.depth:
            for owner, slot in self.slots.items():
                owner.free.append(slot)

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

    def instructed(self, name: str) -> Prefix:
        """The same completion after the prompt that has this instruction. It lives as long."""
        key = "instructed", name
        lacking = []
        known: Prefix | None = self
        while known and key not in known.answers:
            lacking.append(known)
            known = known.parent
        twin: Any = known.answers[key] if known else None
        if known and known.depth:
            twin.token = known.token  # It may have been made before its token was known.
        for prefix in reversed(lacking):
            if twin is None:
                ids = self.task.instructed[name]
                twin = Prefix(replace(self.task, ids=ids), None, ids[-1], 0)
            else:
                twin = Prefix(twin.task, twin, prefix.token, prefix.depth)
            prefix.answers[key] = twin
            held = prefix.held_forks() if prefix.held_forks else None
            if held is not None:
                twin.held_forks = ref(held.setdefault(key, Forks()))
        return twin

    def generated(self, after: int = 0) -> list[Prefix]:
        """The positions that follow the prompt and its first `after` new tokens, in order."""
        path = []
        prefix: Prefix | None = self
        while prefix is not None and prefix.depth > after:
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
        # A copy ties the prompt's KV to this tree, not to the caller's list of tasks.
        root = cls(Prefix(replace(task), None, task.ids[-1], 0))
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
        parent = self.prefix
        node = self.adopt(Prefix(parent.task, parent, token, parent.depth + 1), token)
        self.children[token] = node
        return node

    def adopt(self, prefix: Prefix, token: int) -> Node:
        """A node for the position below this one, which was made before its token was known."""
        prefix.token = token
        task = prefix.task
        done = prefix.depth == task.max_new_tokens or token in task.stop
        if task.stop_texts and not done:
            done = prefix.ends_in(task.stop_texts)
        node = Node(prefix, done)
        if task.forking:
            node._hold_forks(self._forks)
        return node

    def _hold_forks(self, parent_forks: Forks | None) -> None:
        self._forks = Forks()
        self._parent_forks = parent_forks
        self.prefix.held_forks = ref(self._forks)
