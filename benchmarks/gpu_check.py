"""`make gpu-check`: is valuetree right on this device, and how fast? It downloads nothing."""

import argparse
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import dispatch_model
from random_models import (
    FAMILIES,
    LETTERS,
    LLAMA,
    random_model,
    random_prompts,
    save_with_tokenizer,
)
from torch.utils._python_dispatch import TorchDispatchMode

import valuetree
from valuetree.decode.backends.choose import verified
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.runtime.devices import default_kv_budget, device_of, hardware
from valuetree.runtime.settings import Runtime

ROOT = Path(__file__).parents[1]
TRAINING = {"episodes_per_step": 8, "calibration_episodes": 8, "max_new_tokens": 4}
# Each process of a launch scores with this, so a launch that fell back to one process fails.
TWO_PROCESS_REWARD = """
import torch.distributed

def vowels(completions):
    assert torch.distributed.get_world_size() == 2
    return [sum(letter in "aeiou" for letter in text) for text in completions]
"""
Figures = dict[str, Any]


class Size(NamedTuple):
    """What is timed."""

    gpt2: dict[str, int]
    prompts: int
    new_tokens: int
    repeats: int


SIZES = {
    "large": Size({"n_layer": 36, "n_embd": 1280, "n_head": 20}, 64, 20, repeats=3),
    "small": Size({"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64}, 4, 2, repeats=1),
}


class Skipped(Exception):
    """This machine lacks what a check needs."""


def _vowels(completions: list[str]) -> list[int]:
    return [sum(letter in "aeiou" for letter in text) for text in completions]


def _logged(run: Path, key: str) -> list[float]:
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def _loss_gap(run: Path, other: Path) -> float:
    return abs(_logged(run, "loss/value")[-1] / _logged(other, "loss/value")[-1] - 1)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _errors(pairs: list[tuple[str, str]], place: Callable[[Any], Any]) -> Figures:
    """For each (family, back end): its worst relative error, against the model on the CPU."""
    rng = Random(0)
    nodes = [Node.root(Task(rng.choices(range(64), k=length), 20)) for length in (3, 9, 80, 120)]
    for _ in range(12):
        nodes.append(rng.choice(nodes[-6:]).child(rng.randrange(64)))
    texts = [torch.tensor([[*node.prefix.task.ids, *node.tokens]]) for node in nodes]
    figures: Figures = {"passed": True}
    for family, backend in pairs:
        build = partial(random_model, family, initializer_range=0.1, **FAMILIES[family])
        model = build()
        expected = torch.stack([model(text).logits[0, -1] for text in texts])
        for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.1)):
            runner = verified(place(build().to(getattr(torch, dtype))), backend=backend)
            found = runner.logits([node.prefix for node in nodes]).cpu()
            error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
            figures[f"{family} {backend} {dtype}"] = error
            figures["passed"] &= error < tolerance
    return figures


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        self.count += 1
        return function(*arguments, **options or {})


