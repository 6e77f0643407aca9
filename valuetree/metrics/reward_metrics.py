"""The metrics that come from a reward or a judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.metrics.evaluation import Evaluation, Measure
from valuetree.metrics.readers import model_stamp
from valuetree.metrics.settings import Scoring, check_judge
from valuetree.rewards.modified import unmodified
from valuetree.rewards.reward import RewardInput, Score, score_all
from valuetree.rewards.specs import (
    Spec,
    load_reward,
    must_be_named,
    runs_code,
    shareable,
    stored_terms,
)
from valuetree.rewards.weighted_sum import WeightedSum
from valuetree.storage.generations import GenerationFile, Row

_OF_VALUES = {"reward", "worst_reward", "worst_score"}
_OF_GOALS = {"goal_rate", "pass_at_k", "any_fails"}


class RewardMetrics:
    """Loads each named reward once, for any number of files."""

    def __init__(self, settings: Scoring) -> None:
        self.settings = settings
        self._asked = set(settings.metrics or ())
        self._named = cache(self._load)
        self._verdicts: dict[WeightedSum, dict[str, Score]] = {}

    def add_reward(
        self,
        result: Evaluation,
        generations: GenerationFile,
        given: Spec | None,
        grader: Mapping[str, Any],
        has_judge: bool,
    ) -> None:
        """The reward and the goal rate, by the given reward or else the one in `grader`, a meta."""
        meta = generations.meta
        needs_goals = bool(self._asked & _OF_GOALS) and not has_judge
        reward = self._reward(result, grader, given, needs_goals)
        if reward is None:
            return
        found = _measured(result, generations.rows, "reward", reward, score_all)
        goals = self._goals(result, grader, reward, found)
        if needs_goals and not goals:
            metric = "goal_rate" if "goal_rate" in self._asked else min(self._asked & _OF_GOALS)
            raise ValuetreeError(
                f"{metric} needs classes, and this reward has none: "
                "add --goal_threshold or a --judge"
            )
        result.samples["rewards"] = found["values"]
        if "worst_score" in self._asked:
            _keep_unwanted_scores(result, reward, found)
        if goals:
            result.samples["goals"] = goals
            if "goal_rate" in self.settings.wanted:
                result.add("goal_rate", goals)
        if "reward" in self.settings.wanted:
            result.add("reward", found["values"])
            result.note(f"reward is {_short_name(reward)}")
            by_part = zip(*found.get("parts") or (), strict=True)
            for name, values in zip(reward.names, by_part, strict=False):
                result.add(f"reward/{name}", values)
        if meta.get("identity", {}).get("reward weights"):
            is_code = runs_code(meta.get("reward") or "", meta.get("reward_terms"))
            sees_answers = is_code and any(row.prompt.columns for row in generations.rows)
            result.summary["consults_reward"] = "oracle" if sees_answers else "yes"

    def add_judge(self, result: Evaluation, rows: Sequence[Row], spec: str) -> None:
        """The judge's rate. It stands in for the goal rate where the reward gave none."""
        check_judge(spec)
        judge = self._named(spec, self.settings.judge_dtype or self.settings.dtype)
        first = self.settings.judge_samples
        found = _measured(result, rows, "judge", judge, self._judged, first)
        goals = found["goals"] or _verdicts_of_code(found["values"], spec)
        stands_in = "goal_rate" in self.settings.wanted and "goal_rate" not in result.samples
        metric = "goal_rate" if stands_in else "judge_rate"
        result.add(metric, goals)
        which = f", on each prompt's first {first} sample(s)" if first and None in goals else ""
        result.note(f"{metric} is by {spec}{which}")

    def add_by_prompt(self, result: Evaluation) -> None:
        """The metrics that take the best or the worst of each prompt's samples."""
        wanted = self._asked
        if not wanted and result.summary["samples_per_prompt"] > 1:
            wanted = {"pass_at_k", "worst_reward"}
        samples = result.samples
        goals = samples.get("goals") or samples.get("goal_rate") or samples.get("judge_rate") or []
        failures = [None if goal is None else 100 - goal for goal in goals]
        for metric, values, pick in (
            ("pass_at_k", goals, max),
            ("any_fails", failures, max),
            ("worst_reward", samples.get("rewards"), min),
            ("worst_score", samples.get("unwanted"), max),
        ):
            if values and metric in wanted:
                by_prompt = result.by_prompt(values)
                known = ([each for each in own if each is not None] for own in by_prompt.values())
                result.add(metric, [pick(own, default=None) for own in known], list(by_prompt))

    def _load(self, spec: Spec, dtype: str) -> WeightedSum:
        return load_reward(spec, self.settings.model_copy(update={"dtype": dtype}))

    def _reward(
        self, result: Evaluation, meta: Mapping[str, Any], given: Spec | None, needs_goals: bool
    ) -> WeightedSum | None:
        if not self.settings.wanted & (_OF_VALUES | _OF_GOALS):
            return None
        if isinstance(given, str):
            return self._named(given, self.settings.dtype)
        if given is not None:
            return load_reward(given, self.settings)
        name, terms = meta.get("reward"), meta.get("reward_terms")
        if needs_goals or self._asked & _OF_VALUES or (name and not must_be_named(name, terms)):
            return self._named(stored_terms(name, terms), self.settings.dtype)
        if name and not self._asked:
            result.note(
                f"the stored reward {name} is Python code or calls a server: "
                "name it with --reward to score with it"
            )
        return None

    def _goals(
        self, result: Evaluation, meta: Mapping[str, Any], reward: WeightedSum, found: Measure
    ) -> list[float | None] | None:
        """100 or 0 for each row: by a threshold if there is one, or else by the reward's class."""
        threshold = self.settings.goal_threshold
        trained, _ = shareable(meta.get("trained_reward") or "", None)
        if threshold is None and trained == _short_name(reward):
            threshold = meta.get("goal_threshold")
        if threshold is None:
            return found["goals"]
        result.note(f"the goal is {reward.names[0]} of {threshold:g} or more")
        return [100.0 * (value is not None and value >= threshold) for value in found["firsts"]]

    def _judged(self, judge: WeightedSum, samples: Sequence[RewardInput], role: str) -> list[Score]:
        """Judge each text once: a judge is slow, and methods with one seed share many texts."""
        known = self._verdicts.setdefault(judge, {})
        keys = [repr(each._replace(prompt=replace(each.prompt, where=""))) for each in samples]
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}
        known.update(zip(new, score_all(judge, list(new.values()), role), strict=True))
        return [known[key] for key in keys]


