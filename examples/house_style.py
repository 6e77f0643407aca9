"""The rewards of docs/tutorial.md: a rule, and a guard against meeting it by saying nothing."""

import re

FORBIDDEN = r"\bI\b|(?i:sorry|apolog)"


def rule(completions: list[list[dict[str, str]]]) -> list[float]:
    """1 if the answer never says "I" and never apologises."""
    return [float(not re.search(FORBIDDEN, answer["content"])) for [answer] in completions]


def length(completions: list[list[dict[str, str]]]) -> list[float]:
    """From 0 for an empty answer to 1 for 40 words or more."""
    return [min(len(answer["content"].split()) / 40, 1.0) for [answer] in completions]
