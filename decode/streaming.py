"""A completion in pieces, as its tokens are decided."""

from collections.abc import Sequence

from valuetree.decode.prefix import Task


class TextStream:
    """Gives the text that newly decided tokens add. Joined, the pieces are the whole completion."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._sent = 0

    def piece(self, tokens: Sequence[int], finished: bool = False) -> str:
        """What is new, and can no longer change, given all the completion's tokens so far."""
        text = self._task.completion(tokens)
        if not finished:
            text = _settled(text, self._task.stop_texts)
        piece = text[self._sent :]
        self._sent += len(piece)
        return piece


def _settled(text: str, stop_texts: Sequence[str]) -> str:
    """Without an ending that later tokens may change: half of a character, or the start of a stop text."""
    text = text.rstrip("\ufffd")
    begun = [size for stop in stop_texts for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(begun, default=0)]


