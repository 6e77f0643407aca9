"""The metrics that need no model."""

from collections.abc import Collection

from valuetree.data.degeneracy import has_blank_run, is_degenerate, loops
from valuetree.data.words import is_unspaced
from valuetree.metrics.diversity import FEWEST_PROMPTS, distinct, div, stock_phrases
from valuetree.metrics.scorecard import Scorecard

_FLAWS = {"degenerate": is_degenerate, "loops": loops, "blank_runs": has_blank_run}


def add_text_metrics(card: Scorecard, metrics: Collection[str]) -> None:
    """Diversity and degeneracy, as far as `metrics` names them, and stock phrases in any case."""
    texts = [row.completion for row in card.rows]
    by_prompt = card.by_prompt(texts)
    sizes = [n for n in (1, 2, 3) if f"dist_{n}" in metrics]
    for n in sizes:
        card.add(f"dist_{n}", [distinct(own, n) for own in by_prompt.values()], list(by_prompt))
    if sizes:
        card.note(f"dist is over {card.summary['samples_per_prompt']:g} sample(s) a prompt")
    if "degenerate" in metrics:
        for metric, has_flaw in _FLAWS.items():
            card.add(metric, [100.0 * has_flaw(text) for text in texts])
    if len(by_prompt) >= FEWEST_PROMPTS:
        card.add("stock_phrases", stock_phrases(texts, card.groups))
    elif "stock_phrases" in metrics:
        card.note(f"stock_phrases needs {FEWEST_PROMPTS} prompts or more")
    if "div" in metrics:
        card.summary["div"] = div(texts)
        references = [row.prompt.reference for row in card.rows if row.prompt.reference]
        if references:
            card.summary["reference_div"] = div(references)
    if (sizes or "div" in metrics) and any(map(is_unspaced, texts)):
        card.note(
            "in a text with no spaces, dist counts each character as a word; "
            "so does div, if such text is a third of the file"
        )


def add_kl(card: Scorecard) -> None:
    """The nats that decoding recorded. A file that lacks them gets no figure."""
    known = [row.kl for row in card.rows if row.kl]
    if not known:
        return
    card.add("kl", [row.kl.kl if row.kl else None for row in card.rows])
    card.summary["kl_is_bound"] = any(each.kl_is_bound for each in known)
    card.summary["kl_candidates"] = known[0].kl_candidates
    if lacking := len(card.rows) - len(known):
        card.note(f"{lacking} rows have no kl, and are left out of its mean")
