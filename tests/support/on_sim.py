"""What test_devices.py runs on the simulated device, which cannot be unloaded and so gets a process of its own."""

import gc
import json
import runpy
import sys
from pathlib import Path

import torch

import valuetree
from tests.support import simdevice, tiny
from tests.support.paths import ROOT
from valuetree.runtime.devices import default_kv_budget

if __name__ == "__main__":
    folder, found = Path(sys.argv[1]), {}
    model = tiny.language_model("llama", hidden_size=256, intermediate_size=512, initializer_range=0.02)
    weights = 2 * sum(weight.numel() for weight in model.parameters())
    settings = tiny.QUICK | {"steps": 1, "lora_r": 2}
    run = valuetree.train_ppo(tiny.save(model, folder / "model"), tiny.PROMPTS, tiny.vowels, folder / "run", **settings)
    decoder = valuetree.Decoder(run, device="sim")
    decoder.decode(["a"], "mcts", simulations=2, kl_term=True)
    gc.collect()
    found["weights"] = simdevice.memory["now"] / weights

    long = [text * 20 for text in ("the ", "a cat")]
    on_each = [valuetree.Decoder(run, device=device, dtype="float32") for device in ("cpu", "sim")]
    found["rows"] = [
        [each.decode([*long, "a"], method) for method in ("sample", "contrastive-search")] for each in on_each
    ]
    torch.get_device_module("sim").mem_get_info = lambda device: (10 * 2**30, 16 * 2**30)
    found["budget"] = default_kv_budget(torch.device("sim:0")) / 2**30
    (folder / "found.json").write_text(json.dumps(found))

    sys.argv = ["gpu_check", "--device", "sim", "--size", "small", "--output", str(folder / "check.json")]
    runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"), run_name="__main__")
