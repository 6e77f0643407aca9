"""The `kl` of a completion: the sum over its tokens of KL(q, p).

q is what the method drew the token from. p is the untrained model, renormalised over the same
candidates. So plain top-k sampling has 0. A text that was chosen among n is no longer a draw from
q, so it has its own tokens' log q - log p, and the most that choosing can add: a bound, on average.
"""

from collections.abc import Sequence
from itertools import islice
from math import inf

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.candidates import Shortlister, as_table
from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Choice, Rule
from valuetree.decode.engine.jobs import Divergence, JobSettings, Roles
from valuetree.decode.kl import choosing, kl, log_ratios
from valuetree.decode.next_tokens import KL_CANDIDATES
from valuetree.decode.requests import DivergenceRequest, Steps
from valuetree.decode.tree import Prefix
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.transfers import upload


def measure(last: Prefix, search: Search, roles: Roles) -> Steps[Divergence | None]:
    """A finished search's KL, or None if its method did not say how it drew its tokens."""
    if search.choices is None:
        return None
    path = last.generated()
    choices = search.choices if len(search.choices) == len(path) else []
    rule = search.sampling
    request = DivergenceRequest("policy", path, rule, choices)
    if rule is None:
        if not choices:
            return None
        yield request
        return Divergence(max(request.nats, 0.0), False, max(map(_width, choices)))

    nats = 0.0
    width = rule.top_k or rule.width(bool(roles.proxies)) or None
    if width != 1 and (roles.untrained or roles.proxies or rule.temperature != 1):
        yield request
        nats = request.log_ratio if search.among > 1 else max(request.nats, 0.0)
        if roles.takes_blocks:  # A server lists only its likeliest tokens.
            width = min(width or KL_CANDIDATES, KL_CANDIDATES)
    return Divergence(nats + choosing(search.among), search.among > 1, width)


def _width(choice: Choice) -> int:
    return int(np.isfinite(choice.own).sum())


def answer(requests: Sequence[DivergenceRequest], settings: JobSettings) -> None:
    """All have one rule, and either all have choices or none has."""
    path = [prefix for request in requests for prefix in request.prefixes]
    choices = [choice for request in requests for choice in request.choices]
    rows = iter(_by_token(path, requests[0].sampling, choices, settings))
    for request in requests:
        own_rows = list(islice(rows, len(request.prefixes)))
        request.nats, request.log_ratio = map(sum, zip(*own_rows, strict=True))


@torch.inference_mode()
def moved(path: Sequence[Prefix], search: Search, settings: JobSettings) -> list[float]:
    """log q - log p of some of a result's tokens, or none if its method has not said how."""
    choices = (search.choices or [])[path[0].depth - 1 : path[-1].depth] if path else []
    choices = choices if len(choices) == len(path) else []
    if not (choices or (path and search.sampling)):
        return []
    return [log_ratio for _, log_ratio in _by_token(path, search.sampling, choices, settings)]


def _by_token(
    path: Sequence[Prefix], rule: Rule | None, choices: Sequence[Choice], settings: JobSettings
) -> list[list[float]]:
    """KL(q, p) of each draw, and log q - log p of its token."""
    roles = settings.roles
    parents = [prefix.parent for prefix in path if prefix.parent]
    if roles.untrained:
        roles.untrained.read(parents)
    measured = []
    for part in logit_slices(len(path), roles.device):
        if choices or rule is None:
            tokens, own, logits = _noted(choices[part], roles.device)
        else:
            tokens, own, logits = _sampled(parents[part], rule, settings)
        untrained = own
        if roles.untrained and tokens is None:
            untrained = roles.untrained.logits(parents[part], settings.banned)
        elif roles.untrained and tokens is not None:
            untrained = roles.untrained.logits_of(parents[part], tokens)
        # A sampler's filters define its candidates. A method's own chances do not.
        p = untrained.where((logits if rule else own) > -inf, -inf).log_softmax(1)
        q = logits.log_softmax(1)
        names = torch.arange(q.shape[1], device=q.device) if tokens is None else tokens
        drawn = upload([[prefix.token] for prefix in path[part]], q.device)
        measured.append(torch.stack([kl(q, p), log_ratios(q, p, names == drawn)], 1))
    return torch.cat(measured).tolist()


def _noted(choices: Sequence[Choice], device: torch.device) -> tuple[Tensor | None, Tensor, Tensor]:
    tokens = as_table([choice.tokens for choice in choices], 0, np.int64)
    own = as_table([choice.own for choice in choices], -inf, np.float32)
    logits = as_table([choice.logits for choice in choices], -inf, np.float32, own.shape[1])
    return upload(tokens, device), upload(own, device), upload(logits, device)


def _sampled(
    prefixes: Sequence[Prefix], rule: Rule, settings: JobSettings
) -> tuple[Tensor | None, Tensor, Tensor]:
    """What the tokens were drawn from, made again from the states that the models have kept."""
    roles = settings.roles
    if roles.takes_blocks:
        rule = rule._replace(branching=KL_CANDIDATES)
    rows = [settings.row_rule(rule)] * len(prefixes)
    found = Shortlister(rows, roles.device, roles.proxies).of_policy(prefixes, roles.policy.base)
    return found.tokens, found.own, found.logits
