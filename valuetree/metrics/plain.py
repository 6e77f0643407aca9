"""The metrics that need no model."""

from collections.abc import Collection, Sequence

from valuetree.data.degeneracy import has_blank_run, is_degenerate, loops
from valuetree.data.words import is_unspaced
from valuetree.metrics.diversity import FEWEST_PROMPTS, distinct, div, stock_phrases
from valuetree.metrics.evaluation import Evaluation
from valuetree.storage.generations import GenerationFile, Row

_FLAWS = {"degenerate": is_degenerate, "loops": loops, "blank_runs": has_blank_run}


def add_text_metrics(result: Evaluation, rows: Sequence[Row], metrics: Collection[str]) -> None:
    """Diversity and degeneracy, as far as `metrics` names them, and stock phrases in any case."""
    texts = [row.completion for row in rows]
    by_prompt = result.by_prompt(texts)
    sizes = [n for n in (1, 2, 3) if f"dist_{n}" in metrics]
    for n in sizes:
        result.add(f"dist_{n}", [distinct(own, n) for own in by_prompt.values()], list(by_prompt))
    if sizes:
        result.note(f"dist is over {result.summary['samples_per_prompt']:g} sample(s) a prompt")
    if "degenerate" in metrics:
        for metric, has_flaw in _FLAWS.items():
            result.add(metric, [100.0 * has_flaw(text) for text in texts])
    if len(by_prompt) >= FEWEST_PROMPTS:
        result.add("stock_phrases", stock_phrases(texts, result.groups))
    elif "stock_phrases" in metrics:
        result.note(f"stock_phrases needs {FEWEST_PROMPTS} prompts or more")
    if "div" in metrics:
        result.summary["div"] = div(texts)
        references = [row.prompt.reference for row in rows if row.prompt.reference]
        if references:
            result.summary["reference_div"] = div(references)
    if (sizes or "div" in metrics) and any(map(is_unspaced, texts)):
        result.note(
            "in a text with no spaces, dist counts each character as a word; "
            "so does div, if such text is a third of the file"
        )


def add_kl(result: Evaluation, generations: GenerationFile) -> None:
    """The nats that decoding recorded. A file that lacks them gets no figure."""
    values = [row.kl for row in generations.rows]
    lacking = values.count(None)
    if lacking == len(values):
        return
    result.add("kl", values)
    result.summary["kl_is_bound"] = bool(generations.meta.get("kl_is_bound"))
    result.summary["kl_candidates"] = generations.meta.get("kl_candidates")
    if lacking:
        result.note(f"{lacking} rows have no kl, and are left out of its mean")
