"""The tutorial's rewards. For a chat, each completion is a list of one message."""

import re

COLOURS = r"\b(red|orange|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y|golden|silver)\b"


def colour(completions: list[list[dict[str, str]]]) -> list[float]:
    """1 if the answer names a colour."""
    return [float(bool(re.search(COLOURS, answer["content"].lower()))) for [answer] in completions]


def sentence(completions: list[list[dict[str, str]]]) -> list[float]:
    """1 if it is a finished sentence of six words or more."""
    texts = [answer["content"].strip() for [answer] in completions]
    return [float(text.endswith(".") and len(text.split()) >= 6) for text in texts]
