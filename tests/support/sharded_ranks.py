"""What each of two processes does under FSDP2, for test_processes.py."""

import json
import sys
from pathlib import Path

from tests.support import tiny, training
from tests.support.flags import overriding
from valuetree.cli import main
from valuetree.runtime.processes import World
from valuetree.train.models.sharding import is_sharded


def layers(model):
    return [weight for name, weight in model.named_parameters() if "layers" in name]


def share_held(tensors):
    local = [each.to_local() if is_sharded(each) else each for each in tensors]
    return sum(each.numel() for each in local) / sum(each.numel() for each in tensors)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    world = World("cpu")
    model = tiny.language_model("llama")
    stage = training.ppo(model, world=world, lora=False, episodes_per_step=7, batch_size=1)
    training.take_step(stage, 1)
    weights = layers(stage.models.policy.network.model)
    moments = [stage.models.optimizer.adam.state[weight]["exp_avg"] for weight in weights]
    held = [
        share_held(each)
        for each in (weights, moments, layers(stage.models.reference.network.model))
    ]
    (folder / f"held-{world.rank}.json").write_text(json.dumps(held))
    statuses = [
        main(overriding(command)) for command in json.loads((folder / "commands.json").read_text())
    ]
    (folder / f"statuses-{world.rank}.json").write_text(json.dumps(statuses))
