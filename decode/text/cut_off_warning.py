"""The warning that a chat's answers do not fit in the length limit."""

from collections.abc import Iterable

from valuetree.decode.text.task import Task
from valuetree.runtime.console import warn

Ending = tuple[Task, str]
"""A completion's task, and why it ended: `stop` or `length`."""


def warn_if_cut_off(endings: Iterable[Ending], consequence: str = "") -> bool:
    """Warn if most answers to chats were cut off, and say whether they were.

    A plain text is expected to run to the limit, so it is not counted.
    """
    answers = [ending for ending in endings if not isinstance(ending[0].prompt.content, str)]
    limits = [task.max_new_tokens for task, reason in answers if reason == "length"]
    if 2 * len(limits) <= len(answers):
        return False
    share = len(limits) / len(answers)
    which = f"{share:.0%} of the chat answers were" if len(answers) > 1 else "the answer was"
    warn(f"{which} cut off at {limits[0]} tokens{consequence}: raise --max_new_tokens")
    return True
