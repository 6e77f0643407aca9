"""The policy of a training: one that learns, or one that is only sampled from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from peft import PeftModel
from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.models.adapters import save_adapter
from valuetree.models.output_layer import OutputLayer
from valuetree.models.structure import project
from valuetree.runtime.batching import logit_slices
from valuetree.storage.checkpoints import copy_model
from valuetree.train.rollouts import Episode, to_table, unflatten
from valuetree.train.trainer import Trainer


class TrainingPolicy(Protocol):
    """What every stage needs of its policy. Every process must call each method."""

    def runner(self) -> Runner:
        """The policy as it is now, to sample from."""

    def figures(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """What an evaluation logs of the policy."""

    def writer(self) -> Callable[[Path], None]:
        """A function with which the main process saves the policy in a folder."""


class TrainablePolicy:
    """A copy of the starting model that learns, and the reference that it is held near."""

    def __init__(self, trainer: Trainer, learning_rate: float) -> None:
        self.trainer = trainer
        self.placement = trainer.placement
        self.model = self.placement.new_policy()
        self.reference = self.placement.new_reference(trainer.inputs.reference)
        self._output = OutputLayer(trainer.inputs.model)
        trainer.optimizer.add("policy", self.model, learning_rate)

    def runner(self) -> Runner:
        """A snapshot, which later updates do not reach."""
        return self.placement.runner(self.model)

    def figures(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """The KL from the reference, in nats a completion. A proxy writes no text of its own."""
        if self.trainer.inputs.large:
            return {}
        log_ratios = self.logprobs(episodes) - self.reference_logprobs(episodes)
        return {"kl": log_ratios.sum(1).mean().item()}

    def writer(self) -> Callable[[Path], None]:
        """Saves an adapter or a whole model, as stock peft and transformers load them."""
        model = self.placement.whole(self.model)
        if isinstance(model, PeftModel):
            return lambda folder: save_adapter(model, folder, task_type="CAUSAL_LM")
        return model.save_pretrained

    def logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens]: the policy's, of each episode's tokens."""
        return self._logprobs(self.model, episodes)

    def reference_logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens]: the reference's, of each episode's tokens."""
        return self._logprobs(self.reference, episodes)

    def states(self, model: Any, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """The state [tokens, width] before each token, and the tokens."""
        tokens = [token for episode in batch for token in episode.tokens]
        hidden = self.placement.states(model, batch, finished=False)
        return hidden, torch.tensor(tokens, device=self.placement.device)

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32, as the rollouts were sampled."""
        with self.placement.autocast():
            logits = project(model, hidden)
        temperature = self.trainer.settings.temperature
        if temperature != 1:
            logits = logits / temperature
        # The fill is finite, so that 0 times it is 0 in the entropy. It bypasses autograd, which
        # would copy all the logits for a gradient that is 0 anyway.
        banned = torch.tensor(self.trainer.banned, dtype=torch.long, device=self.placement.device)
        logits.data.index_fill_(1, banned, -1e9)
        return logits

    def logits_of(self, model: Any, batch: Sequence[Episode], candidates: Tensor) -> Tensor:
        """[tokens, K]: the logits of K candidates for each of the batch's tokens."""
        hidden, _ = self.states(model, batch)
        candidates = candidates.to(hidden.device)
        is_frozen = self.trainer.settings.lora and not self.placement.world.fsdp
        if is_frozen and self._output.is_plain:  # The whole vocabulary would double the work.
            return self._output.logits_of(hidden, candidates)
        with self.placement.autocast():
            return project(model, hidden).gather(1, candidates)

    @torch.no_grad()
    def _logprobs(self, model: Any, episodes: Sequence[Episode]) -> Tensor:
        rows: dict[int, Tensor] = {}
        for batch in self.placement.passes(model, episodes):
            hidden, tokens = self.states(model, batch)
            chosen = [
                self.logits(model, hidden[part]).log_softmax(1).gather(1, tokens[part, None])
                for part in logit_slices(len(tokens), self.placement.device)
            ]
            rows |= unflatten(torch.cat(chosen)[:, 0], batch)
        return to_table(self.placement.world.gather(rows))


class FrozenPolicy:
    """The starting model, for a training that fits only a critic."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def runner(self) -> Runner:
        """The starting model's back end."""
        return self.trainer.placement.runner(self.trainer.inputs.model)

    def figures(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """There are none, since it has no reference to differ from."""
        return {}

    def writer(self) -> Callable[[Path], None]:
        """Copies a policy that came from a checkpoint. Any other model is stored by its name."""
        source = self.trainer.inputs.policy_folder
        return lambda folder: copy_model(source, folder) if source else None
