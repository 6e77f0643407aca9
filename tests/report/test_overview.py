"""The sentences of the first screen."""

import pytest

from valuetree.data.prompts import Prompt
from valuetree.report.overview import verdicts
from valuetree.report.task import task_sentence
from valuetree.storage.generations import GenerationFile, Row


def row(name, goal_rate, seconds, **others):
    figures = {"goal_rate": goal_rate, "seconds": seconds, "prompts": 64}
    return {"name": name, **figures, "intervals": {"goal_rate": [goal_rate - 8, 100]}, **others}


def test_the_cheapest_row_within_the_winners_interval_is_named():
    rows = [row("plain", 50, 1), row("guided", 88, 2), row("mcts", 95, 20), row("best", 90, 9)]
    assert verdicts(rows) == [
        "Highest goal rate: mcts, 95.0%, in 20.0 s (20.0 times the fastest row).",
        "Cheapest within its interval: guided, 88.0%, in 2.0 s (2.0 times the fastest row).",
    ]
    rows[1]["goal_rate"] = 86
    rows[3]["consults_reward"] = "yes"
    assert verdicts(rows)[1].endswith("fastest row). It asks the reward that then scores it.")
    assert verdicts(rows[:3])[1] == "No cheaper row is within its interval."
    rows[3]["prompts"] = 8  # Its seconds are few only because its prompts are.
    assert verdicts(rows)[1] == "No cheaper row is within its interval."


def test_a_winner_that_asks_the_reward_is_followed_by_the_best_that_does_not():
    rows = [row("best", 99, 30, consults_reward="yes"), row("mcts", 90, 20), row("guided", 85, 2)]
    assert [line.partition(",")[0] for line in verdicts(rows)] == [
        "Highest goal rate: best",
        "No cheaper row is within its interval.",
        "Highest without asking the reward: mcts",
        "Cheapest within its interval: guided",
    ]


@pytest.mark.parametrize(
    ("reward", "notes", "goal"),
    [
        (
            "logit:sentiment:positive + coherence",
            [],
            "a text that a classifier rates as “positive”",
        ),
        ("not:classifier:a/b:toxic", [], "a text that a classifier does not rate as “toxic”"),
        ("nli:negative", [], "a text that a classifier rates as “negative”"),
        ("/home/me/mine.py:right", [], "a high score by mine.py:right"),
        (
            "coherence",
            ["goal_rate is by nli:positive"],
            "a text that passes the judge nli:positive",
        ),
    ],
)
def test_the_task_is_one_sentence(reward, notes, goal):
    texts = GenerationFile("a", [Row(0, Prompt("It\nwas"), "", None)], {"reward": reward})
    assert task_sentence([{"notes": notes}], [texts]) == (
        f"The task is to continue prompts such as “It was”, and the goal is {goal}."
    )
