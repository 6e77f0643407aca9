"""From generations to a summary keyed by metric names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from statistics import median
from typing import Any

from valuetree.data.degeneracy import has_blank_run, is_degenerate, loops
from valuetree.errors import ValuetreeError
from valuetree.metrics.diversity import FEWEST_PROMPTS, distinct, div, stock_phrases
from valuetree.metrics.evaluation import Evaluation
from valuetree.metrics.mauve_score import mauve_of
from valuetree.metrics.readers import LanguageReader
from valuetree.metrics.settings import Scoring
from valuetree.models.encoders import SentenceEncoder
from valuetree.models.loading import load_tokenizer
from valuetree.rewards.reward import Reward, RewardInput, Score, score_all, without_folders
from valuetree.rewards.specs import Spec, load_reward, runs_code, stored_reward
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.generations import GenerationFile, Row, costs

_DEFAULT = ("goal_rate", "reward", "length", "perplexity", "dist_2", "dist_3", "degenerate")
_PERPLEXITY_CUTOFF = 1e4


class Evaluator:
    """Loads each model when it is first needed, once for any number of files."""

    def __init__(self, settings: Scoring) -> None:
        self.settings, self.asked = resolved(settings), set(settings.metrics or ())
        self.metrics: set[str] = set(settings.metrics or _DEFAULT)
        self._named = cache(lambda spec, dtype: load_reward(spec, settings.model_copy(update={"dtype": dtype})))
        self._language = cache(lambda name: LanguageReader(name, settings, settings.batch_size))
        self._encoder = cache(lambda name: SentenceEncoder(name, settings, settings.batch_size))
        self._verdicts: dict[Reward, dict[str, Score]] = {}

    def evaluate(
        self,
        generations: GenerationFile,
        reward: Spec | None = None,
        judge: str | None = None,
        stored: dict[str, Any] | None = None,
        save: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """`stored` and `save` keep the models' scores from one run to the next."""
        result, rows = (
            Evaluation(generations, self.settings.seed, {} if stored is None else stored, save),
            generations.rows,
        )
        self._add_reward(
            result, generations, self._reward_spec(result, reward, generations.meta.get("reward"), judge), judge
        )
        if judge:
            self._add_judge(result, rows, judge)
        _add_text_metrics(result, rows, self.metrics)
        by_model = {"length": self._add_length, "perplexity": self._add_perplexity}
        by_model |= {"coherence": self._add_coherence, "mauve": self._add_mauve}
        for metric, add in by_model.items():
            if metric in self.metrics:
                add(result, rows)
        self._add_by_prompt(result)
        result.summary |= costs(generations.meta)
        return result

    def _judged(self, judge: Reward, samples: Sequence[RewardInput]) -> list[Score]:
        """A judge is slow, and methods that start from the same seed share many texts. Each is judged once."""
        known = self._verdicts.setdefault(judge, {})
        keys = [repr(sample._replace(prompt=replace(sample.prompt, where=""))) for sample in samples]
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}
        known.update(zip(new, score_all(judge, list(new.values()), "judge"), strict=True))
        return [known[key] for key in keys]

    def _reward_spec(
        self, result: Evaluation, given: Spec | None, stored: str | None, judge: str | None
    ) -> Spec | None:
        if given is not None:
            return given
        needed = self.asked & {"reward", "worst_reward"} or (self.asked & {"goal_rate", "pass_at_k"} and not judge)
        if needed or (stored and not runs_code(stored)):
            return stored_reward(stored)
        result.note(
            f"the stored reward {stored} is Python code: name it with --reward to score with it",
            stored and not self.asked,
        )
        return None

    def _scores(
        self, result: Evaluation, rows: Sequence[Row], role: str, model: Reward, first: int | None
    ) -> dict[str, Any]:
        """Values and goals by row, with None for those after each prompt's `first`."""

        def score() -> dict[str, Any]:
            chosen = _firsts(rows, first or len(rows))
            samples = [RewardInput(rows[n].prompt, rows[n].completion, rows[n].token_ids or ()) for n in chosen]
            scores = self._judged(model, samples) if role == "judge" else score_all(model, samples, role)
            values: list[float | None] = [None] * len(rows)
            goals = values.copy()
            for number, each in zip(chosen, scores, strict=True):
                values[number], goals[number] = each.value if each.applies else None, 100.0 * bool(each.goal)
            return {
                "values": values,
                "reward": model.name,
                "parts": [each.parts for each in scores] if len(scores[0].parts) > 1 else None,
                "cut": sum(each.cut for each in scores),
                "goals": None if scores[0].goal is None else goals,
            }

        return result.measured(role, f"{model.name} {model.fingerprint} {first or ''}".rstrip(), score)

    def _add_reward(self, result: Evaluation, generations: GenerationFile, spec: Spec | None, judge: str | None) -> None:
        if spec is None or not self.metrics & {"reward", "goal_rate", "pass_at_k", "worst_reward"}:
            return
        model = self._named(spec, self.settings.dtype) if isinstance(spec, str) else load_reward(spec, self.settings)
        meta = generations.meta
        found = self._scores(result, generations.rows, "reward", model, None)
        goals, threshold = found["goals"], self.settings.goal_threshold
        if threshold is None and without_folders(meta.get("trained_reward") or "") == without_folders(model.name):
            threshold = meta.get("goal_threshold")
        if threshold is not None:
            parts = found.get("parts") or [[value and value / model.parts[0].weight] for value in found["values"]]
            goals = [100.0 * bool(Score(0, parts=tuple(own)).meets(threshold)) for own in parts]
            result.note(f"the goal is {model.names[0]} of {threshold:g} or more")
        if not goals and self.asked & {"goal_rate", "pass_at_k"} and not judge:
            raise ValuetreeError("goal_rate needs classes, and this reward has none: add --goal_threshold or a --judge")
        result.samples |= {"rewards": found["values"]} | ({"goals": goals} if goals else {})
        if goals and "goal_rate" in self.metrics:
            result.add("goal_rate", goals)
        if "reward" in self.metrics:
            result.add("reward", found["values"])
            result.note(f"reward is {without_folders(model.name)}")
            for name, values in zip(model.names, zip(*found.get("parts") or (), strict=True), strict=False):
                result.add(f"reward/{name}", values)
        if meta.get("identity", {}).get("reward weights"):
            sees_answers = runs_code(meta.get("reward") or "") and any(row.prompt.columns for row in generations.rows)
            result.summary["consults_reward"] = "oracle" if sees_answers else "yes"

    def _add_by_prompt(self, result: Evaluation) -> None:
        """Unless they are asked for, these two appear only where a prompt has several samples."""
        by_default = not self.asked and result.summary["samples_per_prompt"] > 1
        goals = result.samples.get("goals") or result.samples.get("goal_rate")
        for metric, values, pick in (("pass_at_k", goals, max), ("worst_reward", result.samples.get("rewards"), min)):
            if values and (by_default or metric in self.asked):
                by_prompt: dict[int, list[float]] = {}
                for group, value in zip(result.groups, values, strict=True):
                    by_prompt.setdefault(group, []).extend([] if value is None else [value])
                result.add(metric, [pick(own, default=None) for own in by_prompt.values()], list(by_prompt))

    def _add_judge(self, result: Evaluation, rows: Sequence[Row], judge: str) -> None:
        model, first = (
            self._named(judge, self.settings.judge_dtype or self.settings.dtype),
            self.settings.judge_samples,
        )
        goals = self._scores(result, rows, "judge", model, first)["goals"]
        if not goals:
            raise ValuetreeError(f"--judge {judge} has no classes: use a classifier or a zero-shot judge")
        metric = "judge_rate" if "goal_rate" in result.samples or "goal_rate" not in self.metrics else "goal_rate"
        result.add(metric, goals)
        result.note(
            f"{metric} is by {judge}" + (f", on each prompt's first {first} sample(s)" if None in goals else "")
        )

    def _add_length(self, result: Evaluation, rows: Sequence[Row]) -> None:
        if all(row.token_ids is not None for row in rows):
            result.add("length", [len(row.token_ids or []) for row in rows])
            return
        tokenizer = load_tokenizer(self.settings.fluency_model, self.settings)
        result.add("length", [len(tokenizer.tokenize(row.completion)) for row in rows])
        result.note(f"length is in {self.settings.fluency_model}'s tokens")

    def _add_perplexity(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name = self.settings.fluency_model
        values = result.measured(
            "fluency", f"{name} {self.settings.dtype}", lambda: self._language(name).perplexities(rows)
        )["values"]
        scored = [value for value in values if value is not None]
        dropped = sum(value >= _PERPLEXITY_CUTOFF for value in scored)
        result.add(
            "perplexity", [value if value is not None and value < _PERPLEXITY_CUTOFF else None for value in values]
        )
        result.summary |= {"perplexity_median": median(scored) if scored else None, "perplexity_dropped": dropped}
        result.note(f"perplexity is under {name}")
        result.note(f"{dropped} perplexities of 1e4 or more are left out of the mean", dropped)
        result.note(f"{len(values) - len(scored)} empty completions have no perplexity", len(values) > len(scored))

    def _add_coherence(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name = self.settings.coherence_model

        def measure() -> dict[str, Any]:
            cosines, cut = self._encoder(name).cosines([(row.prompt.text, row.completion) for row in rows], "coherence")
            return {"values": cosines, "cut": sum(cut)}

        found = result.measured("coherence", f"{name} {self.settings.dtype}", measure)
        result.add("coherence", found["values"])
        result.summary["coherence_model"] = name
        result.note(f"coherence is by {name}")

    def _add_mauve(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name, seed = self.settings.mauve_model, self.settings.seed
        found = result.measured(
            "mauve", f"{name} {self.settings.dtype} {seed}", lambda: mauve_of(rows, self._language(name), seed)
        )
        result.summary |= {
            "mauve": found.get("value"),
            "mauve_spread": found.get("spread"),
            "mauve_pairs": found.get("pairs", 0),
        }
        result.note(found["note"])
        problem = found.get("warning") if "value" in found else found["note"]
        if problem:
            result.summary["warnings"] = [problem]
            warn(f"{result.summary['file']}: {problem}")


def _firsts(rows: Sequence[Row], count: int) -> list[int]:
    """The places of each prompt's first `count` rows."""
    places: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        places.setdefault(row.group, []).append(number)
    return sorted(number for own in places.values() for number in own[:count])


def _add_text_metrics(result: Evaluation, rows: Sequence[Row], metrics: set[str]) -> None:
    by_prompt: dict[int, list[str]] = {}
    for row in rows:
        by_prompt.setdefault(row.group, []).append(row.completion)
    for n in (2, 3):
        if f"dist_{n}" in metrics:
            result.add(f"dist_{n}", [distinct(samples, n) for samples in by_prompt.values()], list(by_prompt))
    result.note(
        f"dist is over {result.summary['samples_per_prompt']:g} sample(s) a prompt", metrics & {"dist_2", "dist_3"}
    )
    if "degenerate" in metrics:
        for metric, test in (("degenerate", is_degenerate), ("loops", loops), ("blank_runs", has_blank_run)):
            result.add(metric, [100.0 * test(row.completion) for row in rows])
    if len(by_prompt) >= FEWEST_PROMPTS:
        result.add("stock_phrases", stock_phrases([row.completion for row in rows], result.groups))
    else:
        result.note(f"stock_phrases needs {FEWEST_PROMPTS} prompts or more", "stock_phrases" in metrics)
    if "div" in metrics:
        result.summary["div"] = div([row.completion for row in rows])
        if references := [row.prompt.reference for row in rows if row.prompt.reference]:
            result.summary["reference_div"] = div(references)
