"""From what a user names, or what a file has stored, to a reward that scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from numbers import Real
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.rewards.function import FunctionReward
from valuetree.rewards.parsing import FORMS, parse_spec
from valuetree.rewards.reward import Reward, without_folders
from valuetree.rewards.terms import StoredTerms, Term, from_stored, name_of, to_stored
from valuetree.rewards.weighted_sum import Part, WeightedSum
from valuetree.runtime.settings import Runtime

Spec = str | Term | Callable[..., Any] | Sequence[Any] | Mapping[Any, float]
"""Text, a parsed part, a function, a list of those to add up, or a dict from them to weights."""


def runs_code(spec: str, terms: StoredTerms | None = None) -> bool:
    """Whether a stored reward is Python, or is something that cannot be read here."""
    try:
        return any(term.runs_code for term in (from_stored(terms) if terms else parse_spec(spec)))
    except ValuetreeError:
        return True


def stored_terms(spec: str | None, terms: StoredTerms | None) -> tuple[Term, ...]:
    """The parts of a stored reward, for `load_reward`, unless one runs code or calls a server.

    Files get passed around. Older ones have only the reward's name.
    """
    if not spec:
        raise ValuetreeError(f"--reward is needed: {FORMS}")
    parts = from_stored(terms or [])
    remedy = "only when you name it with --reward"
    if runs_code(spec, terms):
        raise ValuetreeError(f"the stored reward {spec} is Python code, which runs {remedy}")
    parts = parts or parse_spec(spec)
    if any(part.is_remote for part in parts):
        raise ValuetreeError(f"the stored reward {spec} sends texts to a server, and so {remedy}")
    return tuple(parts)


def terms_to_store(spec: str) -> StoredTerms:
    """What `WeightedSum.terms` would be, without loading the reward."""
    return to_stored(term.located() for term in parse_spec(spec))


def shareable(spec: str, terms: StoredTerms | None) -> tuple[str, StoredTerms | None]:
    """A stored reward's name and parts, with no folder of this machine in them."""
    if not terms:
        return without_folders(spec), None
    parts = [term.without_folders() for term in from_stored(terms)]
    return name_of(parts), to_stored(parts)


def load_reward(spec: Spec, runtime: Runtime) -> WeightedSum:
    """Load each part's model or code. A single reward is a sum of one part."""
    if isinstance(spec, str):
        spec = parse_spec(spec)
    if isinstance(spec, Term):
        term = spec.located()
        return WeightedSum([Part(_load(term, runtime), term)])
    if callable(spec):
        function = FunctionReward(spec)
        return WeightedSum([Part(function, Term("python", "", "", function.name))])
    if not isinstance(spec, Mapping | Sequence):
        raise ValuetreeError(f"a reward is a text, a function, or a list or dict of them: {spec!r}")
    weighted = list(spec.items() if isinstance(spec, Mapping) else ((each, 1.0) for each in spec))
    if not weighted or not all(_is_weight(weight) for _, weight in weighted):
        raise ValuetreeError("a sum of rewards needs at least one part, and weights other than 0")
    parts = [
        Part(reward, replace(term, weight=float(weight) * term.weight))
        for each, weight in weighted
        for reward, term in load_reward(each, runtime).parts
    ]
    return WeightedSum(parts)


def _is_weight(value: object) -> bool:
    return isinstance(value, Real) and 0 < abs(float(value)) < inf


def _load(term: Term, runtime: Runtime) -> Reward:
    if term.runs_code:
        return FunctionReward.named(term)
    # These import torch, which checking a command's flags must not wait for.
    from valuetree.rewards.classifier import Classifier
    from valuetree.rewards.question import LocalQuestion, RemoteQuestion
    from valuetree.rewards.text_quality import Coherence, Degenerate, Stock

    if term.kind == "ask":
        return RemoteQuestion(term) if term.is_remote else LocalQuestion(term, runtime)
    if term.kind == "coherence":
        return Coherence(term.target, runtime)
    if term.kind == "stock":
        return Stock()
    return Degenerate() if term.kind == "degenerate" else Classifier(term, runtime)
