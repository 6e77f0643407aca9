"""From generations to a summary keyed by metric names."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import Any

from valuetree.core.console import warn
from valuetree.core.degeneracy import has_blank_run, is_degenerate, loops
from valuetree.core.errors import ValuetreeError
from valuetree.core.generations import Generations, Row
from valuetree.core.models import load_tokenizer
from valuetree.metrics.diversity import distinct, div
from valuetree.metrics.intervals import mean_with_interval
from valuetree.metrics.mauve_score import mauve_of
from valuetree.metrics.readers import LanguageReader, SentenceEncoder
from valuetree.metrics.settings import Scoring
from valuetree.metrics.table import costs
from valuetree.rewards.reward import Reward, Sample, Score, score_all
from valuetree.rewards.specs import Spec, load_reward, runs_code, stored_reward

_DEFAULT = ("goal_rate", "reward", "length", "perplexity", "dist_2", "dist_3", "degenerate")
_PERPLEXITY_CUTOFF = 1e4


@dataclass
class Evaluation:
    groups: list[int]
    seed: int
    summary: dict[str, Any]
    samples: dict[str, Sequence[float | None]] = field(default_factory=dict)
    """Each metric's value on each row."""

    def add(self, metric: str, values: Sequence[float | None], groups: Sequence[int] | None = None) -> None:
        self.samples[metric] = values
        self.summary[metric], self.summary["intervals"][metric] = mean_with_interval(
            values, groups or self.groups, self.seed
        )

    def note(self, text: str, when: Any = True) -> None:
        if when:
            self.summary["notes"].append(text)


