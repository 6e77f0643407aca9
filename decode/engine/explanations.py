"""What the explorer shows of a steered token: a tree, one level deep, with the tilt's terms."""

from collections.abc import Sequence
from math import inf, log
from typing import Any

import torch
from torch import Tensor

from valuetree.decode import sampling
from valuetree.decode.candidates import Shortlister
from valuetree.decode.critics.part_weights import mixed_advantages, mixed_values
from valuetree.decode.draw_rule import Rule
from valuetree.decode.engine.jobs import JobSettings
from valuetree.decode.tree import Prefix


def records(prefixes: Sequence[Prefix], rule: Rule, settings: JobSettings) -> list[dict[str, Any]]:
    """One for the token after each prefix, made again from the states that the models have kept."""
    proxies, critic = settings.roles.steering(rule)
    rows = [settings.row_rule(rule)] * len(prefixes)
    shortlister = Shortlister(rows, settings.roles.device, proxies, critic)
    found = shortlister.of_policy(prefixes, settings.roles.policy.base, normalised=True)
    assert critic and found.outlook and found.tokens is not None, "it is guided"

    mixes = [settings.mix] * len(prefixes)
    values = found.own.new_tensor(mixed_values(critic, prefixes, mixes))
    advantages = mixed_advantages(critic, prefixes, found.tokens, mixes)
    chances = found.logits.softmax(1)
    unsteered = sampling.filtered(found.own, shortlister.filters).softmax(1)
    of_parents = {
        "token": torch.tensor([prefix.token for prefix in prefixes]),
        "value": values,
        "moved": (chances - unsteered).abs().sum(1) / 2,
    }
    of_children = {
        "token": found.tokens,
        "prior": found.own.exp(),
        "advantage": advantages,
        "value": values[:, None] + advantages,
        "chance": chances,
        "unsteered": unsteered,
    }
    changes, goal_logit = found.outlook
    if goal_logit is not None:
        of_parents["goal_chance"] = goal_logit[:, 0].sigmoid()
        # The slope of the goal's term in dL, as a share of its steepest.
        tau = log(rule.confidence / (1 - rule.confidence))
        of_parents["strength_share"] = (tau - goal_logit[:, 0]).sigmoid()
        of_children["goal_chance"] = (goal_logit + changes[..., 0]).sigmoid()
    terms = {
        f"{name} {kind}".strip(): term
        for name, own in found.terms.items()
        for kind, term in own._asdict().items()
        if term is not None
    }

    trees = _as_rows(of_parents)
    for row, (tree, is_possible) in enumerate(zip(trees, found.own > -inf, strict=True)):
        children = _as_rows({name: table[row][is_possible] for name, table in of_children.items()})
        added = _as_rows({name: table[row][is_possible] for name, table in terms.items()})
        tree["children"] = [
            child | {"terms": own} for child, own in zip(children, added, strict=True)
        ]
    return trees


def _as_rows(columns: dict[str, Tensor]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
