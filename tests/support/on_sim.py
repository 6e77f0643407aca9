"""What test_devices.py runs on the simulated device, which once loaded cannot be unloaded."""

import gc
import json
import runpy
import sys
from pathlib import Path

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import valuetree
from tests.support import plain, simdevice, tiny
from tests.support.paths import ROOT
from valuetree.decode.backends.choose import verified
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.runtime.devices import default_kv_budget


def copies_of_the_weights(run, model):
    decoder = valuetree.Decoder(run, device="sim")
    decoder.decode(["a"], "mcts", simulations=2, kl_term=True)
    gc.collect()
    return simdevice.memory["now"] / (2 * sum(weight.numel() for weight in model.parameters()))


def rows_on(device, run):
    decoder = valuetree.Decoder(run, device=device, dtype="float32")
    prompts = ["the " * 20, "a cat" * 20, "a"]
    return [decoder.decode(prompts, method) for method in ("sample", "contrastive-search")]


def error_across_two_devices(backend):
    """The model is hooked as accelerate does it, with its second half on the CPU."""
    model = tiny.language_model("llama").requires_grad_(False)
    nodes = [Node.root(Task([5] * length, 5)).child(3) for length in (4, 80)]
    expected = torch.stack([plain.logits(model, [*each.prefix.task.ids, 3]) for each in nodes])
    body = model.model
    for part in (body.embed_tokens, body.rotary_emb, body.layers[0]):
        add_hook_to_module(part.to("sim"), AlignDevicesHook(simdevice.SIM))
    for part in (body.layers[1], body.norm, model.lm_head):
        add_hook_to_module(part, AlignDevicesHook(simdevice.CPU))
    add_hook_to_module(model, AlignDevicesHook(io_same_device=True))
    found = verified(model, backend=backend).logits([node.prefix for node in nodes])
    return float((found.cpu() - expected).abs().max())


def main(folder):
    shape = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
    model = tiny.language_model("llama", **shape)
    saved = tiny.save(model, folder / "model")
    settings = tiny.QUICK | {"steps": 1, "lora_r": 2}
    run = valuetree.train_ppo(saved, tiny.PROMPTS, tiny.vowels, folder / "run", **settings)
    torch.get_device_module("sim").mem_get_info = lambda device: (10 * 2**30, 16 * 2**30)
    found = {
        "weights": copies_of_the_weights(run, model),
        "rows": [rows_on(device, run) for device in ("cpu", "sim")],
        "budget": default_kv_budget(simdevice.SIM) / 2**30,
        "split": [error_across_two_devices(backend) for backend in ("tree", "stock")],
    }
    (folder / "found.json").write_text(json.dumps(found))
    sys.argv = ["gpu_check", "--device", "sim", "--size", "small"]
    sys.argv += ["--output", str(folder / "check.json")]
    sys.path.insert(0, str(ROOT / "benchmarks"))  # As it is for a script.
    runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
