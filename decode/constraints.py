"""Penalties, biases and a grammar's mask, on a model's logits before any shortlist or steering.

Only the rows whose tasks have a `Constraint` are touched.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from torch import Tensor

from valuetree.decode.text.task import Constraint
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError
from valuetree.runtime.transfers import upload


def constrain(logits: Tensor, prefixes: Sequence[Prefix]) -> None:
    """Change logits [prefixes, vocabulary] in place. The host must know the prefixes' tokens."""
    asking = {row: own for row, each in enumerate(prefixes) if (own := each.task.constraint)}
    if not asking:
        return
    width = logits.shape[1]
    changes = [_changes(asking[row], prefixes[row], width * row) for row in asking]
    places, factors, terms = (
        upload(np.concatenate(each), logits.device) for each in zip(*changes, strict=True)
    )
    before = logits.view(-1)[places]
    logits.view(-1)[places] = (before / factors).where(before > 0, before * factors) + terms

    masks = {
        row: _allowed(prefixes[row], own.grammar) for row, own in asking.items() if own.grammar
    }
    if masks:
        rows = upload(list(masks), logits.device)
        allowed = upload(np.stack(list(masks.values()))[:, :width], logits.device)
        logits[rows] = logits[rows].where(allowed, -inf)


def _changes(constraint: Constraint, prefix: Prefix, start: int) -> tuple[np.ndarray, ...]:
    """A row's places in the flattened logits, and for each what divides it and what is added."""
    is_repeated = constraint.repetition != 1
    counts_tokens = is_repeated or constraint.presence or constraint.frequency
    written = np.array(prefix.tokens() if counts_tokens else (), np.int64)
    prompt = np.array(constraint.prompt if is_repeated else (), np.int64)
    biased = np.array(list(constraint.biases), np.int64)
    tokens = np.unique(np.concatenate([written, prompt, biased]))
    counts = np.bincount(tokens.searchsorted(written), minlength=len(tokens))
    factors = np.where((counts > 0) | np.isin(tokens, prompt), constraint.repetition, 1)
    terms = -constraint.frequency * counts - constraint.presence * (counts > 0)
    terms[tokens.searchsorted(biased)] += list(constraint.biases.values())
    return start + tokens, factors.astype(np.float32), terms.astype(np.float32)


def _allowed(prefix: Prefix, grammar: Any) -> np.ndarray:
    """The next tokens that the grammar allows. A text's first child takes over its matcher."""
    if grammar not in prefix.answers:
        matcher = prefix.parent.answers.pop(grammar, None) if prefix.parent else None
        prefix.answers[grammar] = matcher or grammar.deep_copy()
        prefix.answers[grammar].consume_tokens([prefix.token] if matcher else prefix.tokens())
    matcher = prefix.answers[grammar]
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise ValuetreeError(f"the text cannot go on by its schema: {reason}")
    return allowed
