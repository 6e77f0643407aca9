"""A critic whose tokenizer is not the policy's. It reads each text again, in its own tokens."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from sys import maxsize

from torch import Tensor

from valuetree.data.prompts import Prompt
from valuetree.decode.critics.base import Critic, CriticAbility
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node, Prefix
from valuetree.errors import ValuetreeError
from valuetree.models.overflow import Overflow
from valuetree.models.tokenization import Tokenization


def other_tokens() -> ValuetreeError:
    """The error for a method that needs the critic's value of the policy's own next tokens."""
    return ValuetreeError(
        "the critic has a different tokenizer from the policy, so it can rank texts but not guide "
        "each token: use best-of-n or block-search, or a critic with the policy's tokenizer"
    )


class RetokenizedCritic:
    """It keeps a tree of its own for each prompt, so it reads what texts share only once."""

    abilities: frozenset[CriticAbility] = frozenset()
    vocabulary: int | None = None

    def __init__(self, critic: Critic, tokenization: Tokenization) -> None:
        """`tokenization` is the critic's own."""
        self._critic = critic
        self._window = tokenization.window
        self._tokenization = copy(tokenization)
        self._tokenization.window = maxsize  # Of a longer text, it reads the end.
        self._overflow = Overflow("the critic", self._window)
        self.weights = critic.weights
        self.caches = critic.caches

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, parts]"""
        nodes = [self._node(prefix) for prefix in prefixes]
        return self._critic.values([node.prefix for node in nodes])

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """Refused: the policy's tokens mean nothing to it."""
        raise other_tokens()

    def goal_logits(self, prefixes: Sequence[Prefix], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Refused, like `advantages`."""
        raise other_tokens()

    def _node(self, prefix: Prefix) -> Node:
        task = prefix.task
        prompt, ids, node = self._start(prefix)
        text = task.spell(task.ids, prefix.tokens())
        tokens = self._tokenization.continuation(prompt, ids, text) if text else []
        if prefix.depth and prefix.token in task.stop:
            tokens += self._end(prompt, ids)
        is_cut = len(ids) + len(tokens) > self._window
        self._overflow.count([is_cut])
        if is_cut:
            return Node.root(Task([*ids, *tokens][-self._window :], 1))
        for token in tokens:
            node = node.child(token)
        return node

    def _start(self, prefix: Prefix) -> tuple[Prompt, list[int], Node]:
        """The prompt as the critic reads it, and the root of its tree, which lives with ours."""
        while prefix.depth > 0 and prefix.parent:
            prefix = prefix.parent
        if self not in prefix.answers:
            prompt = prefix.task.prompt
            if not self._tokenization.tokenizer.chat_template:
                prompt = replace(prompt, content=prompt.text)
            ids = self._tokenization.encode(prompt, 0)
            prefix.answers[self] = prompt, ids, Node.root(Task(ids, self._window))
        return prefix.answers[self]

    def _end(self, prompt: Prompt, ids: Sequence[int]) -> list[int]:
        """The token with which its own model would have ended this text, if it has one."""
        tokenization = self._tokenization
        turn_end = tokenization.stop_after(prompt, ids) - tokenization.stop
        own = tokenization.stop & {tokenization.tokenizer.eos_token_id}
        return sorted(turn_end or own or tokenization.stop)[:1]
