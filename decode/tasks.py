"""From prompts to tasks, and from a task's tokens to what a reward reads."""

from collections.abc import Iterable, Sequence

from valuetree.data.prompts import Prompt
from valuetree.decode.prefix import Task
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import RewardInput
from valuetree.runtime.settings import ChatSettings


def reward_input(task: Task, tokens: list[int]) -> RewardInput:
    """A text as a reward takes it."""
    return RewardInput(task.prompt, task.completion(tokens), tokens)


def to_tasks(
    prompts: Sequence[Prompt], tokenization: Tokenization, length: int, turn: ChatSettings, window: int | None = None
) -> list[Task]:
    if turn.chat is None:
        tokenization.warn_of_misread_chats(prompts)
    encoded = ((tokenization.encode(prompt, length, window), prompt) for prompt in prompts)
    return [
        Task(ids, length, tokenization.stop_after(prompt, ids), prompt, turn.stop or (), tokenization.completion)
        for ids, prompt in encoded
    ]


def end_tokens(tasks: Iterable[Task]) -> list[int]:
    return sorted({token for task in tasks for token in task.stop})
