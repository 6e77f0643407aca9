"""`valuetree prompts`: half-sentence prompts, sorted by sentiment, split into train and test."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random

from valuetree.api import Decoder
from valuetree.core.console import say
from valuetree.core.errors import ValuetreeError
from valuetree.core.files import json_line, write_atomically
from valuetree.core.prompts import Prompt, read_prompts
from valuetree.rewards.reward import Reward, Sample, score_all
from valuetree.rewards.specs import load_reward
from valuetree.settings import PromptsSettings

# A sentence ends at a line break, or at a mark and a space, unless that closes an initial or a title like "Mr."
_BREAK = re.compile(r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.) ")
_PROSE = re.compile(r"[A-Z][A-Za-z0-9 ,.'’$%-]+")
_WORDS = range(8, 33)  # Of the whole sentence.


def half_sentences(texts: Iterable[str]) -> Iterator[str]:
    """The first half of each whole sentence of plain English prose."""
    for text in texts:
        for sentence in _BREAK.split(text):
            words = sentence.split()
            half = " ".join(words[: len(words) // 2])
            if len(words) in _WORDS and words[-1][-1] in ".!?" and _PROSE.fullmatch(half):
                yield half


def build_prompt_sets(settings: PromptsSettings) -> dict[str, int]:
    """Writes `{train,test}/{negative,neutral,positive}.jsonl`, and returns how many rows each has."""
    folder = Path(settings.output_dir)
    paths = {
        (split, kind): folder / split / f"{kind}.jsonl"
        for split in ("train", "test")
        for kind in ("negative", "neutral", "positive")
    }
    if not settings.overwrite and (taken := [path for path in paths.values() if path.exists()]):
        raise ValuetreeError(f"{taken[0]} exists: choose another --output_dir, or pass --overwrite")
    corpus = [prompt.text for prompt in read_prompts(settings.corpus, settings)] if settings.corpus else None
    reward = load_reward(settings.reward, settings)
    decoder = (
        Decoder(
            settings.model, device=settings.device, dtype=settings.dtype, trust_remote_code=settings.trust_remote_code
        )
        if settings.model
        else None
    )
    if corpus is None:
        assert decoder is not None
        corpus = decoder.generate(
            [""], "sample", samples=settings.texts, max_new_tokens=96, top_k=50, seed=settings.seed
        )
    texts = list({half.lower(): half for half in half_sentences(corpus)}.values())
    if settings.exclude:
        texts = [text for text in texts if not re.search(settings.exclude, text, re.IGNORECASE)]
    if not texts:
        raise ValuetreeError("no English sentences of 8 to 32 words were found: give more text")
    if settings.continuations:
        assert decoder is not None
        count = settings.continuations
        endings = decoder.generate(
            texts, "sample", samples=count, max_new_tokens=20, top_p=0.9, ban_eos=True, seed=settings.seed
        )
        wins = _scores(
            reward, [Sample(Prompt(texts[n // count]), ending) for n, ending in enumerate(endings)], "scoring"
        )
        scores = [
            sum(value > 0.5 for value in wins[start : start + count]) / count for start in range(0, len(wins), count)
        ]
    else:
        scores = _scores(reward, [Sample(Prompt(text), "") for text in texts], "scoring")
    rows: dict[tuple[str, str], list[str]] = {key: [] for key in paths}
    for text, score in zip(texts, scores, strict=True):
        # By opening words, so that near-copies of a prompt fall on one side.
        test = Random(f"{settings.seed}/{text.lower().split()[:4]}").random() < settings.test_fraction
        kind = "negative" if score <= settings.margin else "positive" if score >= 1 - settings.margin else "neutral"
        rows["test" if test else "train", kind].append(json_line({"prompt": text, "score": round(score, 4)}))
    for key, path in paths.items():
        write_atomically(path, Random(settings.seed).sample(rows[key], len(rows[key])))
    say(f"wrote {len(texts)} prompts under {folder}")
    return {str(path): len(rows[key]) for key, path in paths.items()}


def _scores(reward: Reward, samples: Sequence[Sample], label: str) -> list[float]:
    return [score.value for score in score_all(reward, samples, label)]
