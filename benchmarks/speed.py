"""`make bench`: every speed target, each as a ratio of timings from this one run. See docs/performance.md."""

import argparse
import copy
import json
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sizes import SIZES, language_model, tokenizer

from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import read_prompts
from valuetree.decode.answers import Models
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Runner
from valuetree.decode.backends.tree.runner import TreeRunner
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Sample
from valuetree.decode.prefix import Task
from valuetree.models.critics import CriticModel, linear_head
from valuetree.models.inference import for_inference
from valuetree.runtime.devices import device_of
from valuetree.runtime.settings import PromptSelection, Runtime
from valuetree.session import Session

Row = tuple[str, float, str]
TOKENS = 20


def load_subject(options: argparse.Namespace, backend: Any = "tree") -> tuple[Any, Any, Runner, Runner]:
    """A stock model for `generate`, its tokenizer, and the policy and critic that search uses."""
    if options.checkpoint:
        session = Session(
            ModelSettings(checkpoint=options.checkpoint, device=options.device, dtype=options.dtype, backend=backend)
        )
        # `generate` gets the base model: as fast as the policy with its adapters merged.
        base = Session(session.source.model_copy(update={"untrained": True})).policy
        return base, session.tokenization.tokenizer, session.backend("policy")[0], session.backend("critic")[0]
    model = language_model(options.size, options.dtype).to(device_of(Runtime(device=options.device)))
    weight = torch.randn(1, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    head = linear_head(weight / weight.norm(), torch.zeros(1), model.device)
    return model, tokenizer(), verified(model, None, backend), verified(model, CriticModel(model, head), backend)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model, self.tokenizer, self.policy, self.critic = load_subject(options)
        texts = [prompt.text for prompt in read_prompts(options.prompts, PromptSelection(limit=256))]
        self.prompts: list[list[int]] = self.tokenizer(texts).input_ids
        self.seconds: dict[str, float] = {}

    def clock(self) -> float:
        if self.policy.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def race(self, repeats: int = 0, **works: Callable[[], float | None]) -> list[float]:
        """Median seconds of each, run in turns so that a busy spell falls on all. A work may return time to deduct."""
        times: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(repeats or self.options.repeats):
            for name, work in works.items():
                started = self.clock()
                aside = work() or 0.0
                times[name].append(self.clock() - started - aside)
        self.seconds |= {name: median(each) for name, each in times.items()}
        return [self.seconds[name] for name in works]

    def decode(
        self,
        method: Method,
        prompts: Sequence[list[int]],
        samples: int = 1,
        tokens: int = TOKENS,
        meanwhile: Callable[[float], None] | None = None,
        batch_size: int = 256,
    ) -> None:
        models = Models(self.policy, self.critic if method.needs() else None, banned=[self.tokenizer.eos_token_id])
        jobs = [Job(number, Task(ids, tokens), range(samples)) for number, ids in enumerate(prompts)]
        list(Driver(models, method, 0, batch_size, self.options.kv_budget_gb).run(jobs, meanwhile))

    def generate(self, prompts: Sequence[list[int]], tokens: int = TOKENS) -> None:
        self.tokenizer.pad_token = self.tokenizer.eos_token
        batch = self.tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt").to(
            self.model.device
        )
        self.model.generate(
            **batch,
            do_sample=True,
            top_k=50,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            pad_token_id=self.tokenizer.eos_token_id,
        )

    def useful_flops(self) -> float:
        """Of the last search's matrix products with weights: two a weight a row, speculative rows left out."""
        vocabulary = self.model.get_output_embeddings().weight.numel()
        layers = sum(
            weight.numel()
            for name, weight in self.model.base_model.named_parameters()
            if weight.dim() == 2 and ".weight" in name
        )
        layers -= sum(each.weight.numel() for each in self.model.modules() if isinstance(each, torch.nn.Embedding))
        rows = sum(
            each.counters.generated + each.counters.prefill - each.counters.speculative
            for each in (self.policy, self.critic)
        )
        return 2.0 * (layers * rows + vocabulary * (self.policy.counters.logits - self.policy.counters.speculative))

    def search_and_rate(self, name: str, search: Callable[[Callable[[float], None]], None]) -> tuple[float, float]:
        """A search's seconds, and the FLOP/s of large products timed all through it, packed if that is faster."""
        size = 2048 if self.model.device.type == "cpu" else 8192
        options = {"device": self.model.device, "dtype": self.model.dtype, "requires_grad": False}
        inputs, layer = (
            torch.randn(size, size, **options),
            torch.nn.Linear(size, size).to(self.model.device, self.model.dtype),
        )
        plain = torch.nn.Sequential(layer.requires_grad_(False))
        packed = for_inference(plain)
        times: dict[torch.nn.Module, list[float]] = {plain: [], packed: []}
        due = 0.0

        def multiply(_: float) -> None:
            nonlocal due
            if self.clock() > due:
                for each, own in times.items():
                    started = self.clock()
                    each(inputs)
                    own.append(self.clock() - started)
                due = self.clock() + 3

        def work() -> float:
            search(multiply)
            return sum(map(sum, times.values()))

        [seconds] = self.race(1, **{name: work})
        return seconds, 2 * size**3 / min(map(median, times.values()))

    def batch(self) -> list[Row]:
        prompts = self.prompts[:64]
        _, rate = self.search_and_rate("warm_up", lambda meanwhile: self.decode(Mcts(), prompts, 1, 10, meanwhile))
        generate, sample, search = self.race(
            generate_64=lambda: self.generate(prompts),
            sample_64=lambda: self.decode(Sample(top_k=50), prompts),
            mcts_64=lambda: self.decode(Mcts(), prompts),
        )
        emitted, networks = len(prompts) * TOKENS, {"critic": self.critic, "policy": self.policy}
        return [
            ("mcts / model.generate, 64 prompts", search / generate, "<= 3.5"),
            ("  its arithmetic alone / model.generate", self.useful_flops() / rate / generate, ""),
            ("  mcts / our own sample", search / sample, ""),
            *(
                (
                    f"  {name} positions per token",
                    (each.counters.generated - each.counters.speculative) / emitted,
                    f"<= {most}",
                )
                for (name, each), most in zip(networks.items(), (14, 6), strict=True)
            ),
            *(
                (f"  speculative {name} positions per token", each.counters.speculative / emitted, "")
                for name, each in networks.items()
            ),
        ]

    def guided(self) -> list[Row]:
        if not self.options.checkpoint:
            return []  # A random critic has no all-token head.
        sample, guided = self.race(
            sample_top_p=lambda: self.decode(Sample(top_p=0.9), self.prompts),
            guided=lambda: self.decode(Guided(), self.prompts),
        )
        return [("guided / our own sample at top-p 0.9", guided / sample, "<= 1.6")]

    def stock(self) -> list[Row]:
        other = copy.copy(self)
        _, _, other.policy, other.critic = load_subject(self.options, "stock")
        tree, stock = self.race(
            1,
            mcts_tree=lambda: self.decode(Mcts(), self.prompts[:64]),
            mcts_stock=lambda: other.decode(Mcts(), self.prompts[:64]),
        )
        return [("mcts on the stock back end / on the tree's, 64 prompts", stock / tree, "<= 3")]

    def wide(self) -> list[Row]:
        # A prompt's samples share most rows, so it takes twice the default batch to fill a pass.
        method = Mcts(simulations=50, branching=50)
        seconds, rate = self.search_and_rate(
            "mcts_wide", lambda meanwhile: self.decode(method, self.prompts[:64], 25, TOKENS, meanwhile, batch_size=512)
        )
        return [
            (
                "S = k = 50, 25 samples: useful FLOP/s / large-matrix rate",
                self.useful_flops() / seconds / rate,
                ">= 0.6",
            ),
            ("  that rate, GFLOP/s", rate / 1e9, ""),
        ]

    def single(self) -> list[Row]:
        def each(work: Callable[[list[list[int]]], None]) -> None:
            for ids in self.prompts[:3]:
                work([ids])

        generate, search = self.race(
            generate_1=lambda: each(self.generate), mcts_1=lambda: each(lambda one: self.decode(Mcts(), one))
        )
        return [("mcts / model.generate, one prompt", search / generate, "<= 10")]

    def long(self) -> list[Row]:
        prose = [token for ids in self.prompts for token in [*ids, *self.tokenizer(". ").input_ids[:1]]]

        def after(length: int, count: int, samples: int) -> float:
            """Each long prompt ends as its short one does. Returns the time that the prefill took."""
            prompts = [
                [*islice(cycle(prose), 37 * n, 37 * n + 512), *ids][-length:]
                for n, ids in enumerate(self.prompts[:count])
            ]
            prefill, run = 0.0, TreeRunner.run

            def timed(network: TreeRunner, prefixes: Any) -> None:
                nonlocal prefill
                started, before = self.clock(), network.counters.prefill
                run(network, prefixes)
                prefill += (self.clock() - started) * (network.counters.prefill > before)

            with patch.object(TreeRunner, "run", timed):
                self.decode(Mcts(), prompts, samples)
            return prefill

        rows = []
        for label, count, samples in (("one prompt", 1, 1), ("one prompt, 64 samples", 1, 64), ("64 prompts", 64, 1)):
            works = {
                f"mcts_{length}_tokens_{count}x{samples}": partial(after, length, count, samples)
                for length in (16, 512)
            }
            short, long = self.race(self.options.repeats, **works)
            rows.append((f"mcts after 512 prompt tokens / after 16, {label}", long / short, "< 1.6"))
        return rows

    def sampling(self) -> list[Row]:
        prompts = self.prompts[:16]
        generate, sample = self.race(
            1,
            generate_256=lambda: self.generate(prompts, 256),
            sample_256=lambda: self.decode(Sample(top_k=50), prompts, tokens=256),
        )
        return [("sample / model.generate, 256 tokens, 16 prompts", sample / generate, "<= 1")]

    def bookkeeping(self) -> list[Row]:
        table = torch.randn(4096, 32, generator=torch.Generator().manual_seed(0))

        def look_up(prefixes: Sequence[Any]) -> torch.Tensor:
            return table[
                torch.tensor([(131 * each.token + 977 * each.depth + each.task.ids[0]) % 4096 for each in prefixes])
            ]

        def idle(*arguments: Any) -> None:
            """There is no cache to fill or free."""

        free: Any = SimpleNamespace(device=table.device, position_bytes=1, fork_bytes=0, bytes_held=0)
        vars(free).update(
            logits=lambda prefixes: 3 * look_up(prefixes),
            values=lambda prefixes: look_up(prefixes)[:, 0] / 2,
            run=idle,
            reserve=idle,
            clear=idle,
        )
        jobs = [Job(number, Task([number], TOKENS), [0]) for number in range(256)]
        [seconds] = self.race(bookkeeping=lambda: len(list(Driver(Models(free, free), Mcts(), 0, 256).run(jobs))) * 0)
        return [
            (
                "bookkeeping, microseconds a simulation, 256 searches",
                1e6 * seconds / (256 * TOKENS * Mcts().simulations),
                "< 40",
            )
        ]

    def ppo(self) -> list[Row]:
        def step(python: str, trainer: str) -> dict[str, float]:
            options = [f"--{name}={getattr(self.options, name)}" for name in ("size", "dtype")] + [
                f"--device={self.model.device}"
            ]
            command = [python, str(Path(__file__).with_name("ppo_step.py")), trainer, *options]
            output = subprocess.run(
                command, input=json.dumps(self.prompts), stdout=subprocess.PIPE, text=True, check=True
            ).stdout
            figures = json.loads(output.splitlines()[-1])
            self.seconds[f"ppo_{trainer}"] = figures["seconds"]
            return figures

        ours = step(sys.executable, "valuetree")
        rows = [("a PPO step, seconds", ours["seconds"], ""), ("  peak memory, GB", ours["gb"], "")]
        if not Path(self.options.trl_python).exists():
            print(
                f"{self.options.trl_python} is missing, so TRL is not compared; `make bench` installs it",
                file=sys.stderr,
            )
            return rows
        theirs = step(self.options.trl_python, "trl")
        return [
            *rows,
            ("  time / TRL 1.12's", ours["seconds"] / theirs["seconds"], "<= 0.5"),
            ("  memory / TRL 1.12's", ours["gb"] / theirs["gb"], "<= 0.6"),
        ]


def main() -> None:
    parts = ["batch", "guided", "stock", "wide", "single", "long", "sampling", "bookkeeping", "ppo"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--size", default="distilgpt2", choices=SIZES, help="All but distilgpt2 have random weights.")
    parser.add_argument(
        "--checkpoint", help="Search with this run's policy and critic. Positions per token depend on them."
    )
    parser.add_argument("--prompts", default="demo:test/negative")
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv_budget_gb", type=float, default=6)
    parser.add_argument("--trl_python", default=".venv-trl/bin/python")
    parser.add_argument("--output", type=Path, default=Path("runs/bench.json"))
    options = parser.parse_args()
    bench, rows = Bench(options), []
    bench.generate(bench.prompts[:4], 4)
    bench.decode(Mcts(), bench.prompts[:4], tokens=2)
    for part in options.only:
        for label, value, target in getattr(bench, part)():
            print(f"{label:<66}{value:8.2f}  {target and 'target ' + target}", flush=True)
            rows.append({"part": part, "label": label.strip(), "value": value, "target": target})
    machine = {"platform": platform.platform(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(
        json.dumps({"options": vars(options), **machine, "rows": rows, "seconds": bench.seconds}, indent=1, default=str)
    )


if __name__ == "__main__":
    main()
