"""From generations to a summary keyed by metric names."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from valuetree.metrics.mauve_score import mauve_of
from valuetree.metrics.plain import add_kl, add_text_metrics
from valuetree.metrics.readers import LanguageReader, model_stamp
from valuetree.metrics.reward_metrics import RewardMetrics
from valuetree.metrics.scorecard import Measure, Scorecard
from valuetree.metrics.settings import Scoring
from valuetree.models.encoders import SentenceEncoder
from valuetree.models.loading import load_tokenizer
from valuetree.rewards.specs import Spec
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.generations import GenerationFile, costs

_PERPLEXITY_CUTOFF = 1e4


class Evaluator:
    """Loads each model when it is first needed, once for any number of files."""

    def __init__(self, settings: Scoring) -> None:
        self.settings = resolved(settings)
        self._rewards = RewardMetrics(self.settings)
        self._language = cache(lambda name: LanguageReader(name, settings, settings.batch_size))
        self._encoder = cache(lambda name: SentenceEncoder(name, settings, settings.batch_size))

    def evaluate(
        self,
        generations: GenerationFile,
        reward: Spec | None = None,
        judge: str | None = None,
        grader: Mapping[str, Any] | None = None,
        keep_beside: Path | None = None,
    ) -> Scorecard:
        """Score one file. Scores that are kept beside a file are reused while they still hold.

        `grader` is the meta whose reward and goal threshold are the defaults, if not the file's.
        """
        card = Scorecard(generations, self.settings.seed, keep_beside)
        self._rewards.add_reward(card, reward, grader or card.meta, has_judge=bool(judge))
        if judge:
            self._rewards.add_judge(card, judge)
        add_kl(card)
        add_text_metrics(card, self.settings.wanted)
        by_model = {
            "length": self._add_length,
            "perplexity": self._add_perplexity,
            "coherence": self._add_coherence,
            "mauve": self._add_mauve,
        }
        for metric, add in by_model.items():
            if metric in self.settings.wanted:
                add(card)
        self._rewards.add_by_prompt(card)
        card.summary |= costs(card.meta)
        card.save()
        return card

    def _version_of(self, model: str) -> str:
        """What a stored score depends on, as far as is known without loading its model."""
        return f"{model} {model_stamp(model)} {self.settings.dtype}"

    def _add_length(self, card: Scorecard) -> None:
        if all(row.token_ids is not None for row in card.rows):
            card.add("length", [len(row.token_ids or []) for row in card.rows])
            return
        tokenizer = load_tokenizer(self.settings.fluency_model, self.settings)
        card.add("length", [len(tokenizer.tokenize(row.completion)) for row in card.rows])
        card.note(f"length is in {self.settings.fluency_model}'s tokens")

    def _add_perplexity(self, card: Scorecard) -> None:
        name = self.settings.fluency_model
        by = self._version_of(name)
        found = card.measured("fluency", by, lambda: self._language(name).perplexities(card.rows))
        values = found["values"]
        scored = [value for value in values if value is not None]
        kept = [None if value is None or value >= _PERPLEXITY_CUTOFF else value for value in values]
        dropped = sum(value >= _PERPLEXITY_CUTOFF for value in scored)
        card.add("perplexity", kept)
        card.summary["perplexity_median"] = median(scored) if scored else None
        card.summary["perplexity_dropped"] = dropped
        card.note(f"perplexity is under {name}")
        if dropped:
            card.note(f"{dropped} perplexities of 1e4 or more are left out of the mean")
        if len(values) > len(scored):
            card.note(f"{len(values) - len(scored)} empty completions have no perplexity")

    def _add_coherence(self, card: Scorecard) -> None:
        name = self.settings.coherence_model

        def measure() -> Measure:
            pairs = [(row.prompt.text, row.completion) for row in card.rows]
            cosines, cut = self._encoder(name).cosines(pairs, "coherence")
            return {"values": cosines, "cut": sum(cut)}

        card.add("coherence", card.measured("coherence", self._version_of(name), measure)["values"])
        card.summary["coherence_model"] = name
        card.note(f"coherence is by {name}")

    def _add_mauve(self, card: Scorecard) -> None:
        name = self.settings.mauve_model
        by = f"{self._version_of(name)} {card.seed}"
        found = card.measured("mauve", by, lambda: mauve_of(card, self._language(name)))
        card.summary["mauve"] = found.get("value")
        card.summary["mauve_spread"] = found.get("spread")
        card.summary["mauve_pairs"] = found.get("pairs", 0)
        card.note(found["note"])
        if problem := found.get("warning") if "value" in found else found["note"]:
            card.summary["warnings"] = [problem]
            warn(f"{card.summary['file']}: {problem}")
