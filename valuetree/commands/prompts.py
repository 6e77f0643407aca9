"""`valuetree prompts`: half-sentence prompts, sorted by sentiment, split into train and test."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from valuetree.commands import Values
from valuetree.config.commands import PromptsSettings
from valuetree.config.layers import layered, values_for
from valuetree.config.resolve import resolve
from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt, from_memory, read_prompts
from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Reward, RewardInput, score_all
from valuetree.rewards.specs import load_reward
from valuetree.runtime.console import printable, say
from valuetree.runtime.files import json_line, refuse_existing, write_atomically
from valuetree.runtime.settings import show_settings

if TYPE_CHECKING:
    from valuetree.networks import Networks

# A sentence ends at a line break, or at a mark and a space that closes no initial or "Mr."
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


def _files(settings: PromptsSettings) -> list[Path]:
    folders = (Path(settings.output_dir, split) for split in ("train", "test"))
    return [folder / f"{kind}.jsonl" for folder in folders for kind in _KINDS]


def main(config: Values, flags: Values) -> None:
    """Write `{train,test}/{negative,neutral,positive}.jsonl`, and print their sizes."""
    settings = PromptsSettings.parse(layered(values_for("prompts", config), flags))
    refuse_existing(_files(settings), settings.overwrite)

    from valuetree.load import Models
    from valuetree.networks import Networks

    show_settings(settings)
    reward = load_reward(settings.reward, settings)
    networks = Networks(Models(ModelSettings.on(settings, model=settings.model).run_or_model()))
    texts = _texts(settings, networks)
    lines: dict[Path, list[str]] = {path: [] for path in _files(settings)}
    for text, score in zip(texts, _scores(texts, reward, settings, networks), strict=True):
        line = json_line({"prompt": text, "score": round(score, 4)})
        lines[_file_for(text, score, settings)].append(line)
    for path, own in lines.items():
        write_atomically(path, Random(settings.seed).sample(own, len(own)))
    say(f"wrote {len(texts)} prompts under {settings.output_dir}")
    for path, own in lines.items():
        print(f"{len(own):>7} {printable(str(path))}")


def _file_for(text: str, score: float, settings: PromptsSettings) -> Path:
    # By opening words, so that near-copies of a prompt fall on one side.
    draw = Random(f"{settings.seed}/{text.lower().split()[:4]}").random()
    split = "test" if draw < settings.test_fraction else "train"
    kind = "neutral"
    if score <= settings.margin:
        kind = "negative"
    elif score >= 1 - settings.margin:
        kind = "positive"
    return Path(settings.output_dir, split, f"{kind}.jsonl")


def _texts(settings: PromptsSettings, networks: Networks) -> list[str]:
    if settings.corpus:
        corpus = [prompt.text for prompt in read_prompts(settings.corpus, settings)]
    else:
        corpus = _samples(
            networks, [""], settings.seed, samples=settings.texts, max_new_tokens=96, top_k=50
        )
    texts = list({half.lower(): half for half in half_sentences(corpus)}.values())
    if settings.exclude:
        texts = [text for text in texts if not re.search(settings.exclude, text, re.IGNORECASE)]
    if not texts:
        raise ValuetreeError("no English sentences of 8 to 32 words were found: give more text")
    return texts


def _scores(
    texts: Sequence[str], reward: Reward, settings: PromptsSettings, networks: Networks
) -> list[float]:
    """Each text's own score, or the share of its continuations that are positive."""
    count = settings.continuations
    if not count:
        inputs = [RewardInput(Prompt(text), "") for text in texts]
        return [score.value for score in score_all(reward, inputs, "scoring")]
    sampling = {"samples": count, "max_new_tokens": 20, "ban_eos": True, "top_p": 0.9}
    endings = _samples(networks, texts, settings.seed, **sampling)
    inputs = [RewardInput(Prompt(texts[n // count]), ending) for n, ending in enumerate(endings)]
    wins = [score.value > 0.5 for score in score_all(reward, inputs, "scoring")]
    return [sum(wins[start : start + count]) / count for start in range(0, len(wins), count)]


def _samples(networks: Networks, texts: Sequence[str], seed: int, **flags: Any) -> list[str]:
    from valuetree.plan import plan_decoding
    from valuetree.runtime.processes import World

    decoding = resolve(flags, {"method": "sample", "seed": seed, "kl": False}, networks.models.runs)
    plan = plan_decoding(networks, decoding, from_memory(texts))
    return [row["completion"] for row in plan.all_rows(World(alone=True), "sample")]
