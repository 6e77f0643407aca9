"""The sentences of the first screen."""

from valuetree.data.prompts import Prompt
from valuetree.report.overview import task_sentence, verdicts, winners
from valuetree.storage.generations import Generation, GenerationFile


def row(name, goal_rate, seconds, **others):
    figures = {"goal_rate": goal_rate, "seconds": seconds, "prompts": 64}
    return {"name": name, **figures, "intervals": {"goal_rate": [goal_rate - 8, 100]}, **others}


def test_the_cheapest_row_within_the_winners_interval_is_named():
    rows = [row("plain", 50, 1), row("guided", 88, 2), row("mcts", 95, 20), row("best", 90, 9)]
    assert list(verdicts(rows)) == [
        "Highest goal rate: mcts, 95.0%, in 20.0 s (20.0 times the fastest row).",
        "Cheapest within its interval: guided, 88.0%, in 2.0 s (2.0 times the fastest row).",
    ]
    rows[1]["goal_rate"] = 86
    rows[3]["consults_reward"] = "yes"
    assert list(verdicts(rows))[1].endswith("fastest row). It asks the reward that then scores it.")
    assert list(verdicts(rows[:3]))[1] == "No cheaper row is within its interval."
    rows[3]["prompts"] = 8  # Its seconds are few only because its prompts are.
    assert list(verdicts(rows))[1] == "No cheaper row is within its interval."


def test_a_winner_that_asks_the_reward_is_followed_by_the_best_that_does_not():
    rows = [row("best", 99, 30, consults_reward="yes"), row("mcts", 90, 20), row("guided", 85, 2)]
    assert [line.partition(",")[0] for line in verdicts(rows)] == [
        "Highest goal rate: best",
        "No cheaper row is within its interval.",
        "Highest without asking the reward: mcts",
        "Cheapest within its interval: guided",
    ]


def test_rows_on_other_prompts_have_a_winner_of_their_own():
    rows = [row(f"{task}{rate}", rate, 1, task=task) for task in "ab" for rate in (50, 60)]
    assert list(winners(rows)) == [
        "Highest goal rate: a60, 60.0%.",
        "Highest goal rate: b60, 60.0%.",
    ]
    assert next(winners([row("a", 50, 1), row("b", 50, 1)])).endswith("a, 50.0%, level with b.")


def test_the_task_is_one_sentence():
    texts = GenerationFile("a", [Generation(0, Prompt("It\nwas"), "", None)])
    assert task_sentence([{"goal": "a high score by /home/me/r.py:f"}, {}], texts) == (
        "The task is to continue prompts such as “It was”, and the goal is a high score by r.py:f."
    )
