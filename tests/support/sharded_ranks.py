"""What each of two processes does under FSDP2, for test_processes.py."""

import json
import sys
from pathlib import Path

import torch

from tests.support import tiny, training
from valuetree.cli import main
from valuetree.runtime.processes import World
from valuetree.train.sharding import is_sharded

if __name__ == "__main__":
    folder, world = Path(sys.argv[1]), World("cpu")
    trainer = training.trainer(tiny.language_model("llama"), world=world, lora=False, episodes_per_step=7, batch_size=1)
    training.ppo_step(trainer, 1)
    layers = [weight for name, weight in trainer.policy.named_parameters() if "layers" in name]
    moments = [trainer.optimizer.adam.state[weight]["exp_avg"] for weight in layers]
    held = [
        sum((each.to_local() if is_sharded(each) else each).numel() for each in tensors)
        / sum(map(torch.numel, tensors))
        for tensors in (
            layers,
            moments,
            [weight for name, weight in trainer.reference.named_parameters() if "layers" in name],
        )
    ]
    (folder / f"held-{world.rank}.json").write_text(json.dumps(held))
    statuses = [main(command) for command in json.loads((folder / "commands.json").read_text())]
    (folder / f"statuses-{world.rank}.json").write_text(json.dumps(statuses))
