"""`guided` as a logits processor, for transformers' `generate` and `pipeline`."""

from collections.abc import Collection

from torch import Tensor
from transformers import LogitsProcessor

from valuetree.decode.candidates import RowRule
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.errors import ValuetreeError
from valuetree.integrations.small_models import SmallModels


class GuidedLogitsProcessor(LogitsProcessor):
    """It keeps the small models' caches from one token to the next."""

    def __init__(
        self, models: SmallModels, rule: RowRule, pads: Collection[int], start: int | None
    ) -> None:
        """`pads` may be used for padding. `start` is what the tokenizer opens every text with."""
        self._models = models
        self._rule = rule
        self._pads = pads
        self._start = start
        self._nodes: dict[tuple[int, ...], Node] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer the scores of each row's next token."""
        rows = list(map(tuple, input_ids.tolist()))
        self._nodes = {row: self._node(row) for row in dict.fromkeys(rows)}
        prefixes = [self._nodes[row].prefix for row in rows]
        steered = self._models.apply(prefixes, scores, [self._rule] * len(rows))
        return steered.clone()  # A later processor may write to it, outside inference mode.

    def _node(self, row: tuple[int, ...]) -> Node:
        window = self._models.window
        parent = self._nodes.get(row[:-1])
        if parent is not None and row[-1] < self._models.vocabulary:
            node = parent.child(row[-1])
        else:
            node = Node.root(Task(self._without_padding(row), window + 1))
        if node.prefix.length > window:
            raise ValuetreeError(f"the text has passed the critic's window of {window} tokens")
        return node

    def _without_padding(self, row: tuple[int, ...]) -> list[int]:
        """No mask reaches a processor, so padding is known by its token."""
        first = next((at for at, token in enumerate(row) if token not in self._pads), len(row))
        if first == len(row) or (first and row[first - 1] == self._start):
            first -= 1
        return [token for token in row[first:] if token < self._models.vocabulary]
