"""The report's opening sentence, which says what the methods were asked to do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.report.columns import Result
from valuetree.rewards.reward import without_folders
from valuetree.rewards.specs import stored_terms
from valuetree.runtime.console import printable
from valuetree.storage.generations import GenerationFile

_EXAMPLE_CHARACTERS = 80
# The notes in which scoring says that the goal is not the reward's own class.
_GOAL_NOTES = {
    "the goal is ": "a text with a score by {}",
    "goal_rate is by ": "a text that passes the judge {}",
}


def task_sentence(results: Sequence[Result], files: Sequence[GenerationFile]) -> str:
    """It is empty if there are no texts, as in the report of a training alone."""
    if not files:
        return ""
    example = " ".join(files[0].rows[0].prompt.text.split())
    if len(example) > _EXAMPLE_CHARACTERS:
        example = f"{example[:_EXAMPLE_CHARACTERS]}…"
    task = f"The task is to continue prompts such as “{printable(example)}”"
    goals = _noted_goals(results) or [_own_goal(file.meta) for file in files]
    goal = " or ".join(dict.fromkeys(filter(None, goals)))
    return f"{task}, and the goal is {goal}." if goal else f"{task}."


def _noted_goals(results: Sequence[Result]) -> list[str]:
    return [
        phrase.format(note.removeprefix(start))
        for result in results
        for note in result.get("notes", [])
        for start, phrase in _GOAL_NOTES.items()
        if note.startswith(start)
    ]


def _own_goal(meta: Mapping[str, Any]) -> str:
    if not meta.get("reward"):
        return ""
    with suppress(ValuetreeError):  # A reward in Python has only its name to describe it.
        first = stored_terms(meta["reward"], meta.get("reward_terms"))[0]
        is_opposite = (first.prefixes.count("not") + (first.weight < 0)) % 2
        if first.kind == "ask":
            return f"the answer {'no' if is_opposite else 'yes'} to “{printable(first.detail)}”"
        if first.kind in ("classifier", "zero-shot"):
            label = first.detail.partition(",")[0] if first.kind == "zero-shot" else first.detail
            verb = "does not rate" if is_opposite else "rates"
            return f"a text that a classifier {verb} as “{label}”"
    return f"a high score by {without_folders(meta['reward'])}"
