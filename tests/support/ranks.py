"""What each of two processes does for test_processes.py."""

import copy
import json
import sys
from pathlib import Path

import torch

from tests.support import tiny, training
from valuetree import ValuetreeError
from valuetree.cli import main
from valuetree.runtime.processes import World
from valuetree.train import ppo
from valuetree.train.optimization import trainable

if __name__ == "__main__":
    folder, world = Path(sys.argv[1]), World("cpu")
    trainer = training.trainer(world=world, episodes_per_step=7)
    found = {"world": (world.rank, world.size), "before": copy.deepcopy(trainer.optimizer.state())}
    reward, found["sampled"] = trainer.start.reward.parts[0].reward, []
    reward.function = lambda completions: found["sampled"].extend(completions) or tiny.vowels(completions)
    trainer.sample(1)
    reward.function = tiny.vowels
    for step in (1, 2, 3):
        training.ppo_step(trainer, step)
    found["after"] = copy.deepcopy(trainer.optimizer.state())

    # The same rollouts and weights, on two processes and on one. Gradients are compared: Adam magnifies rounding.
    rollout, alone = ppo.rollout(trainer, 4), copy.copy(world)
    alone.rank, alone.size = 0, 1
    weights = [weight for module in trainer.optimizer.modules.values() for weight in trainable(module)]
    for name, trainer.world in (("", world), (" alone", alone)):
        trainer.optimizer.world = trainer.networks.world = trainer.world
        gradients = found[f"gradients{name}"] = []
        trainer.optimizer.adam.step = lambda gradients=gradients: gradients.extend(
            weight.grad.clone() for weight in weights if weight.grad is not None
        )
        found[f"row{name}"] = ppo.update(trainer, 4, rollout)

    trainer = training.trainer(world=world)
    trainer.banned = [token for token in range(tiny.VOCABULARY) if (token == tiny.EOS) != (world.rank == 1)]
    rollout = ppo.rollout(trainer, 1)
    ppo.update(trainer, 1, rollout)
    found["lengths"] = [len(episode.tokens) for episode in rollout.episodes]
    trainer.start.reward.parts[0].reward.function = lambda completions: (
        [float("nan") if world.rank else 0] * len(completions)
    )
    try:
        ppo.rollout(trainer, 2)
    except ValuetreeError as error:
        found["error"] = str(error)

    torch.save(found, folder / f"rank-{world.rank}.pt")
    sys.exit(max(main(command) for command in json.loads((folder / "commands.json").read_text()).values()))