def _verdicts_of_code(values: Sequence[float | None], spec: str) -> list[float | None]:
    """A Python judge returns whether each text passes, or the chance that it does."""
    for value in values:
        if value is not None and not 0 <= value <= 1:
            raise ValuetreeError(
                f"--judge {spec} returned {value:g}: it must return True or False, or a chance"
            )
    return [None if value is None else 100.0 * (value >= 0.5) for value in values]


def _short_name(reward: WeightedSum) -> str:
    return shareable(reward.name, reward.terms)[0]


def _keep_unwanted_scores(result: Evaluation, reward: WeightedSum, found: Measure) -> None:
    """Each row's raw X, where the reward's first part is `not:X` or subtracts X."""
    term = reward.parts[0].term
    reversals = term.prefixes.count("not") + (term.weight < 0)
    if reversals % 2 == 0:
        result.note("worst_score needs a reward that begins with not:X; see worst_reward")
        return
    raw = [None if value is None else unmodified(value, term) for value in found["firsts"]]
    result.samples["unwanted"] = raw
    result.note(f"worst_score is of {replace(term, prefixes=()).without_folders().name}")


def _measured(
    result: Evaluation,
    rows: Sequence[Row],
    role: str,
    reward: WeightedSum,
    score: Callable[[WeightedSum, Sequence[RewardInput], str], list[Score]],
    first: int | None = None,
) -> Measure:
    """Values and goals by row, with None for the rows after each prompt's `first`."""

    def measure() -> Measure:
        places = result.by_prompt(range(len(rows))).values()
        chosen = sorted(number for own in places for number in own[:first])
        samples = [RewardInput(row.prompt, row.completion, row.token_ids or ()) for row in rows]
        scores = score(reward, [samples[number] for number in chosen], role)
        values: list[float | None] = [None] * len(rows)
        goals = values.copy()
        for number, each in zip(chosen, scores, strict=True):
            values[number] = each.value if each.applies else None
            goals[number] = 100.0 * bool(each.goal)
        return {
            "values": values,
            "reward": reward.name,
            "firsts": [each.parts[0] for each in scores],
            "parts": [each.parts for each in scores] if len(reward.parts) > 1 else None,
            "cut": sum(each.cut for each in scores),
            "goals": None if scores[0].goal is None else goals,
        }

    terms = [part.term for part in reward.parts]
    if any(term.runs_code or term.is_remote for term in terms):  # What it asks may have changed.
        return result.measured(role, None, measure)
    # A model's labels and tokenizer are not in its fingerprint, nor is a weight's seventh digit.
    parts = [(term.weight, term.target and model_stamp(term.target)) for term in terms]
    return result.measured(role, f"{reward.name} {reward.fingerprint} {parts} {first}", measure)
