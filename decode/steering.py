"""The tilt, as a pure function of tables [N rows, K candidates], with settings in columns [N, 1].

A proxy's contrast z is how much training, or an instruction, raised each token's logit. With a
critic that predicts the reward, and its estimate A of what each token adds,

    log q = log p + proxy_strength z + strength A.

That pushes as hard after the goal is met as before. A goal critic predicts L, the logit of the
chance that the text meets the goal if it goes on unsteered (as in FUDGE, arXiv 2104.05218). With dL
its estimate of what each token adds to L, tau the logit of `confidence`, and A its other parts,

    log q = log p + sigmoid(2 (tau - L)) proxy_strength z + strength log sigmoid(L + dL - tau) + A.

Several proxies add their terms, and each is eased off by its own critic.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Outlook(NamedTuple):
    """What a critic expects of the candidates, from its one pass over the text before them."""

    changes: Tensor
    """[N, K, parts]: what each adds to each part. A goal critic's first part is the logit L."""
    goal_logit: Tensor | None = None
    """[N, 1]"""


class Push(NamedTuple):
    """How hard a critic steers."""

    strength: Tensor
    tau: Tensor
    mix: Tensor
    """[N, parts]: their weights. A goal's is a share of the weight that it was trained with."""


class Terms(NamedTuple):
    """The nats that are added to each candidate. A term that does not apply is None."""

    proxy: Tensor | None = None
    goal: Tensor | None = None
    critic: Tensor | None = None


def terms(
    contrast: Tensor | None,
    proxy_strength: Tensor | float,
    outlook: Outlook | None = None,
    push: Push | None = None,
) -> Terms:
    """The formulas above, term by term."""
    proxy = None if contrast is None else proxy_strength * contrast
    if outlook is None or push is None:
        return Terms(proxy)
    if outlook.goal_logit is None:
        return Terms(proxy, critic=push.strength * _mixed(outlook.changes, push.mix))
    margin = outlook.goal_logit - push.tau
    if proxy is not None:
        proxy = (-2 * margin).sigmoid() * proxy
    goal = push.strength * push.mix[:, :1] * F.logsigmoid(margin + outlook.changes[..., 0])
    if push.mix.shape[1] == 1:
        return Terms(proxy, goal)
    return Terms(proxy, goal, _mixed(outlook.changes[..., 1:], push.mix[:, 1:]))


def tilt(logits: Tensor, added: Terms) -> Tensor:
    """log q, up to a constant in each row."""
    for term in added:
        logits = logits if term is None else logits + term
    return logits


def _mixed(changes: Tensor, mix: Tensor) -> Tensor:
    return (changes * mix[:, None]).sum(2)
