"""The policy while it learns, and its reference."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from valuetree.models.output_layer import OutputLayer
from valuetree.models.structure import input_embeddings, project
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.transfers import upload
from valuetree.train.models.network import Network
from valuetree.train.rollouts import Episode


class LanguageModel:
    """A network's logits, as the rollouts were sampled."""

    def __init__(self, network: Network, output: OutputLayer, banned: Sequence[int]) -> None:
        """`output` is that of the frozen model which the network began as."""
        self.network = network
        self._placement = network.placement
        self._output = output
        vocabulary = len(input_embeddings(network.model))
        own = np.array([token for token in banned if token < vocabulary], np.int64)
        self._banned = upload(own, network.device)

    def states(self, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """The state [tokens, width] before each token, and the tokens."""
        tokens = [token for episode in batch for token in episode.tokens]
        return self.network.states(batch), upload(tokens, self.network.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32."""
        with self._placement.autocast():
            logits = project(self.network.model, hidden)
        temperature = self._placement.settings.temperature
        if temperature != 1:
            logits = logits / temperature
        # The fill is finite, so that 0 times it is 0 in the entropy. It bypasses autograd, which
        # would copy all the logits for a gradient that is 0 anyway.
        logits.data.index_fill_(1, self._banned, -1e9)
        return logits

    def logits_of(self, batch: Sequence[Episode], candidates: Tensor) -> Tensor:
        """[tokens, K]: the logits of K candidates for each of the batch's tokens."""
        hidden = self.network.states(batch)
        is_frozen = self._placement.settings.lora and not self._placement.world.fsdp
        if is_frozen and self._output.is_plain:  # The whole vocabulary would double the work.
            return self._output.logits_of(hidden, candidates)
        with self._placement.autocast():
            return project(self.network.model, hidden).gather(1, candidates)

    def logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens]: of each episode's tokens."""
        return self.network.table(episodes, self._logprobs)

    def _logprobs(self, batch: Sequence[Episode]) -> Tensor:
        hidden, tokens = self.states(batch)
        chosen = [
            self.logits(hidden[part]).log_softmax(1).gather(1, tokens[part, None])
            for part in logit_slices(len(tokens), self.network.device)
        ]
        return torch.cat(chosen)[:, 0]