class Evaluator:
    """Loads each model when it is first needed, once for any number of files."""

    def __init__(self, settings: Scoring) -> None:
        self.settings = settings
        self._reward = cache(lambda spec, dtype: load_reward(spec, settings.model_copy(update={"dtype": dtype})))
        self._language = cache(lambda name: LanguageReader(name, settings, settings.batch_size))
        self._encoder = cache(lambda name: SentenceEncoder(name, settings, settings.batch_size))
        self._verdicts: dict[Reward, dict[str, Score]] = {}

    def evaluate(
        self,
        generations: Generations,
        reward: Spec | None = None,
        judge: str | None = None,
        stored: dict[str, Any] | None = None,
        save: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """What models said of these texts before is taken from `stored`; what they say now is added, and saved."""
        settings, rows = self.settings, generations.rows
        metrics = set(settings.metrics or _DEFAULT)
        prompts = max(row.group for row in rows) + 1
        summary = {
            "file": generations.name,
            "prompts": prompts,
            "samples_per_prompt": len(rows) / prompts,
            "intervals": {},
            "notes": [],
        }
        result = Evaluation([row.group for row in rows], settings.seed, summary)
        measures = {} if stored is None else stored
        texts = hashlib.sha256(repr([(row.prompt.content, row.completion) for row in rows]).encode()).hexdigest()[:16]

        def measured(name: str, by: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            if measures.get(name, {}).get("by") != (key := f"{by} {texts}"):
                measures[name] = {"by": key, **measure()}
                save()
            result.note(
                f"{measures[name].get('cut')} texts overflowed the {name} model's window and were cut",
                measures[name].get("cut"),
            )
            return measures[name]

        self._add_rewards(result, generations, metrics, reward, judge, measured)
        _add_text_metrics(result, rows, metrics)
        if "length" in metrics:
            tokenizer = (
                None
                if all(row.token_ids is not None for row in rows)
                else load_tokenizer(settings.fluency_model, settings)
            )
            result.add(
                "length",
                [len(tokenizer.tokenize(row.completion) if tokenizer else row.token_ids or []) for row in rows],
            )
            result.note(f"length is in {settings.fluency_model}'s tokens", tokenizer)
        if "perplexity" in metrics:
            name = settings.fluency_model
            found = measured(
                "fluency", f"{name} {settings.dtype}", lambda: _columns(*self._language(name).perplexities(rows))
            )
            _add_perplexity(result, found["values"], name)
        if "coherence" in metrics:
            name = settings.coherence_model
            result.add(
                "coherence",
                measured(
                    "coherence", f"{name} {settings.dtype}", lambda: _columns(*self._encoder(name).coherences(rows))
                )["values"],
            )
            summary["coherence_model"] = name
            result.note(f"coherence is by {name}")
        if "mauve" in metrics:
            name = settings.mauve_model
            found = measured(
                "mauve",
                f"{name} {settings.dtype} {settings.seed}",
                lambda: mauve_of(rows, self._language(name), settings.seed),
            )
            summary |= {
                "mauve": found.get("value"),
                "mauve_spread": found.get("spread"),
                "mauve_pairs": found.get("pairs", 0),
            }
            result.note(found["note"])
            if problem := found.get("warning") or ("value" not in found and found["note"]):
                summary["warnings"] = [problem]
                warn(f"{generations.name}: {problem}")
        summary |= costs(generations.meta)
        return result

    def _judged(self, judge: Reward, samples: Sequence[Sample]) -> list[Score]:
        """A judge is slow, and methods that start from the same seed share many texts. Each is judged once."""
        known = self._verdicts.setdefault(judge, {})
        keys = [repr(sample._replace(prompt=replace(sample.prompt, where=""))) for sample in samples]
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}
        known.update(zip(new, score_all(judge, list(new.values()), "judge"), strict=True))
        return [known[key] for key in keys]

    def _add_rewards(
        self,
        result: Evaluation,
        generations: Generations,
        metrics: set[str],
        reward: Spec | None,
        judge: str | None,
        measured: Any,
    ) -> None:
        def scored(role: str, spec: Spec, dtype: str, each_prompt: int | None = None) -> dict[str, Any]:
            model, rows = self._reward(spec, dtype), generations.rows

            def score() -> dict[str, Any]:
                chosen = _firsts(rows, each_prompt or len(rows))
                samples = [Sample(rows[n].prompt, rows[n].completion, rows[n].token_ids or ()) for n in chosen]
                scores = self._judged(model, samples) if role == "judge" else score_all(model, samples, role)
                values: list[float | None] = [None] * len(rows)
                goals = values.copy()
                for number, each in zip(chosen, scores, strict=True):
                    values[number], goals[number] = each.value, 100.0 * bool(each.goal)
                cut = sum(each.cut for each in scores)
                return {**_columns(values, cut), "goals": None if scores[0].goal is None else goals}

            return measured(role, f"{model.name} {model.fingerprint} {each_prompt or ''}".rstrip(), score)

        asked, known = set(self.settings.metrics or ()), generations.meta.get("reward")
        if reward is None and known and not runs_code(known):
            reward = known
        if reward is None and ("reward" in asked or ("goal_rate" in asked and not judge)):
            stored_reward(known)
        result.note(
            f"the stored reward {known} is Python code: name it with --reward to score with it",
            known and not reward and not asked,
        )
        if reward is not None and metrics & {"reward", "goal_rate"}:
            found = scored("reward", reward, self.settings.dtype)
            if found["goals"] and "goal_rate" in metrics:
                result.add("goal_rate", found["goals"])
            elif "goal_rate" in asked and not judge:
                raise ValuetreeError(
                    "goal_rate needs classes, and this reward has none: add a --judge, or ask for reward"
                )
            if "reward" in metrics:
                result.add("reward", found["values"])
        if judge:
            first = self.settings.judge_samples
            if not (goals := scored("judge", judge, self.settings.judge_dtype or self.settings.dtype, first)["goals"]):
                raise ValuetreeError(f"--judge {judge} has no classes: use a classifier or a zero-shot judge")
            metric = "judge_rate" if "goal_rate" in result.samples or "goal_rate" not in metrics else "goal_rate"
            result.add(metric, goals)
            result.note(
                f"{metric} is by {judge}" + (f", on each prompt's first {first} sample(s)" if None in goals else "")
            )


def _firsts(rows: Sequence[Row], count: int) -> list[int]:
    """The places of each prompt's first `count` rows."""
    places: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        places.setdefault(row.group, []).append(number)
    return sorted(number for own in places.values() for number in own[:count])


def _columns(values: Sequence[float | None], cut: int) -> dict[str, Any]:
    return {"values": values, "cut": cut}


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
    if "div" in metrics:
        result.summary["div"] = div([row.completion for row in rows])
        if references := [row.prompt.reference for row in rows if row.prompt.reference]:
            result.summary["reference_div"] = div(references)


def _add_perplexity(result: Evaluation, values: Sequence[float | None], model: str) -> None:
    scored = [value for value in values if value is not None]
    dropped = sum(value >= _PERPLEXITY_CUTOFF for value in scored)
    result.add("perplexity", [value if value is not None and value < _PERPLEXITY_CUTOFF else None for value in values])
    result.summary |= {"perplexity_median": median(scored) if scored else None, "perplexity_dropped": dropped}
    result.note(f"perplexity is under {model}")
    result.note(f"{dropped} perplexities of 1e4 or more are left out of the mean", dropped)
    result.note(f"{len(values) - len(scored)} empty completions have no perplexity", len(values) > len(scored))
