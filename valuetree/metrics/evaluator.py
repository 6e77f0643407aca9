"""From generations to a summary keyed by metric names."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from valuetree.metrics.evaluation import Evaluation, Measure
from valuetree.metrics.mauve_score import mauve_of
from valuetree.metrics.plain import add_kl, add_text_metrics
from valuetree.metrics.readers import LanguageReader, model_stamp
from valuetree.metrics.reward_metrics import RewardMetrics
from valuetree.metrics.settings import Scoring
from valuetree.models.encoders import SentenceEncoder
from valuetree.models.loading import load_tokenizer
from valuetree.rewards.specs import Spec
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.generations import (
    GenerationFile,
    Row,
    costs,
    read_beside,
    read_generations,
    write_beside,
)

_PERPLEXITY_CUTOFF = 1e4


class Evaluator:
    """Loads each model when it is first needed, once for any number of files."""

    def __init__(self, settings: Scoring) -> None:
        self.settings = resolved(settings)
        self._rewards = RewardMetrics(self.settings)
        self._language = cache(lambda name: LanguageReader(name, settings, settings.batch_size))
        self._encoder = cache(lambda name: SentenceEncoder(name, settings, settings.batch_size))

    def evaluate_stored(
        self, path: Path, reward: Spec | None, judge: str | None, graded_like: Path
    ) -> Evaluation:
        """Score a file of ours. The scores are kept beside it as they come, for another time."""
        stored = {"measures": read_beside(path, "scores").get("measures", {})}
        save = partial(write_beside, path, "scores", stored)
        grader = read_beside(graded_like, "meta")
        result = self.evaluate(
            read_generations(path), reward, judge, stored["measures"], save, grader
        )
        write_beside(path, "scores", stored | {"goals": result.samples.get("goal_rate")})
        return result

    def evaluate(
        self,
        generations: GenerationFile,
        reward: Spec | None = None,
        judge: str | None = None,
        stored: dict[str, Measure] | None = None,
        save: Callable[[], None] = lambda: None,
        grader: Mapping[str, Any] | None = None,
    ) -> Evaluation:
        """Score one file. `stored` and `save` keep the models' scores from one run to the next.

        `grader` is the meta whose reward and goal threshold are the defaults, if not the file's.
        """
        rows = generations.rows
        measures = {} if stored is None else stored
        result = Evaluation(generations, self.settings.seed, measures, save)
        grader = grader or generations.meta
        self._rewards.add_reward(result, generations, reward, grader, has_judge=bool(judge))
        if judge:
            self._rewards.add_judge(result, rows, judge)
        add_kl(result, generations)
        add_text_metrics(result, rows, self.settings.wanted)
        by_model = {
            "length": self._add_length,
            "perplexity": self._add_perplexity,
            "coherence": self._add_coherence,
            "mauve": self._add_mauve,
        }
        for metric, add in by_model.items():
            if metric in self.settings.wanted:
                add(result, rows)
        self._rewards.add_by_prompt(result)
        result.summary |= costs(generations.meta)
        return result

    def _version_of(self, model: str) -> str:
        """What a stored score depends on, as far as is known without loading its model."""
        return f"{model} {model_stamp(model)} {self.settings.dtype}"

    def _add_length(self, result: Evaluation, rows: Sequence[Row]) -> None:
        if all(row.token_ids is not None for row in rows):
            result.add("length", [len(row.token_ids or []) for row in rows])
            return
        tokenizer = load_tokenizer(self.settings.fluency_model, self.settings)
        result.add("length", [len(tokenizer.tokenize(row.completion)) for row in rows])
        result.note(f"length is in {self.settings.fluency_model}'s tokens")

    def _add_perplexity(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name = self.settings.fluency_model
        found = result.measured(
            "fluency", self._version_of(name), lambda: self._language(name).perplexities(rows)
        )
        values = found["values"]
        scored = [value for value in values if value is not None]
        kept = [None if value is None or value >= _PERPLEXITY_CUTOFF else value for value in values]
        dropped = sum(value >= _PERPLEXITY_CUTOFF for value in scored)
        result.add("perplexity", kept)
        result.summary["perplexity_median"] = median(scored) if scored else None
        result.summary["perplexity_dropped"] = dropped
        result.note(f"perplexity is under {name}")
        if dropped:
            result.note(f"{dropped} perplexities of 1e4 or more are left out of the mean")
        if len(values) > len(scored):
            result.note(f"{len(values) - len(scored)} empty completions have no perplexity")

    def _add_coherence(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name = self.settings.coherence_model

        def measure() -> Measure:
            pairs = [(row.prompt.text, row.completion) for row in rows]
            cosines, cut = self._encoder(name).cosines(pairs, "coherence")
            return {"values": cosines, "cut": sum(cut)}

        found = result.measured("coherence", self._version_of(name), measure)
        result.add("coherence", found["values"])
        result.summary["coherence_model"] = name
        result.note(f"coherence is by {name}")

    def _add_mauve(self, result: Evaluation, rows: Sequence[Row]) -> None:
        name = self.settings.mauve_model
        seed = self.settings.seed
        by = f"{self._version_of(name)} {seed}"
        found = result.measured("mauve", by, lambda: mauve_of(rows, self._language(name), seed))
        result.summary["mauve"] = found.get("value")
        result.summary["mauve_spread"] = found.get("spread")
        result.summary["mauve_pairs"] = found.get("pairs", 0)
        result.note(found["note"])
        problem = found.get("warning") if "value" in found else found["note"]
        if problem:
            result.summary["warnings"] = [problem]
            warn(f"{result.summary['file']}: {problem}")
