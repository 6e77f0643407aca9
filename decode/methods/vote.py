"""Self-consistency (Wang et al. 2022, arXiv 2203.11171): return a sample that gives the commonest answer."""

import re
from collections import defaultdict
from math import exp

from valuetree.decode.methods.base import Method, Need, sample_until
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Guide, SamplingParams, Search, Steps
from valuetree.runtime.settings import Pattern, Width

_NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?"


class Vote(Method, SamplingParams):
    candidates: Width = 10
    """How many whole samples to choose among."""
    answer: Pattern | None = None
    """A regular expression whose last match, or that match's first group, is the answer; by default the last number."""
    guide: Guide | None = None
    """What values a text."""

    def needs(self) -> set[Need]:
        return {"reward", "scale"} if self.guide == "reward" else {self.guide} if self.guide else set()

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        sampling = sample_until([node] * self.candidates, search, self)
        del node  # Holding the root would keep every node below it alive.
        samples = yield from sampling
        search.rng.shuffle(samples)  # They came shortest first, and a tie must not go by length.
        values = (yield from search.values(samples, self.guide)) if self.guide else [0.0] * len(samples)
        top = max(values)
        ballots: dict[str | None, list[tuple[float, Node]]] = defaultdict(list)
        for sample, value in zip(samples, values, strict=True):
            ballots[self.answer_in(sample.text)].append((exp(value - top), sample))  # A value may be below 0.
        winner = max(ballots, key=lambda answer: (answer is not None, sum(weight for weight, _ in ballots[answer])))
        return max(ballots[winner], key=lambda ballot: ballot[0])[1]

    def answer_in(self, text: str) -> str | None:
        """1,000 and 1000.0 are one answer."""
        matches = list(re.finditer(self.answer or _NUMBER, text))
        if not matches:
            return None
        answer = next((group for group in matches[-1].groups() if group is not None), matches[-1].group()).strip()
        return re.sub(r",|\.0+$", "", answer) if re.fullmatch(_NUMBER, answer) else answer
