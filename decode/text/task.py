"""A prompt to continue, and how its tokens are spelt."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from valuetree.data.prompts import Prompt
from valuetree.decode.text.stops import Mark, MarkedText

_CONTEXT = 4  # A character has at most this many bytes, and so spans at most this many tokens.


def _as_characters(before: Sequence[int], tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class Constraint(NamedTuple):
    """What a request changes in the model's own logits, as OpenAI and transformers define it."""

    prompt: Sequence[int]
    biases: Mapping[int, float]
    presence: float = 0.0
    frequency: float = 0.0
    """These two are taken off for each token of the completion: once, and for each use."""
    repetition: float = 1.0
    """It divides a positive logit of any token so far, and multiplies a negative one."""
    grammar: Any = None
    """llguidance's matcher, at the completion's start."""


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt to continue."""

    ids: Sequence[int]
    max_new_tokens: int
    stop: frozenset[int] = frozenset()
    prompt: Prompt = Prompt("")  # noqa: RUF009
    stop_texts: Sequence[str] = ()
    spell: Callable[[Sequence[int], Sequence[int]], str] = _as_characters
    """The text that some tokens add to those before them."""
    silent: Mapping[int, str] = field(default_factory=dict, repr=False)
    """The tokens that add no text, and the names by which a stop text may mean them."""
    cache_salt: str | None = ""
    """Prompts share a remembered start only if their salts are equal, and never under None."""
    instructed: Mapping[str, Sequence[int]] = field(default_factory=dict, repr=False)
    """By the name of each instruction that is a proxy, the prompt's ids with that instruction."""
    constraint: Constraint | None = None
    forking: set[object] = field(default_factory=set, init=False, repr=False)
    """The back ends that keep `Forks` in this task's tree. Until one does, nodes make no room."""

    @property
    def longest_prompt(self) -> int:
        """In tokens, with any of the instructions."""
        return max(map(len, [self.ids, *self.instructed.values()]))

    def completion(self, tokens: Sequence[int]) -> str:
        """The tokens' text, up to the first stop text in it."""
        marked = self.marked(self.ids, tokens, self.stop_texts)
        return marked.text[: marked.first_stop(self.stop_texts)]

    def marked(
        self, before: Sequence[int], tokens: Sequence[int], texts: Sequence[str]
    ) -> MarkedText:
        """What `tokens` add to those `before`, with the special tokens that `texts` name."""
        whole = self.spell(before, tokens)
        marks = []
        for place, token in enumerate(tokens if texts else ()):
            name = self.silent.get(token)
            if name and any(name in text for text in texts):
                earlier = commonprefix([self.spell(before, tokens[:place]), whole])
                marks.append(Mark(len(earlier), name))
        return MarkedText(whole, marks)

    def context(self, backwards: Iterable[int]) -> list[int]:
        """Given a text's tokens from last to first, those that bear on how the next is spelt."""
        spoken = (token for token in backwards if token not in self.silent)
        return list(islice(spoken, _CONTEXT))[::-1]
