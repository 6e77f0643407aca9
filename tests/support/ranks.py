"""What each of two processes does for test_processes.py."""

import copy
import json
import sys

import torch

from tests.support import tiny, training
from tests.support.flags import overriding
from valuetree import ValuetreeError
from valuetree.cli import main
from valuetree.runtime.processes import World


def three_steps(stage):
    found = {"before": training.snapshot(stage), "sampled": []}

    def watched(completions):
        found["sampled"] += completions
        return tiny.vowels(completions)

    training.score_by(stage, watched)
    stage.rollout(1)
    training.score_by(stage, tiny.vowels)
    for step in (1, 2, 3):
        training.take_step(stage, step)
    found["after"] = training.snapshot(stage)
    found["held for saving"] = len(stage.models.optimizer.state())
    return found


def gradients_of(stage, episodes, world):
    """An update's figures and gradients, without Adam's step, which magnifies rounding."""
    models = stage.models
    models.optimizer.world = models.placement.world = world
    weights = training.trained_weights(stage)
    gradients = []
    models.optimizer.adam.step = lambda: gradients.extend(
        weight.grad.clone() for weight in weights if weight.grad is not None
    )
    return training.untimed(stage.update(4, episodes)), gradients


def with_uneven_ranks(world):
    """The second process writes only empty completions, and then its reward fails."""
    stage = training.ppo(world=world)
    others = [token for token in range(tiny.VOCABULARY) if token != tiny.EOS]
    stage.environment.banned = others if world.rank else [tiny.EOS]
    episodes = stage.rollout(1)
    stage.update(1, episodes)
    found = {"lengths": [len(episode.tokens) for episode in episodes]}
    score = float("nan") if world.rank else 0
    training.score_by(stage, lambda completions: [score] * len(completions))
    try:
        stage.rollout(2)
    except ValuetreeError as error:
        found["error"] = str(error)
    return found


def run(folder):
    world = World("cpu")
    stage = training.ppo(world=world, episodes_per_step=7)
    found = {"world": (world.rank, world.size)} | three_steps(stage)

    alone = copy.copy(world)
    alone.rank, alone.size = 0, 1
    episodes = stage.rollout(4)
    found["row"], found["gradients"] = gradients_of(stage, episodes, world)
    found["row alone"], found["gradients alone"] = gradients_of(stage, episodes, alone)

    torch.save(found | with_uneven_ranks(world), folder / f"rank-{world.rank}.pt")
    commands = json.loads((folder / "commands.json").read_text())
    sys.exit(max(main(overriding(command)) for command in commands.values()))
