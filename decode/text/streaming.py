"""A completion in pieces, as its tokens are decided."""

from collections.abc import Sequence
from itertools import chain

from valuetree.decode.text.task import Task


class TextStream:
    """Gives the text that newly decided tokens add. Joined, the pieces are the whole completion.

    It spells only the tokens whose text is not all sent, so a piece costs the same in any text.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._done = 0  # How many tokens have had all their text sent.
        self._context = task.context(reversed(task.ids))
        self._sent = 0  # How many characters have been sent of the tokens after those.

    def piece(self, tokens: Sequence[int], finished: bool = False) -> str:
        """What is new, and can no longer change, given all the completion's tokens so far."""
        stops = self._task.stop_texts
        recent = tokens[self._done :]
        marked = self._task.marked(self._context, recent, stops)
        ends = [marked.first_stop(stops)]
        if not finished:
            # Later tokens may complete a character, or a stop text.
            whole = marked.without_half_character()
            ends.append(whole.begun_stop(stops))
            if whole.text != marked.text:
                ends.append(len(whole.text))
        end = min((each for each in ends if each is not None), default=None)
        piece = marked.text[self._sent : end]
        self._sent += len(piece)
        if end is None:
            self._context = self._task.context(chain(reversed(recent), reversed(self._context)))
            self._done = len(tokens)
            self._sent = 0
        return piece
