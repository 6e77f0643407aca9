"""A second reward in a goal critic's labels, and the charge for stock phrases."""

import pytest

from tests.support import tiny, training
from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime

GOAL = {"critic_steps": 1, "critic_target": "goal", "goal_threshold": 1}


def stages_with_second(folder, score):
    (folder / "r.py").write_text(f"def f(completions):\n    return [{score}] * len(completions)\n")
    return training.stages(second_reward=f"{folder}/r.py:f", **GOAL)


@pytest.mark.parametrize(("score", "ceiling"), [(0.25, 0.25), (None, 1)])
def test_a_label_is_the_lesser_of_two_scores(tmp_path, score, ceiling):
    ppo, goal = stages_with_second(tmp_path, score)
    episodes = goal.rollout(3)
    vowels = tiny.vowels([episode.completion for episode in episodes])
    labels = goal.objective(episodes)[0][:, 0, 0].tolist()
    assert labels == [ceiling * (count > 0) for count in vowels]
    assert set(labels) == {0, ceiling}
    assert {episode.second_score for episode in ppo.rollout(1)} == {None}


def test_a_second_score_outside_0_and_1_is_refused(tmp_path):
    _, goal = stages_with_second(tmp_path, 2)
    with pytest.raises(ValuetreeError, match="must give a probability"):
        training.take_step(goal, 3)


@pytest.mark.parametrize("spec", ["logit:sentiment:positive", "model:x", "degenerate + stock"])
def test_what_cannot_be_a_probability_is_refused_before_training(spec, train_flags, cli, tmp_path):
    error = cli.fails("train", *train_flags, "--output_dir", tmp_path, "--second_reward", spec)
    assert "not one probability" in error
    assert not list(tmp_path.iterdir())


def test_stock_charges_only_for_trigrams_that_another_prompt_got():
    texts = [("a", "so much fun here"), ("b", "So much fun"), ("c", "x y z"), ("c", "x y z")]
    samples = [RewardInput(Prompt(prompt), completion) for prompt, completion in texts]
    reward = load_reward("stock", Runtime())
    assert [score.parts for score in reward(samples)] == [(None,)] * 4
    reward.compare_with(texts)
    assert [reward([sample])[0].value for sample in samples] == [0.5, 1, 0, 0]


def test_stock_sees_the_texts_of_the_other_processes(monkeypatch):
    stage = training.ppo(reward="stock", max_new_tokens=40, ban_eos=True)
    alone = stage.rollout(1)
    echoes = [("another prompt", episode.completion) for episode in alone]
    monkeypatch.setattr(stage.environment.world, "gather", lambda own: [own, echoes])
    long_enough = [each for each in stage.rollout(1) if len(each.completion.split()) > 2]
    assert {each.score.value for each in long_enough} == {1}
    assert min(alone[each.number].score.value for each in long_enough) < 1
