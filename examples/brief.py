"""A reward in TRL's convention. `topic` is a column of the prompt file."""

from typing import Any


def brief(completions: list[list[dict[str, str]]], topic: list[str], **others: Any) -> list[float]:
    """A point for naming the topic, a point for finishing the sentence, and a twentieth off for each word."""
    texts = [messages[0]["content"].strip() for messages in completions]
    return [
        (name.removesuffix("s") in text.lower()) + text.endswith((".", "!")) - len(text.split()) / 20
        for text, name in zip(texts, topic, strict=True)
    ]
