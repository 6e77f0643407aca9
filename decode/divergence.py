"""The `kl` of a completion: the sum over its tokens of KL(q, p).

q is what the method drew the token from. p is the untrained model, renormalised over the same
candidates. So plain top-k sampling has 0.
"""

from collections.abc import Sequence
from math import exp, inf, log

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TypicalLogitsWarper

from valuetree.decode import sampler
from valuetree.decode.jobs import Divergence, Roles
from valuetree.decode.policies.proxy import CANDIDATES
from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import (
    KL_CANDIDATES,
    Choice,
    DivergenceQuery,
    Request,
    SampleQuery,
    SamplingParams,
    Steps,
)
from valuetree.decode.search import Search
from valuetree.runtime.batching import logit_slices, padded


def measure(last: Prefix, search: Search, roles: Roles) -> Steps[Divergence | None]:
    """A finished search's KL, or None if its method did not say how it drew its tokens."""
    if search.choices is None or roles.policy is None:
        return None
    before = [prefix.parent for prefix in last.generated() if prefix.parent]
    if search.sampling is None:
        if len(search.choices) != len(before):
            return None
        if roles.untrained:
            nats = yield Request("divergence", DivergenceQuery(None), before, search.choices)
        else:
            nats = [_kl(each, each.options.logprobs_before_proxy()) for each in search.choices]
        candidates = max(len(choice.options.tokens) for choice in search.choices)
        return Divergence(max(sum(nats), 0.0), False, candidates)

    params = search.sampling.params
    has_proxy = roles.policy.base is not roles.policy
    nats = []
    if roles.untrained or has_proxy or params.temperature != 1:
        nats = yield Request("divergence", DivergenceQuery(search.sampling), before)
    choosing = log(search.among) - (search.among - 1) / search.among
    width = params.top_k or (CANDIDATES if has_proxy else None)
    if nats and roles.takes_blocks:  # A server lists only its likeliest tokens.
        width = min(width or KL_CANDIDATES, KL_CANDIDATES)
    return Divergence(max(sum(nats), 0.0) + choosing, search.among > 1, width)


def _kl(choice: Choice, untrained_logits: Sequence[float]) -> float:
    top = max(untrained_logits)
    normaliser = top + log(sum(exp(logit - top) for logit in untrained_logits))
    pairs = zip(choice.chances, untrained_logits, strict=False)  # Later options had no chance.
    return sum(chance * (log(chance) - logit + normaliser) for chance, logit in pairs if chance)


def of_choices(roles: Roles, prefixes: Sequence[Prefix], choices: Sequence[Choice]) -> list[float]:
    """The KL of each token that a method drew itself, under a trained policy."""
    assert roles.untrained is not None, "otherwise the options hold all that is needed"
    tokens = padded([choice.options.tokens for choice in choices], roles.device)["input_ids"]
    rows = roles.untrained.logits_of(prefixes, tokens).tolist()
    pairs = zip(choices, rows, strict=True)
    return [_kl(choice, row[: len(choice.options.tokens)]) for choice, row in pairs]


def of_sampling(roles: Roles, prefixes: Sequence[Prefix], query: SampleQuery) -> list[float]:
    """The KL of each token that was sampled from the policy."""
    assert roles.policy is not None, "it has been sampled"
    if roles.untrained:
        roles.untrained.read(prefixes)
    nats = []
    for part in logit_slices(len(prefixes), roles.device):
        tokens, logits, untrained = roles.policy.distribution(prefixes[part], query)
        if roles.untrained and tokens is None:
            untrained = roles.untrained.logits(prefixes[part], query.banned)
        elif roles.untrained and tokens is not None:
            untrained = roles.untrained.logits_of(prefixes[part], tokens)
        q = _filtered(logits, query.params).log_softmax(1)
        p = untrained.masked_fill(q == -inf, -inf).log_softmax(1)
        nats += (q.exp() * (q - p)).nansum(1).tolist()
    return nats


def _filtered(logits: Tensor, params: SamplingParams) -> Tensor:
    """The logits at the temperature, with minus infinity for each token that is never drawn."""
    logits = logits / params.temperature
    if params.top_k:
        lowest = sampler.top_k(logits, params.top_k)[0][:, -1:]
        logits.masked_fill_(logits < lowest, -inf)
    if params.top_p < 1:
        # transformers' warper would do, but numpy sorts a vocabulary twenty times as fast.
        probabilities = logits.softmax(1)
        ordered = np.sort(probabilities.cpu().numpy(), 1)[:, ::-1]
        last = (ordered[:, :-1].cumsum(1) < params.top_p).sum(1, keepdims=True)
        lowest = torch.from_numpy(np.take_along_axis(ordered, last, 1)).to(logits.device)
        logits.masked_fill_(probabilities < lowest, -inf)
    if params.min_p:
        logits = MinPLogitsWarper(params.min_p)(None, logits)
    if params.typical_p < 1:
        logits = TypicalLogitsWarper(params.typical_p)(None, logits)
    return logits
