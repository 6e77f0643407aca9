"""The stages of a training, told apart by what each step logged, so that any log has them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from valuetree.report.columns import Result


class LoggedStage(NamedTuple):
    """Consecutive steps that sampled and learnt in one way."""

    name: str
    meaning: str
    """What its steps do, and whose samples its curves describe."""
    rows: list[Result]
    trains_policy: bool


def stages_of(log: Sequence[Result], settings: Mapping[str, Any]) -> list[LoggedStage]:
    """`settings` are the run's. They say how each stage sampled, and are empty if they are lost."""
    stages = []
    for trains_policy, rows in groupby(log, key=lambda row: "loss/policy" in row):
        name, meaning = _policy_stage(settings) if trains_policy else _critic_stage(settings)
        stages.append(LoggedStage(name, meaning, list(rows), trains_policy))
    return stages


def _policy_stage(settings: Mapping[str, Any]) -> tuple[str, str]:
    if settings.get("proxy_for"):
        return "proxy", "the policy learns from the samples of a larger model that it steers"
    return "PPO", "the policy learns from its own samples"


def _critic_stage(settings: Mapping[str, Any]) -> tuple[str, str]:
    learns = "the policy is frozen and only the critic learns"
    if not settings:
        return "critic", f"{learns}, from samples that it may have steered"
    strength = settings.get("critic_strength") or 0
    steered = f"{learns}. The critic steers these samples at strength {strength:g}"
    caution = "so their scores are not the policy's own"
    if settings.get("critic_target") == "goal":
        return "critic, partly guided", f"{steered} up to a random token, {caution}"
    if strength:
        return "critic, guided", f"{steered}, {caution}"
    return "critic, unguided", f"{learns}, from samples that it does not steer"