class Checks:
    """Each public method returns its figures, with `passed` if there is a right answer."""

    def __init__(self, device: torch.device, size: Size, folder: Path) -> None:
        self._device = device
        self._size = size
        self._folder = folder
        self._llama = save_with_tokenizer(random_model("llama", **LLAMA), folder / "llama")
        self._prompts = random_prompts(size.prompts, 4, 20)

    def back_ends(self) -> Figures:
        """Both back ends give the model's own logits, with and without a sliding window."""
        pairs = [("llama", "tree"), ("llama", "stock"), ("mistral", "tree")]
        return _errors(pairs, lambda model: model.to(self._device))

    def hybrid_model(self) -> Figures:
        """So does a model with recurrent state."""
        if self._device.type == "sim":
            raise Skipped("the simulation has no convolution")
        return _errors([("lfm2", "stock")], lambda model: model.to(self._device))

    def model_on_two_gpus(self) -> Figures:
        """So does a model whose later layers are on a second GPU."""
        self._need_two_gpus()
        first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
        second = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]
        places = dict.fromkeys(first, 0) | dict.fromkeys(second, 1)
        pairs = [("llama", "tree"), ("llama", "stock")]
        return _errors(pairs, partial(dispatch_model, device_map=places))

    def training_and_resume(self) -> Figures:
        """A resumed run is near an unbroken one. A GPU's backward pass is not deterministic."""
        whole = self._train(self._llama, "whole", steps=2)
        for steps in (1, 2):
            parts = self._train(self._llama, "parts", steps=steps, resume=True)
        ratio = _logged(whole, "ratio")
        gap = _loss_gap(whole, parts)
        figures = self._learnt(parts, "guided")
        figures["passed"] &= abs(ratio[0] - 1) < 0.2 and gap < 0.05
        return figures | {"ratio": ratio, "value loss, resumed against unbroken": gap}

    def qlora(self) -> Figures:
        """Training and search run on 4-bit weights."""
        if find_spec("bitsandbytes") is None or self._device.type != "cuda":
            raise Skipped("it needs a CUDA GPU, and pip install 'valuetree[4bit]'")
        return self._learnt(self._train(self._llama, "qlora", steps=2, load_in_4bit=True), "mcts")

    def nccl(self) -> Figures:
        """Two processes with whole models learn what one does."""
        self._need_two_gpus()
        return self._two_processes("one-node", lora=True)

    def fsdp2(self) -> Figures:
        """Two processes that shard all the weights learn what one does."""
        self._need_two_gpus()
        return self._two_processes("fsdp2", lora=False)

    def operations(self) -> Figures:
        """The operations for each new token do not grow with the number of long prompts."""
        decoder = valuetree.Decoder(self._llama, device=str(self._device))
        decoder.decode(["a"])
        counts = {}
        for count in (2, 32):
            with _Operations() as operations:
                decoder.decode(random_prompts(count, 80, 80), max_new_tokens=4, ban_eos=True)
            counts[f"{count} prompts"] = operations.count / 4
        return counts | {"passed": counts["32 prompts"] <= 1.2 * counts["2 prompts"]}

    def speed(self) -> Figures:
        """Seconds in bf16, on prompts of unequal lengths."""
        size = self._size
        model = random_model("gpt2", **size.gpt2).bfloat16()
        run = self._train(
            save_with_tokenizer(model, self._folder / "gpt2"),
            "timed",
            steps=3,
            learning_rate=3e-4,
            episodes_per_step=size.prompts,
            batch_size=size.prompts,
            max_new_tokens=size.new_tokens,
        )
        steps = _logged(run, "seconds")
        figures = {"PPO step": {"first": steps[0], "later": median(steps[1:])}}
        device = str(self._device)
        for backend, methods in (("tree", ("sample", "guided", "mcts")), ("stock", ("mcts",))):
            decoder = valuetree.Decoder(run, device=device, dtype="bfloat16", backend=backend)
            for method in methods:
                decode = partial(decoder.decode, method=method)
                figures[f"{method}, {backend}"] = self._seconds(decode)
        figures["model.generate"] = self._seconds(partial(self._generate, model.to(device)))
        return figures

    def _need_two_gpus(self) -> None:
        if self._device.type != "cuda" or torch.cuda.device_count() < 2:
            raise Skipped("it needs two CUDA GPUs")

    def _train(self, model: str, name: str, **settings: Any) -> Path:
        usual = {"device": str(self._device), "dtype": "bfloat16", "learning_rate": 3e-3}
        settings = TRAINING | usual | {"ban_eos": True} | settings
        return valuetree.train_ppo(model, self._prompts, _vowels, self._folder / name, **settings)

    def _learnt(self, run: Path, method: str) -> Figures:
        """Whether a run started at its reference, moved away, and decodes."""
        kl = _logged(run, "kl")
        decoder = valuetree.Decoder(run, device=str(self._device))
        rows = decoder.decode(random_prompts(2, 3, 9), method)
        return {"kl": kl, "passed": abs(kl[0]) < 1e-3 and kl[1] != 0 and len(rows) == 2}

    def _two_processes(self, config: str, lora: bool) -> Figures:
        settings = TRAINING | {"steps": 2, "dtype": "float32", "learning_rate": 1e-3}
        settings |= {"lora": lora, "ban_eos": True}
        alone = self._train(self._llama, f"{config}-alone", **settings)
        prompts = self._folder / "prompts.txt"
        prompts.write_text("\n".join(self._prompts))
        reward = self._folder / "reward.py"
        reward.write_text(TWO_PROCESS_REWARD)
        run = self._folder / config
        command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
        command += ["--config_file", str(ROOT / f"configs/accelerate/{config}.yaml")]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(_free_port())]
        command += ["-m", "valuetree", "train", "--model", self._llama, "--prompts", str(prompts)]
        command += ["--reward", f"{reward}:vowels", "--output_dir", str(run)]
        for name, value in settings.items():
            command += [f"--{name}", str(value).lower()]
        with subprocess.Popen(command) as launch:
            try:
                launch.wait(timeout=600)
            finally:
                launch.terminate()  # On this signal the launcher ends its processes too.
        if launch.returncode:
            return {"passed": False, "error": f"the launch exited with {launch.returncode}"}
        gap = _loss_gap(run, alone)
        figures = self._learnt(run, "guided")
        figures["passed"] &= gap < 0.05
        return figures | {"value loss, two processes against one": gap}

    def _generate(self, model: Any, texts: list[str]) -> list[list[int]]:
        longest = max(map(len, texts))
        rows = [[LETTERS.index(letter) + 1 for letter in text] for text in texts]
        ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=self._device)
        lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], self._size.new_tokens)
        mask = (ids != 0).long()
        made = model.generate(ids, attention_mask=mask, do_sample=True, pad_token_id=0, **lengths)
        return made.tolist()

    def _seconds(self, work: Callable[[list[str]], Any]) -> dict[str, float]:
        """Each run has lengths of its own, so a kernel that plans for each shape shows its cost.

        The work must end by reading its result, which waits for the device.
        """
        times = []
        for repeat in range(self._size.repeats):
            texts = random_prompts(self._size.prompts, 4, 30 + 25 * repeat, seed=repeat)
            started = time.perf_counter()
            work(texts)
            times.append(time.perf_counter() - started)
        return {"first": times[0]} | ({"later": median(times[1:])} if times[1:] else {})


