"""From the text of `--reward` or `--judge` to a reward."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.rewards.function import FunctionReward
from valuetree.rewards.reward import Reward
from valuetree.runtime.settings import Runtime

Spec = str | Callable[..., Any]
_SENTIMENT = "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_NLI = "zero-shot:facebook/bart-large-mnli"
_ALIASES = {
    "sentiment": f"{_SENTIMENT}:positive",
    "sentiment:positive": f"{_SENTIMENT}:positive",
    "sentiment:negative": f"{_SENTIMENT}:negative",
    "nli:positive": f"{_NLI}:positive,negative",
    "nli:negative": f"{_NLI}:negative,positive",
}
FORMS = (
    "sentiment:positive, sentiment:negative, classifier:MODEL:LABEL, model:MODEL, "
    "zero-shot:MODEL:LABEL,OTHER, nli:positive, nli:negative or FILE.py:FUNCTION"
)


def parse_spec(spec: str) -> tuple[str, str, str]:
    """The kind of reward, its model or file, and its label or function."""
    full = _ALIASES.get(spec, spec)
    kind, _, rest = full.partition(":")
    target, _, detail = rest.rpartition(":")
    if kind == "model" and rest:
        return kind, rest, ""
    if target and detail and (kind == "classifier" or (kind == "zero-shot" and "," in detail)):
        return kind, target, detail
    path, _, function = full.rpartition(":")
    if path.endswith(".py") and function:
        if not Path(path).expanduser().is_file():
            raise ValuetreeError(f"the reward's file {path} does not exist")
        return "python", path, function
    raise ValuetreeError(f"{spec!r} is not a reward: use {FORMS}")


def runs_code(spec: str) -> bool:
    return _ALIASES.get(spec, spec).partition(":")[0] not in ("model", "classifier", "zero-shot") or ".py:" in spec


def stored_reward(spec: str | None) -> str:
    """A spec read from a manifest. Files get passed around, so none may by itself make us run code."""
    if not spec:
        raise ValuetreeError(f"--reward is needed: {FORMS}")
    if runs_code(spec):
        raise ValuetreeError(f"the stored reward {spec} is Python code, which runs only when you name it with --reward")
    return spec


def load_reward(spec: Spec, runtime: Runtime) -> Reward:
    if callable(spec):
        return FunctionReward(spec)
    kind, target, detail = parse_spec(spec)
    if kind == "python":
        return FunctionReward.from_file(Path(target), detail)
    from valuetree.rewards.classifier import LabelReward, ScalarReward, ZeroShotReward

    if spec == "sentiment":
        spec = "sentiment:positive"
    if Path(target).is_dir():  # The name is stored, and must mean the same from any folder.
        spec = ":".join(filter(None, [kind, str(Path(target).resolve()), detail]))
    if kind == "classifier":
        return LabelReward(spec, target, detail, runtime)
    if kind == "zero-shot":
        return ZeroShotReward(spec, target, [label.strip() for label in detail.split(",")], runtime)
    return ScalarReward(spec, target, runtime)
