"""The tokens that a response lists: their texts and places, and the model's log-probabilities."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.sampling import best
from valuetree.decode.text.streaming import TextStream
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import refuse_nan
from valuetree.runtime.batching import logit_slices
from valuetree.serve.schemas import Json
from valuetree.serve.spelling import Spelling

_IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI writes this.


class Listed(NamedTuple):
    """A token, with the model's own log-probabilities from before any steering or temperature."""

    token: int
    logprob: float | None = None
    likeliest: dict[int, float] | None = None
    text: str = ""
    """What it adds to the choice's text. A split character goes to its last token."""
    offset: int = 0
    is_cut: bool = False
    """Whether it lies past the text's end."""


@torch.inference_mode()
def scored(model: LocalPolicy, path: Sequence[Prefix], count: int) -> list[Listed]:
    """Each position's token, with `count` alternatives, from the states in the model's cache."""
    listed = []
    for part in logit_slices(len(path), next(iter(model.caches.values())).device):
        logits = model.own_logits([prefix.parent for prefix in path[part] if prefix.parent])
        listed += _scored(logits, [prefix.token for prefix in path[part]], count)
    return listed


@torch.inference_mode()
def echoed(model: LocalPolicy, root: Prefix, count: int, spelling: Spelling) -> list[Listed]:
    """The tokens of the prompt that ends at `root`. A special one has text if that spelt it out."""
    task = root.task
    listed = [Listed(task.ids[0])]
    for logits in model.prompt_logits(root):
        listed += _scored(logits, task.ids[len(listed) : len(listed) + len(logits)], count)
    stream = TextStream(Task((), 0, spell=partial(spelling.showing, (), ()), silent=task.silent))
    prompt = task.prompt.text
    tokens: list[int] = []
    offset = 0
    for place, token in enumerate(task.ids):
        tokens.append(token)
        piece = stream.piece(tokens, finished=len(tokens) == len(task.ids))
        name = spelling.special.get(token)
        if name and prompt.startswith(name, offset + len(piece)):
            piece += name
        listed[place] = listed[place]._replace(text=prompt[offset:][: len(piece)], offset=offset)
        offset += len(listed[place].text)
    return listed


def _scored(logits: Tensor, tokens: Sequence[int], count: int) -> list[Listed]:
    logprobs = logits.log_softmax(1).clamp_(min=_IMPOSSIBLE)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    refuse_nan(own)
    top, ids = (each[:, :count].tolist() for each in best(logprobs, max(count, 1)))
    likeliest = (dict(zip(*row, strict=True)) for row in zip(ids, top, strict=True))
    return list(map(Listed, tokens, own, likeliest))


class Listing:
    """Finds each token's place in a text. A token waits there until its text has been sent."""

    def __init__(self, task: Task, start: int) -> None:
        self._stream = TextStream(replace(task, stop_texts=()))
        self._tokens: list[int] = []
        self._waiting: deque[Listed] = deque()
        self._end = start

    def add(self, new: Sequence[Listed], sent: int, finished: bool) -> list[Listed]:
        """The tokens of the first `sent` characters. A stop text is cut from the last ones."""
        for each in new:
            self._tokens.append(each.token)
            text = self._stream.piece(self._tokens, finished and each is new[-1])
            self._waiting.append(each._replace(text=text, offset=self._end))
            self._end += len(text)
        ready = []
        while self._waiting:
            token, logprob, likeliest, text, offset, _ = self._waiting[0]
            if offset + max(len(text), 1) > sent and not finished:
                break
            self._waiting.popleft()
            kept = text[: max(sent - offset, 0)]
            ready.append(Listed(token, logprob, likeliest, kept, min(offset, sent), offset >= sent))
        return ready


def of_a_completion(listed: Sequence[Listed], spelling: Spelling, as_ids: bool) -> Json:
    """In the form of /v1/completions. Of two alternatives that read alike, the likelier stays."""
    tops = []
    for token, logprob, likeliest, text, *_ in listed:
        top: dict[str, float | None] = {}
        for other, chance in ((likeliest or {}) | {token: logprob}).items():
            top.setdefault(spelling.label(other, as_ids, text if other == token else None), chance)
        tops.append(None if logprob is None else top)
    return {
        "tokens": [spelling.label(each.token, as_ids, each.text) for each in listed],
        "token_logprobs": [each.logprob for each in listed],
        "top_logprobs": tops,
        "text_offset": [each.offset for each in listed],
    }


def of_a_chat(listed: Sequence[Listed], spelling: Spelling, as_ids: bool) -> Json:
    """In the form of /v1/chat/completions."""

    def entry(token: int, logprob: float | None, text: str | None = None) -> Json:
        # Earlier tokens have given the bytes of any broken character that its text starts with.
        whole = spelling.name(token) if text is None else text.lstrip("\ufffd")
        own = list(spelling.part(token) or whole.encode())
        return {"token": spelling.label(token, as_ids, text), "logprob": logprob, "bytes": own}

    content: list[Json] = []
    for token, logprob, likeliest, text, _, is_cut in listed:
        others = {"top_logprobs": [entry(*pair) for pair in (likeliest or {}).items()]}
        content.append(entry(token, logprob, text) | others | ({"bytes": []} if is_cut else {}))
    return {"content": content, "refusal": None}
