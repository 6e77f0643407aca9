"""A critic that is a transformer in this process, and reads the policy's own tokens."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.base import CriticAbility
from valuetree.decode.tree import Prefix
from valuetree.models.structure import embed, input_embeddings
from valuetree.storage.manifest import GoalScale


class LocalCritic:
    """Linear heads on a backbone's last hidden state."""

    def __init__(self, runner: Runner, goal: GoalScale | None = None) -> None:
        """`goal` is given if the first head gives the logit of the chance of the goal."""
        assert runner.critic is not None, "a critic's runner has its heads"
        self._runner = runner
        self._heads = runner.critic
        self._goal = goal
        self.caches: Mapping[str, Runner] = {"critic": runner}
        self.vocabulary = len(input_embeddings(self._heads.model))
        self.weights = [1.0] if self._heads.mix is None else self._heads.mix.tolist()
        abilities: set[CriticAbility] = {"goal"} if goal else set()
        if self._heads.token_head is not None:
            abilities.add("token head")
        self.abilities = frozenset(abilities)

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, parts]"""
        values = self._outputs(self._runner.hidden(prefixes))
        if self._goal:
            values[:, 0] = self._goal.value(values[:, 0])
        return values

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K, parts]"""
        if not self._goal:
            return self._changes(self._runner.hidden(prefixes), tokens)
        logits, changes = self.goal_logits(prefixes, tokens)
        after = self._goal.value(logits[:, None] + changes[..., 0])
        changes[..., 0] = after - self._goal.value(logits[:, None])
        return changes

    def goal_logits(self, prefixes: Sequence[Prefix], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' own outputs."""
        hidden = self._runner.hidden(prefixes)
        return self._outputs(hidden)[:, 0], self._changes(hidden, tokens)

    def _outputs(self, hidden: Tensor) -> Tensor:
        if self._heads.parts is None:
            return self._heads.head(hidden.float())
        return hidden.float() @ self._heads.parts.T

    def _changes(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        assert self._heads.token_head is not None, "the job was checked against the abilities"
        return self._heads.token_head(hidden, embed(self._heads.model, tokens.to(hidden.device)))
