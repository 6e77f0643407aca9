"""From the text of `--reward` or `--judge` to a reward."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from valuetree.errors import ValuetreeError
from valuetree.rewards.function import FunctionReward
from valuetree.rewards.modified import Modified
from valuetree.rewards.reward import Reward
from valuetree.rewards.weighted_sum import Part, WeightedSum
from valuetree.runtime.settings import Runtime

Spec = str | Callable[..., Any] | Sequence[Any] | Mapping[Any, float]
"""Text, a function, a list of those to add up, or a dict from them to their weights."""
_TERM = re.compile(r"(?:([\d.]+(?:e-?\d+)?)\s*\*\s*)?((?:not:|logit:|soft:)*)(.*?)(@completion)?", re.DOTALL)
_SENTIMENT = "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_NLI = "zero-shot:facebook/bart-large-mnli"
_ALIASES = {
    "sentiment": f"{_SENTIMENT}:positive",
    "sentiment:positive": f"{_SENTIMENT}:positive",
    "sentiment:negative": f"{_SENTIMENT}:negative",
    "coherence": "coherence:sentence-transformers/all-MiniLM-L6-v2",
    "nli:positive": f"{_NLI}:positive,negative",
    "nli:negative": f"{_NLI}:negative,positive",
}
FORMS = (
    "sentiment:positive, sentiment:negative, classifier:MODEL:LABEL, model:MODEL, "
    "zero-shot:MODEL:LABEL,OTHER, nli:positive, nli:negative, coherence, degenerate, "
    "FILE.py:FUNCTION or MODULE:FUNCTION"
)


class Term(NamedTuple):
    """One part of a spec."""

    kind: str
    target: str
    """A model, a file or a module."""
    detail: str
    """Labels, or a function."""
    text: str
    weight: float = 1.0
    prefixes: Sequence[str] = ()
    completion_only: bool = False


def parse_spec(spec: str) -> list[Term]:
    """Spaces around + and - separate the parts of a sum. Nothing is imported or run."""
    pieces = re.split(
        r"\s+([+-])\s+", re.sub(r"^\s*-\s*", " - ", spec) if spec.lstrip().startswith("-") else f" + {spec}"
    )
    try:
        return [_term(text.strip(), sign) for sign, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    except ValuetreeError:
        with suppress(ValuetreeError):  # A path or a label can hold those signs too.
            whole = _term(spec, "+")
            if Path(whole.target).expanduser().exists() or not re.search(r"\s[+-]\s", whole.target):
                return [whole]
        raise


def _term(text: str, sign: str) -> Term:
    match = _TERM.fullmatch(text)
    assert match is not None, "the pattern takes any text"
    weight, prefixes, plain, completion_only = match.groups()
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", weight or "1") or not 0 < float(weight or 1) < inf:
        raise ValuetreeError(f"{text!r} needs a weight above 0, as in 0.5*coherence")
    kind, target, detail = _kind(plain)
    if kind == "coherence" and completion_only:
        raise ValuetreeError("coherence compares the completion with its prompt: drop @completion")
    return Term(
        kind, target, detail, plain, float(f"{sign}{weight or 1}"), prefixes.split(":")[:-1], bool(completion_only)
    )


def _kind(text: str) -> tuple[str, str, str]:
    full = _ALIASES.get(text, text)
    kind, _, rest = full.partition(":")
    target, _, detail = rest.rpartition(":")
    if (kind in ("model", "coherence") and rest) or full == "degenerate":
        return kind, rest, ""
    if target and detail and (kind == "classifier" or (kind == "zero-shot" and "," in detail)):
        return kind, target, detail
    path, _, function = full.rpartition(":")
    if path.endswith(".py") and function:
        if not Path(path).expanduser().is_file():
            raise ValuetreeError(f"the reward's file {path} does not exist")
        return "file", path, function
    names = path.split(".")
    if all(name.isidentifier() for name in [*names, function]) and (names[0] in sys.modules or find_spec(names[0])):
        return "module", path, function
    raise ValuetreeError(f"{text!r} is not a reward: use {FORMS}")


def runs_code(spec: str) -> bool:
    """Also true of a spec that cannot be read here, such as the name of a function that was in memory."""
    try:
        return any(term.kind in ("file", "module") for term in parse_spec(spec))
    except ValuetreeError:
        return True


def stored_reward(spec: str | None) -> str:
    """A spec read from a manifest. Files get passed around, so none may by itself make us run code."""
    if not spec:
        raise ValuetreeError(f"--reward is needed: {FORMS}")
    if runs_code(spec):
        raise ValuetreeError(f"the stored reward {spec} is Python code, which runs only when you name it with --reward")
    return spec


def load_reward(spec: Spec, runtime: Runtime) -> WeightedSum:
    if isinstance(spec, str):
        return WeightedSum([Part(_load(term, runtime), term.weight) for term in parse_spec(spec)])
    if callable(spec):
        return WeightedSum([Part(FunctionReward(spec), 1.0)])
    weighted = list(spec.items() if isinstance(spec, Mapping) else ((each, 1.0) for each in spec))
    if not weighted or not all(isinstance(weight, int | float) and 0 < abs(weight) < inf for _, weight in weighted):
        raise ValuetreeError("a sum of rewards needs at least one part, and weights other than 0")
    parts = [(part, weight) for each, weight in weighted for part in load_reward(each, runtime).parts]
    return WeightedSum([Part(part.reward, weight * part.weight) for part, weight in parts])


def _load(term: Term, runtime: Runtime) -> Reward:
    reward = _load_plain(term, runtime)
    return Modified(reward, term.prefixes, term.completion_only) if term.prefixes or term.completion_only else reward


def _load_plain(term: Term, runtime: Runtime) -> Reward:
    kind, target, detail, name = term[:4]
    if kind == "file":
        return FunctionReward.from_file(Path(target), detail)
    if kind == "module":
        return FunctionReward.from_module(target, detail)
    from valuetree.rewards.classifier import LabelReward, ScalarReward, ZeroShotReward
    from valuetree.rewards.text_quality import Coherence, Degenerate

    if kind == "degenerate":
        return Degenerate()
    if name == "sentiment":
        name = "sentiment:positive"
    if Path(target).is_dir():  # The name is stored, and must mean the same from any folder.
        name = ":".join(filter(None, [kind, str(Path(target).resolve()), detail]))
    if kind == "classifier":
        return LabelReward(name, target, detail, runtime)
    if kind == "zero-shot":
        return ZeroShotReward(name, target, [label.strip() for label in detail.split(",")], runtime)
    return Coherence(name, target, runtime) if kind == "coherence" else ScalarReward(name, target, runtime)
