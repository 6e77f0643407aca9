"""From prompts to tasks, and from a task's tokens to what a reward reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from valuetree.data.prompts import Prompt
from valuetree.decode.text.task import Task
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import RewardInput
from valuetree.runtime.settings import ChatSettings


def reward_input(task: Task, tokens: list[int]) -> RewardInput:
    """A text as a reward takes it."""
    return RewardInput(task.prompt, task.completion(tokens), tokens)


def to_tasks(
    prompts: Sequence[Prompt],
    tokenization: Tokenization,
    length: int,
    turn: ChatSettings,
    window: int | None = None,
) -> list[Task]:
    """A task of `length` new tokens for each prompt. A prompt that leaves no room is an error."""
    if turn.chat is None:
        tokenization.warn_of_misread_chats(prompts)
    tasks = []
    for prompt in prompts:
        ids = tokenization.encode(prompt, length, window)
        stop = tokenization.stop_after(prompt, ids)
        spell = partial(tokenization.completion, ends=stop)
        tasks.append(Task(ids, length, stop, prompt, turn.stop or (), spell, tokenization.silent))
    return tasks


def with_instructions(
    task: Task, instructions: Mapping[str, str], tokenization: Tokenization
) -> Task:
    """An instruction joins a chat's system message, or else goes on a line before the text."""
    instructed = {}
    for name, text in instructions.items():
        if isinstance(task.prompt.content, str):
            line = tokenization.ids(Prompt(f"{text}\n"))
            has_start = line[0] == task.ids[0] and line[0] in task.silent
            instructed[name] = [*line, *task.ids[has_start:]]
            continue
        first, *rest = messages = task.prompt.content
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{text}".lstrip()}, *rest]
        else:
            messages = [{"role": "system", "content": text}, *messages]
        instructed[name] = tokenization.ids(replace(task.prompt, content=messages))
    return replace(task, instructed=instructed) if instructed else task


def end_tokens(tasks: Iterable[Task]) -> list[int]:
    """Every token that ends any of the tasks."""
    return sorted({token for task in tasks for token in task.stop})
