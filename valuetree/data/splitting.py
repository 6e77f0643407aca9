"""Holding rows out, so that none shares a prompt or a text with a row that is trained on."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from networkx.utils import UnionFind

from valuetree.data.judgements import Judgement
from valuetree.errors import ValuetreeError


class Split(NamedTuple):
    """The rows to train on, and those to measure on."""

    training: list[Judgement]
    held_out: list[Judgement]
    groups: list[int]
    """For each held-out row, a number that it shares with those of the same prompt."""


def split_by_prompt(judgements: Sequence[Judgement], fraction: float, seed: int) -> Split:
    """Hold out whole groups of related rows, as near to `fraction` of the rows as they allow."""
    groups = _related(judgements)
    if len(groups) < 2:
        raise ValuetreeError(
            "all the rows share a prompt or a text, so none can be held out: "
            "add other prompts, and keep them in a prompt column"
        )
    Random(seed).shuffle(groups)
    room = min(round(fraction * len(judgements)), len(judgements) - 1)
    room = max(room, min(map(len, groups)))
    split = Split([], [], [])
    for number, group in enumerate(groups):
        if len(split.held_out) + len(group) <= room:
            split.held_out.extend(group)
            split.groups.extend([number] * len(group))
        else:
            split.training.extend(group)
    return split


def _related(judgements: Sequence[Judgement]) -> list[list[Judgement]]:
    """Rows that are linked by a key, directly or through other rows."""
    linked = UnionFind()
    keys = [list(_keys(judgement)) for judgement in judgements]
    for own in keys:
        linked.union(*own)
    # A prompt that was inferred may run on into words that both of its answers begin with.
    prompts = (each.texts[0].prompt.content for each in judgements)
    plain = {_plain(prompt) for prompt in prompts if isinstance(prompt, str)}
    shortest = ""
    for prompt in sorted(plain):
        if shortest and prompt.startswith(shortest):
            linked.union(prompt, shortest)
        else:
            shortest = prompt
    groups: dict[str, list[Judgement]] = {}
    for judgement, own in zip(judgements, keys, strict=True):
        groups.setdefault(linked[own[0]], []).append(judgement)
    return list(groups.values())


def _keys(judgement: Judgement) -> Iterator[str]:
    """Each text and its prompt. Of a chat, that is the first request, which later turns share."""
    for text in judgement.texts:
        yield _plain(text.whole)
        opening = text.prompt.content
        if not isinstance(opening, str):
            requests = (each.get("content") for each in opening if each["role"] != "system")
            opening = next(requests, None) or ""
        if opening.strip():
            yield _plain(opening)


def _plain(text: str) -> str:
    """In one case, and with one space after each word."""
    return "".join(f"{word} " for word in text.casefold().split())