def _run(check: Callable[[], Figures]) -> tuple[str, Figures]:
    """Its outcome, which is passed, failed, skipped or measured, and its figures."""
    try:
        figures = check()
    except Skipped as reason:
        return "skipped", {"reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return "failed", {"error": repr(error)}
    if "passed" not in figures:
        return "measured", figures
    return "passed" if figures.pop("passed") else "failed", figures


def main() -> int:
    """Run every check, and exit with 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="sim is a simulated GPU, for small sizes.")
    parser.add_argument("--size", default="large", choices=SIZES)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    options = parser.parse_args()
    if options.device == "sim":
        sys.path.insert(0, str(ROOT))
        import_module("tests.support.simdevice")
    runtime = Runtime(device=options.device)
    device = device_of(runtime)
    if device.type == "cpu":
        sys.exit("no GPU was found: check that torch was built for it, or name it with --device")
    os.environ["WANDB_MODE"] = "disabled"
    logging.getLogger("valuetree").setLevel("ERROR")
    transformers.logging.disable_progress_bar()
    results: Figures = {
        "device": hardware(runtime),
        "size": options.size,
        "kv_budget_gb": default_kv_budget(device) / 2**30,
        "versions": {name: version(name) for name in ("torch", "transformers", "peft")},
        "checks": {},
    }
    outcomes: dict[str, list[str]] = {"passed": [], "measured": [], "skipped": [], "failed": []}
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(device, SIZES[options.size], Path(folder))
        for name in [name for name in vars(Checks) if not name.startswith("_")]:
            outcome, figures = _run(getattr(checks, name))
            outcomes[outcome].append(name)
            results["checks"][name] = figures
            print(f"{name} {outcome}: {json.dumps(figures)}", flush=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results | outcomes, indent=1))
    print(f"\nwrote {options.output}")
    for outcome, names in outcomes.items():
        if names:
            print(f"{outcome}: {', '.join(names)}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
