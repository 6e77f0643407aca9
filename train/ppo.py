"""PPO: the policy's half of a step."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valuetree.core.batching import logit_slices
from valuetree.core.kernels import speed_up
from valuetree.core.models import twin
from valuetree.core.processes import World
from valuetree.decode.models import Models
from valuetree.decode.network import Network
from valuetree.train import objectives
from valuetree.train.critic import CriticTrainer, Start, trainable
from valuetree.train.rollouts import Episode, column, deal, hidden_states, microbatches, tempered_logits
from valuetree.train.settings import PpoSettings


class PpoTrainer(CriticTrainer):
    settings: PpoSettings

    def __init__(self, settings: PpoSettings, start: Start, world: World) -> None:
        super().__init__(settings, start, world)
        self.kl_coef, self.gamma, self.frozen_policy = settings.kl_coef, settings.gamma, None
        self.policy = self.learner(start.model, "policy")
        self.add_to_optimizer("policy", self.policy, settings.learning_rate)
        self.reference = twin(start.model)
        speed_up(self.reference, self.packed, few_rows=False)

    def sampler(self) -> Models:
        """A snapshot of the policy as it is now, dropped after the rollouts with all that it cached."""
        return Models(Network(self.policy), banned=self.banned, keep_logprobs=True)

    @torch.no_grad()
    def read(self, episodes: list[Episode]) -> list[Episode]:
        for batch in microbatches(episodes, self.settings.batch_size, self.device):
            with self.autocast():
                deal(self.logprobs(self.reference, batch), batch, "reference")
                if self.settings.dtype != "float32":  # The sampler's rounding would show up as KL.
                    deal(self.logprobs(self.policy, batch), batch, "logprobs")
            if self.settings.value_lam < 1:  # Only then do the critic's targets depend on its values.
                with self.autocast():
                    hidden = hidden_states(self.critic, batch, finished=True)
                deal(self.head(hidden), batch, "values", extra=1)
        return episodes

    def logprobs(self, model: Any, batch: Sequence[Episode]) -> Tensor:
        hidden, tokens = hidden_states(model, batch, finished=False), column(batch, "tokens", self.device)
        parts = logit_slices(len(tokens), self.device)
        return torch.cat(
            [self._logits(model, hidden[part]).log_softmax(1).gather(1, tokens[part, None])[:, 0] for part in parts]
        )

    def _logits(self, model: Any, hidden: Tensor) -> Tensor:
        return tempered_logits(model, hidden, self.settings.temperature, self.banned)

    def tables(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Tensor]:
        """Rewards, values (0 while they are unknown) and the mask, each [episodes, tokens]."""

        def table(name: str) -> Tensor:
            return pad_sequence([torch.tensor(getattr(each, name)[: len(each.tokens)]) for each in episodes], True)

        mask = pad_sequence([torch.ones(len(episode.tokens)) for episode in episodes], True)
        scores = torch.tensor([self.scale(episode.score.value) for episode in episodes])
        rewards = objectives.token_rewards(table("logprobs"), table("reference"), scores, mask, self.kl_coef)
        return rewards, table("values") if episodes[0].values else torch.zeros_like(mask), mask

    def set_targets(self, episodes: Sequence[Episode]) -> None:
        rewards, values, mask = self.tables(episodes)
        returns = objectives.returns(rewards, values, mask, self.gamma, self.settings.value_lam)
        deal(returns[mask.bool()], episodes, "targets")
        # Textbook PPO never trains the finished text's value, but search and best-of-n ask for it.
        for episode in episodes:
            episode.targets.append(self.scale(episode.score.value))

    def learn(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        """The critic goes first: its pass yields the values that advantages need, which spares a pass of their own."""
        losses = super().learn(step, episodes)
        rewards, values, mask = self.tables(episodes)
        advantages = objectives.whiten(objectives.gae(rewards, values, mask, self.gamma, self.settings.lam), mask)
        deal(advantages[mask.bool()], episodes, "advantages")
        return self.run_epochs(step, episodes, self.backward, trainable(self.policy)) | losses

    def backward(self, batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> dict[str, float]:
        tokens = sum(len(episode.tokens) for episode in minibatch)
        with self.autocast():
            hidden = hidden_states(self.policy, batch, finished=False)
        chosen, old, advantages = (column(batch, name, self.device) for name in ("tokens", "logprobs", "advantages"))
        # The loss is a sum over tokens, so each slice's logits can be used and dropped before the next are made.
        states = hidden.detach().requires_grad_()
        sums: Counter[str] = Counter()
        for part in logit_slices(len(chosen), self.device):
            with self.autocast():
                logits = self._logits(self.policy, states[part])
            logprobs, entropy = objectives.logprobs_and_entropy(logits, chosen[part])
            losses, clipped = objectives.clipped_policy_loss(
                logprobs, old[part], advantages[part], self.settings.clip_range
            )
            (losses.sum() / tokens).backward()
            with torch.no_grad():
                figures = (
                    torch.stack([losses.sum(), clipped.sum(), entropy, (logprobs - old[part]).exp().sum()]) / tokens
                )
            sums.update(dict(zip(("loss/policy", "clip_fraction", "entropy", "ratio"), figures.tolist(), strict=True)))
        hidden.backward(states.grad)
        return {**sums}

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return {
            **super().describe(episodes),
            "kl": fmean(sum(each.logprobs) - sum(each.reference) for each in episodes),
        }

    def export(self, folder: Path) -> None:
        super().export(folder)
        # Left to guess whether the embeddings changed, peft asks the hub.
        self.policy.save_pretrained(
            str(folder / "policy"), **({"save_embedding_layers": False} if self.settings.lora else {})
        )
        (folder / "policy" / "README.md").unlink(missing_ok=True)  # An empty model card.
