"""`valuetree prompts`: half-sentence prompts, sorted by sentiment, split into train and test."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random

from valuetree.config.prompts import PromptsSettings
from valuetree.config.settings import GenerationSettings, ModelSettings
from valuetree.data.prompts import Prompt, from_memory, read_prompts
from valuetree.decode.methods.sample import Sample as Sampling
from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Reward, RewardInput, score_all
from valuetree.rewards.specs import load_reward
from valuetree.runtime.console import say
from valuetree.runtime.files import json_line, refuse_existing, write_atomically
from valuetree.runtime.processes import World
from valuetree.session import Session
from valuetree.workflows.planning import plan_decoding

# A sentence ends at a line break, or at a mark and a space, unless that closes an initial or a title like "Mr."
_BREAK = re.compile(r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.) ")
_PROSE = re.compile(r"[A-Z][A-Za-z0-9 ,.'’$%-]+")
_KINDS = ("negative", "neutral", "positive")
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
    rows: dict[Path, list[str]] = {
        folder / split / f"{kind}.jsonl": [] for split in ("train", "test") for kind in _KINDS
    }
    refuse_existing(rows, settings.overwrite)
    reward, session = (
        load_reward(settings.reward, settings),
        Session(ModelSettings.pick(settings.model_dump()).run_or_model()),
    )
    texts = _texts(settings, session)
    for text, score in zip(texts, _scores(texts, reward, settings, session), strict=True):
        # By opening words, so that near-copies of a prompt fall on one side.
        test = Random(f"{settings.seed}/{text.lower().split()[:4]}").random() < settings.test_fraction
        kind = "negative" if score <= settings.margin else "positive" if score >= 1 - settings.margin else "neutral"
        rows[folder / ("test" if test else "train") / f"{kind}.jsonl"].append(
            json_line({"prompt": text, "score": round(score, 4)})
        )
    for path, lines in rows.items():
        write_atomically(path, Random(settings.seed).sample(lines, len(lines)))
    say(f"wrote {len(texts)} prompts under {folder}")
    return {str(path): len(lines) for path, lines in rows.items()}


def _texts(settings: PromptsSettings, session: Session) -> list[str]:
    if settings.corpus:
        corpus = [prompt.text for prompt in read_prompts(settings.corpus, settings)]
    else:
        generation = GenerationSettings(samples=settings.texts, max_new_tokens=96, seed=settings.seed)
        corpus = _completions(session, [""], Sampling(top_k=50), generation)
    texts = list({half.lower(): half for half in half_sentences(corpus)}.values())
    if settings.exclude:
        texts = [text for text in texts if not re.search(settings.exclude, text, re.IGNORECASE)]
    if not texts:
        raise ValuetreeError("no English sentences of 8 to 32 words were found: give more text")
    return texts


def _scores(texts: Sequence[str], reward: Reward, settings: PromptsSettings, session: Session) -> list[float]:
    """Each text's own score, or the share of its continuations that are positive."""
    count = settings.continuations
    if not count:
        return [score.value for score in score_all(reward, [RewardInput(Prompt(text), "") for text in texts], "scoring")]
    generation = GenerationSettings(samples=count, max_new_tokens=20, ban_eos=True, seed=settings.seed)
    endings = _completions(session, texts, Sampling(top_p=0.9), generation)
    samples = [RewardInput(Prompt(texts[n // count]), ending) for n, ending in enumerate(endings)]
    wins = [score.value > 0.5 for score in score_all(reward, samples, "scoring")]
    return [sum(wins[start : start + count]) / count for start in range(0, len(wins), count)]


def _completions(session: Session, texts: Sequence[str], method: Sampling, generation: GenerationSettings) -> list[str]:
    plan = plan_decoding(session, from_memory(texts), method, generation)
    return [row["completion"] for row in plan.all_rows(World(alone=True), "sample")]
