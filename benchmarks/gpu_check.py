"""`make gpu-check`: is valuetree right on this device, and how fast? Models are random, and nothing is downloaded."""

import argparse
import json
import logging
import os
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
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from torch.utils._python_dispatch import TorchDispatchMode

import valuetree
from valuetree.decode.backends.choose import verified
from valuetree.decode.prefix import Node, Task
from valuetree.runtime.devices import default_kv_budget, device_of
from valuetree.runtime.settings import Runtime

LETTERS = "abcdefghijklmnopqrstuvwxyz"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 64,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": SMALL | {"num_key_value_heads": 2},
    "lfm2": SMALL | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"] * 2},
}
SIZES = {  # GPT-2's shape, then the prompts and the new tokens that are timed.
    "large": ({"n_layer": 36, "n_embd": 1280, "n_head": 20}, 64, 20),
    "small": ({"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64}, 4, 2),
}


def random_model(kind: str, **shape: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shape)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def save(model: Any, folder: Path) -> str:
    """With a tokenizer that has a token for each letter, and spells every other id as a letter with a number."""
    tokens = ["<eos>", *LETTERS, *(f"{LETTERS[n % 26]}{n}" for n in range(27, model.config.vocab_size))]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>").save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def prompts(count: int, length: int) -> list[str]:
    return ["".join(Random(number).choices(LETTERS, k=length)) for number in range(count)]


def vowels(completions: list[str]) -> list[int]:
    return [sum(letter in "aeiou" for letter in text) for text in completions]


def logged(run: Path, key: str) -> list[float]:
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += 1
        return function(*arguments, **options or {})


class Checks:
    """Each returns its figures, with `passed` where there is something to be right about."""

    def __init__(self, device: torch.device, size: str, folder: Path) -> None:
        self.device, self.folder = device, folder
        self.shape, self.count, self.tokens = SIZES[size]
        self.llama = save(random_model("llama", **FAMILIES["llama"]), folder / "llama")

    def train(self, model: str, name: str, **settings: Any) -> Path:
        quick = {"episodes_per_step": 8, "calibration_episodes": 8, "max_new_tokens": 4, "learning_rate": 3e-3}
        settings = quick | {"device": str(self.device), "dtype": "bfloat16", "ban_eos": True} | settings
        return valuetree.train_ppo(model, prompts(self.count, 12), vowels, self.folder / name, **settings)

    def back_ends(self) -> dict[str, Any]:
        """The largest relative error of each one's logits, against the model's own forward pass on the CPU."""
        rng, errors = Random(0), {}
        nodes = [Node.root(Task(rng.choices(range(64), k=length), 20)) for length in (3, 9, 80, 120)]
        for _ in range(12):
            nodes.append(rng.choice(nodes[-6:]).child(rng.randrange(64)))
        texts = [torch.tensor([[*node.prefix.task.ids, *node.prefix.tokens()]]) for node in nodes]
        hybrid = [] if self.device.type == "sim" else [("lfm2", "stock")]  # The simulation has no convolution.
        for family, backend in [("llama", "tree"), ("llama", "stock"), *hybrid]:
            build = partial(random_model, family, initializer_range=0.1, **FAMILIES[family])
            model = build()
            expected = torch.stack([model(text).logits[0, -1] for text in texts])
            for dtype in ("float32", "bfloat16"):
                runner = verified(build().to(self.device, getattr(torch, dtype)), backend=backend)
                found = runner.logits([node.prefix for node in nodes]).cpu()
                errors[f"{family} {backend} {dtype}"] = float(
                    ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()
                )
        return errors | {"passed": all(error < (1e-3 if "32" in name else 0.1) for name, error in errors.items())}

    def training_and_resume(self) -> dict[str, Any]:
        """A GPU's backward pass is not deterministic, so a resumed run is compared within a tolerance."""
        whole = self.train(self.llama, "whole", steps=2)
        for steps in (1, 2):
            parts = self.train(self.llama, "parts", steps=steps, resume=True)
        kl, ratio = logged(whole, "kl"), logged(whole, "ratio")
        gap = abs(logged(whole, "loss/value")[-1] / logged(parts, "loss/value")[-1] - 1)
        rows = valuetree.Decoder(parts, device=str(self.device)).decode(prompts(2, 5), "guided")
        passed = abs(kl[0]) < 1e-3 and kl[1] != 0 and abs(ratio[0] - 1) < 0.2 and gap < 0.05 and len(rows) == 2
        return {"kl": kl, "ratio": ratio, "value loss, resumed against unbroken": gap, "passed": passed}

    def qlora(self) -> dict[str, Any]:
        if find_spec("bitsandbytes") is None or self.device.type not in ("cuda", "cpu"):
            return {"skipped": "it needs bitsandbytes, on a device that it supports"}
        run = self.train(self.llama, "qlora", steps=2, load_in_4bit=True)
        rows, kl = valuetree.Decoder(run, device=str(self.device)).decode(prompts(2, 5), "mcts"), logged(run, "kl")
        return {"kl": kl, "passed": abs(kl[0]) < 1e-3 and kl[1] != 0 and len(rows) == 2}

    def operations(self) -> dict[str, Any]:
        """For each position of the completion, with 80-token prompts. They must not grow with the prompts."""
        decoder, counts = valuetree.Decoder(self.llama, device=str(self.device)), []
        decoder.decode(["a"])
        for count in (2, 32):
            with Operations() as operations:
                decoder.decode(prompts(count, 80), max_new_tokens=4, ban_eos=True)
            counts.append(operations.count / 4)
        return {"2 prompts": counts[0], "32 prompts": counts[1], "passed": counts[1] <= 1.2 * counts[0]}

    def speed(self) -> dict[str, Any]:
        """Seconds in bf16: the median of a few runs, after one to warm up."""
        model, texts = random_model("gpt2", **self.shape).bfloat16(), prompts(self.count, 12)
        sizes = {"episodes_per_step": self.count, "batch_size": self.count, "max_new_tokens": self.tokens}
        run = self.train(save(model, self.folder / "gpt2"), "timed", steps=3, learning_rate=3e-4, **sizes)
        figures = {"PPO step": median(logged(run, "seconds")[1:])}
        for backend, methods in (("tree", ("sample", "guided", "mcts")), ("stock", ("mcts",))):
            decoder = valuetree.Decoder(run, device=str(self.device), dtype="bfloat16", backend=backend)
            for method in methods:
                figures[f"{method}, {backend}"] = self.seconds(partial(decoder.decode, texts, method))
        ids = torch.tensor([[LETTERS.index(letter) + 1 for letter in text] for text in texts], device=self.device)
        lengths = {"max_new_tokens": self.tokens, "min_new_tokens": self.tokens, "pad_token_id": 0}
        generate = partial(model.to(self.device).generate, ids, attention_mask=torch.ones_like(ids), **lengths)
        figures["model.generate"] = self.seconds(lambda: generate(do_sample=True).tolist())
        return figures

    def seconds(self, work: Callable[[], Any]) -> float:
        """Each work ends by reading its result, which waits for the device."""
        times = []
        for _ in range(3 if self.tokens > 2 else 1):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return median(times[-2:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="sim is a simulated GPU, for --size small.")
    parser.add_argument("--size", default="large", choices=SIZES)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    options = parser.parse_args()
    if options.device == "sim" and not hasattr(torch, "sim"):
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import_module("simdevice")
    device = device_of(Runtime(device=options.device))
    if device.type == "cpu":
        sys.exit("no GPU was found: check that torch was built for it, or name it with --device")
    os.environ["WANDB_MODE"] = "disabled"
    logging.getLogger("valuetree").setLevel("ERROR")
    transformers.logging.disable_progress_bar()
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)}
    results |= {"size": options.size, "kv_budget_gb": default_kv_budget(device) / 2**30, "checks": {}}
    results["versions"] = {name: version(name) for name in ("torch", "transformers", "peft")}
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(device, options.size, Path(folder))
        for check in (checks.back_ends, checks.training_and_resume, checks.qlora, checks.operations, checks.speed):
            try:
                found = check()
            except Exception as error:
                traceback.print_exc()
                found = {"passed": False, "error": repr(error)}
            results["checks"][check.__name__] = found
            print(f"{check.__name__}: {json.dumps(found)}", flush=True)
    results["passed"] = all(found.get("passed", True) for found in results["checks"].values())
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results, indent=1))
    print(f"{'passed' if results['passed'] else 'FAILED'}; wrote {options.output}")
    return 0 if results["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
