"""The metrics that come from a reward or a judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.metrics.readers import model_stamp
from valuetree.metrics.scorecard import Measure, Scorecard
from valuetree.metrics.settings import Scoring, check_judge
from valuetree.rewards import specs
from valuetree.rewards.modified import unmodified
from valuetree.rewards.reward import RewardInput, Score, score_all, without_folders
from valuetree.rewards.specs import Spec, load_reward
from valuetree.rewards.terms import Term
from valuetree.rewards.weighted_sum import WeightedSum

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
        self, card: Scorecard, given: Spec | None, grader: Mapping[str, Any], has_judge: bool
    ) -> None:
        """The reward and the goal rate, by the given reward or else the one in `grader`, a meta."""
        needs_goals = bool(self._asked & _OF_GOALS) and not has_judge
        reward = self._reward(card, grader, given, needs_goals)
        if reward is None:
            return
        found = _measured(card, "reward", reward, score_all)
        card.summary["scored_by"] = name = specs.shareable(reward.name, reward.terms)[0]
        card.summary["goal"] = _goal_in_words(reward.parts[0].term) or f"a high score by {name}"
        threshold = self.settings.goal_threshold
        if threshold is None and name == without_folders(grader.get("trained_reward") or ""):
            threshold = grader.get("goal_threshold")
        goals = found["goals"]
        if threshold is not None:
            goals = [100.0 * (each is not None and each >= threshold) for each in found["firsts"]]
            card.summary["goal"] = f"a score by {reward.names[0]} of {threshold:g} or more"
            card.note(f"the goal is {card.summary['goal']}")
        if needs_goals and not goals:
            metric = "goal_rate" if "goal_rate" in self._asked else min(self._asked & _OF_GOALS)
            raise ValuetreeError(
                f"{metric} needs classes, and this reward has none: "
                "add --goal_threshold or a --judge"
            )
        card.samples |= {"rewards": found["values"], "goals": goals}
        if "worst_score" in self._asked:
            _keep_unwanted_scores(card, reward.parts[0].term, found)
        if goals and "goal_rate" in self.settings.wanted:
            card.add("goal_rate", goals)
        if "reward" in self.settings.wanted:
            card.add("reward", found["values"])
            card.note(f"reward is {name}")
            by_part = zip(*found.get("parts") or (), strict=True)
            for part, values in zip(reward.names, by_part, strict=False):
                card.add(f"reward/{part}", values)
        if card.meta.get("identity", {}).get("reward weights"):
            is_code = specs.runs_code(card.meta.get("reward") or "", card.meta.get("reward_terms"))
            sees_answers = is_code and any(row.prompt.columns for row in card.rows)
            card.summary["consults_reward"] = "oracle" if sees_answers else "yes"

    def add_judge(self, card: Scorecard, spec: str) -> None:
        """The judge's rate. It stands in for the goal rate where the reward gave none."""
        check_judge(spec)
        judge = self._named(spec, self.settings.judge_dtype)
        first = self.settings.judge_samples
        found = _measured(card, "judge", judge, self._judged, first)
        goals = found["goals"] or _verdicts_of_code(found["values"], spec)
        metric = "judge_rate"
        if "goal_rate" in self.settings.wanted and "goal_rate" not in card.samples:
            metric = "goal_rate"
            card.summary["goal"] = f"a text that passes the judge {spec}"
        card.add(metric, goals)
        which = f", on each prompt's first {first} sample(s)" if first and None in goals else ""
        card.note(f"{metric} is by {spec}{which}")

    def add_by_prompt(self, card: Scorecard) -> None:
        """The metrics that take the best or the worst of each prompt's samples."""
        wanted = self._asked
        if not wanted and card.summary["samples_per_prompt"] > 1:
            wanted = {"pass_at_k", "worst_reward"}
        samples = card.samples
        goals = samples.get("goals") or samples.get("goal_rate") or samples.get("judge_rate") or []
        failures = [None if goal is None else 100 - goal for goal in goals]
        for metric, values, pick in (
            ("pass_at_k", goals, max),
            ("any_fails", failures, max),
            ("worst_reward", samples.get("rewards"), min),
            ("worst_score", samples.get("unwanted"), max),
        ):
            if values and metric in wanted:
                by_prompt = card.by_prompt(values)
                known = ([each for each in own if each is not None] for own in by_prompt.values())
                card.add(metric, [pick(own, default=None) for own in known], list(by_prompt))

    def _load(self, spec: Spec, dtype: str | None = None) -> WeightedSum:
        return load_reward(spec, self.settings.model_copy(update={"dtype": dtype} if dtype else {}))

    def _reward(
        self, card: Scorecard, meta: Mapping[str, Any], given: Spec | None, needs_goals: bool
    ) -> WeightedSum | None:
        if not self.settings.wanted & (_OF_VALUES | _OF_GOALS):
            return None
        if given is not None:
            return self._named(given) if isinstance(given, str) else self._load(given)
        try:
            terms = specs.stored_terms(meta.get("reward"), meta.get("reward_terms"))
        except ValuetreeError as refusal:
            if needs_goals or self._asked & _OF_VALUES:
                raise
            if meta.get("reward") and not self._asked:
                card.note(str(refusal))
            return None
        return self._named(terms)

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


def _is_unwanted(term: Term) -> bool:
    return (term.prefixes.count("not") + (term.weight < 0)) % 2 == 1


def _goal_in_words(term: Term) -> str | None:
    """Only a part with classes has a goal of its own."""
    if term.kind == "ask":
        return f"the answer {'no' if _is_unwanted(term) else 'yes'} to “{term.detail}”"
    if term.kind not in ("classifier", "zero-shot"):
        return None
    label = term.detail.partition(",")[0] if term.kind == "zero-shot" else term.detail
    verb = "does not rate" if _is_unwanted(term) else "rates"
    return f"a text that a classifier {verb} as “{label}”"


def _keep_unwanted_scores(card: Scorecard, term: Term, found: Measure) -> None:
    """Each row's raw X, where the reward's first part is `not:X` or subtracts X."""
    if not _is_unwanted(term):
        card.note("worst_score needs a reward that begins with not:X; see worst_reward")
        return
    raw = [None if value is None else unmodified(value, term) for value in found["firsts"]]
    card.samples["unwanted"] = raw
    card.note(f"worst_score is of {replace(term, prefixes=()).without_folders().name}")


def _measured(
    card: Scorecard,
    role: str,
    reward: WeightedSum,
    score: Callable[[WeightedSum, Sequence[RewardInput], str], list[Score]],
    first: int | None = None,
) -> Measure:
    """Values and goals by row, with None for the rows after each prompt's `first`."""

    def measure() -> Measure:
        rows = card.rows
        places = card.by_prompt(range(len(rows))).values()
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
        return card.measured(role, None, measure)
    # A model's labels and tokenizer are not in its fingerprint, nor is a weight's seventh digit.
    parts = [(term.weight, term.target and model_stamp(term.target)) for term in terms]
    return card.measured(role, f"{reward.name} {reward.fingerprint} {parts} {first}", measure)
