"""What test_simulated_gpu.py runs on the simulated device, which once loaded stays loaded.

Each argument after the folder names a part, whose findings go to a file of that name.
"""

import gc
import json
import runpy
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import valuetree
from tests.support import families, plain, simdevice, simgraph, tiny, training
from tests.support.paths import ROOT
from valuetree.decode.backends import choose
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.device_passes import DevicePasses
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.runtime.devices import default_kv_budget

QUICK = tiny.QUICK | {"report_to": "none", "chat": False}


def copies_of_the_weights(run, model):
    """A simulated graph keeps every temporary tensor, so this has none."""
    decoder = valuetree.Decoder(run, device="sim", cuda_graphs=False)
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


def memory(folder):
    shape = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
    model = tiny.language_model("llama", **shape)
    saved = tiny.save(model, folder / "model")
    settings = QUICK | {"steps": 1, "lora_r": 2}
    run = valuetree.train_ppo(saved, tiny.PROMPTS, tiny.vowels, folder / "run", **settings)
    return {
        "weights": copies_of_the_weights(run, model),
        "rows": [rows_on(device, run) for device in ("cpu", "sim")],
        "budget": default_kv_budget(simdevice.SIM) / 2**30,
        "split": [error_across_two_devices(backend) for backend in ("tree", "stock")],
    }


def launches(folder):
    per_token = runpy.run_path(str(ROOT / "benchmarks/launches.py"))["per_token"]
    return [per_token(layers, folder / str(layers)) for layers in (1, 2)]


def training_steps(folder):
    """For each kind of stage: the graphs that a later rollout captures, and its update's waits."""
    settings = {"device": "sim", "dtype": "float32", "ban_eos": True, "max_new_tokens": 2}
    settings |= {"critic_steps": 2, "episodes_per_step": 4, "calibration_episodes": 4}
    model = tiny.language_model("llama", num_hidden_layers=1).to("sim")
    proxy = {"proxy_for": "large", "large": model, "samples_per_prompt": 2}
    goal = {"critic_target": "goal", "goal_threshold": 1, "critic_strength": 1}
    found = {}
    for changes in ({"lora": False}, proxy | goal):
        for stage in training.stages(model, ["a"], **settings | changes):
            training.take_step(stage, 1)
            simgraph.counts.clear()
            episodes = stage.rollout(1)
            captures = simgraph.counts["captures"]
            simgraph.counts.clear()
            stage.update(1, episodes)
            found[type(stage).__name__] = [captures, simgraph.counts["waits"]]
    return found


def gpu_check(folder):
    output = folder / "check.json"
    sys.argv = ["gpu_check", "--device", "sim", "--size", "small", "--output", str(output)]
    code = runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"))["main"]()
    return json.loads(output.read_text()) | {"exit code": code}


def with_passes_counted(work):
    """Its result, and the decoding passes and replays that were no part of a model's check."""

    def tried(*given):
        before = simgraph.counts.copy()
        outcome = really_tried(*given)
        of_checks.update(simgraph.counts - before)
        return outcome

    def prepare(*given):
        simgraph.counts["passes"] += 1
        return really_prepare(*given)

    really_tried, really_prepare = choose._tried, DevicePasses._prepare
    of_checks, start = Counter(), simgraph.counts.copy()
    with patch.object(choose, "_tried", tried), patch.object(DevicePasses, "_prepare", prepare):
        result = work()
    own = simgraph.counts - start - of_checks
    return {"result": result, "passes": own["passes"], "replays": own["replays"]}


def trained_and_decoded(model, device, folder):
    runtime = {"device": device, "dtype": "float32"}

    def train():
        settings = QUICK | runtime | {"max_new_tokens": 3, "minibatches": 1}
        valuetree.train_ppo(model, tiny.PROMPTS, tiny.vowels, folder, **settings)
        steps = tiny.rows(folder / "metrics.jsonl")
        return [step[key] for step in steps for key in ("reward", "kl", "loss/value")]

    found = {"training": with_passes_counted(train)}
    decoder = valuetree.Decoder(folder, **runtime)
    prompts = tiny.PROMPTS[:3]
    found["guided"] = with_passes_counted(lambda: decoder.generate(prompts, "guided"))
    found["mcts"] = with_passes_counted(lambda: decoder.generate(prompts, "mcts", simulations=3))
    return found


def family(name, folder):
    model = tiny.save(families.build(name), folder / "model")
    return {each: trained_and_decoded(model, each, folder / each) for each in ("cpu", "sim")}


def main(folder, *parts):
    assert not {"wandb", "plotly"} & sys.modules.keys()
    sys.modules.update(wandb=None, plotly=None)  # As if they were not installed.
    sys.path.insert(0, str(ROOT / "benchmarks"))  # As it is for a script.
    sim = torch.get_device_module("sim")
    sim.mem_get_info = lambda device: (8 * 2**30, 16 * 2**30)
    sim.memory_reserved = lambda device: 3 * 2**30
    sim.memory_allocated = lambda device: 2**30
    for part in parts:
        own = Path(folder, part)
        own.mkdir()
        try:
            found = family(part, own) if part in families.TREE else globals()[part](own)
        except Exception:
            traceback.print_exc()
            continue
        Path(folder, f"{part}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
