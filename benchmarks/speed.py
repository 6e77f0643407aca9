"""`make bench`: each speed figure, as a ratio of timings from this one run."""

import argparse
import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from bench import TOKENS, Bench
from sizes import SIZES

from valuetree.decode.backends.tree import TreeRunner
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Sample
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix


class Figure(NamedTuple):
    """One line of the results."""

    label: str
    value: float


def batch(bench: Bench) -> list[Figure]:
    """Search on 64 prompts."""
    prompts = bench.prompts[:64]
    _, rate = bench.search_and_rate("warm_up", partial(bench.decode, Mcts(), prompts, 1, 10))
    generate, sample, search = bench.race(
        generate_64=lambda: bench.generate(prompts),
        sample_64=lambda: bench.decode(Sample(top_k=50), prompts),
        mcts_64=lambda: bench.decode(Mcts(), prompts),
    )
    figures = [
        Figure("mcts / model.generate, 64 prompts", search / generate),
        Figure("  its arithmetic alone / model.generate", bench.useful_flops() / rate / generate),
        Figure("  mcts / our own sample", search / sample),
    ]
    emitted = len(prompts) * TOKENS
    for name in ("critic", "policy"):
        counters = bench.caches[name].counters
        useful = counters.generated - counters.speculative
        figures.append(Figure(f"  {name} positions per token", useful / emitted))
        figures.append(Figure("    speculative ones besides", counters.speculative / emitted))
    return figures


def guided(bench: Bench) -> list[Figure]:
    """`guided` on 256 prompts. It needs a run, since a random critic has no all-token head."""
    if not bench.options.checkpoint:
        return []
    sample, steered = bench.race(
        sample_top_p=lambda: bench.decode(Sample(top_p=0.9), bench.prompts),
        guided=lambda: bench.decode(Guided(), bench.prompts),
    )
    return [Figure("guided / our own sample at top-p 0.9", steered / sample)]


def stock(bench: Bench) -> list[Figure]:
    """The two back ends."""
    other = Bench(bench.options, "stock")
    on_tree, on_stock = bench.race(
        1,
        mcts_tree=lambda: bench.decode(Mcts(), bench.prompts[:64]),
        mcts_stock=lambda: other.decode(Mcts(), bench.prompts[:64]),
    )
    return [Figure("mcts on the stock back end / on the tree's", on_stock / on_tree)]


def wide(bench: Bench) -> list[Figure]:
    """The paper's setting. A prompt's samples share most rows, so the batch is doubled."""
    method = Mcts(simulations=50, branching=50)
    search = partial(bench.decode, method, bench.prompts[:64], 25, TOKENS, batch_size=512)
    seconds, rate = bench.search_and_rate("mcts_wide", search)
    share = bench.useful_flops() / seconds / rate
    return [
        Figure("S = k = 50, 25 samples: useful FLOP/s / large-matrix rate", share),
        Figure("  that rate, GFLOP/s", rate / 1e9),
    ]


def single(bench: Bench) -> list[Figure]:
    """Search on one prompt at a time."""

    def generate() -> None:
        for ids in bench.prompts[:3]:
            bench.generate([ids])

    def search() -> None:
        for ids in bench.prompts[:3]:
            bench.decode(Mcts(), [ids])

    plain, searched = bench.race(generate_1=generate, mcts_1=search)
    return [Figure("mcts / model.generate, one prompt", searched / plain)]


def long(bench: Bench) -> list[Figure]:
    """Search after long prompts, with their prefill left out."""
    full_stop = bench.tokenizer(". ").input_ids[0]
    prose = [token for ids in bench.prompts for token in [*ids, full_stop]]

    def after(length: int, count: int, samples: int) -> float:
        """Each long prompt ends as its short one does. Returns the time that prefill took."""
        prompts = [
            [*islice(cycle(prose), 37 * number, 37 * number + 512), *ids][-length:]
            for number, ids in enumerate(bench.prompts[:count])
        ]
        prefill = 0.0
        run = TreeRunner.run

        def timed(runner: TreeRunner, prefixes: Sequence[Prefix]) -> None:
            nonlocal prefill
            started = bench.clock()
            before = runner.counters.prefill
            run(runner, prefixes)
            if runner.counters.prefill > before:
                prefill += bench.clock() - started

        with patch.object(TreeRunner, "run", timed):
            bench.decode(Mcts(), prompts, samples)
        return prefill

    jobs = {"one prompt": (1, 1), "one prompt, 64 samples": (1, 64), "64 prompts": (64, 1)}
    figures = []
    for label, (count, samples) in jobs.items():
        works = {
            f"mcts_{length}_tokens_{count}x{samples}": partial(after, length, count, samples)
            for length in (16, 512)
        }
        shorter, longer = bench.race(bench.options.repeats, **works)
        title = f"mcts after 512 prompt tokens / after 16, {label}"
        figures.append(Figure(title, longer / shorter))
    return figures


def sampling(bench: Bench) -> list[Figure]:
    """Long plain samples."""
    prompts = bench.prompts[:16]
    generate, sample = bench.race(
        1,
        generate_256=lambda: bench.generate(prompts, 256),
        sample_256=lambda: bench.decode(Sample(top_k=50), prompts, tokens=256),
    )
    return [Figure("sample / model.generate, 256 tokens, 16 prompts", sample / generate)]


def bookkeeping(bench: Bench) -> list[Figure]:
    """Search with a table in place of the models."""
    table = torch.randn(4096, 32, generator=torch.Generator().manual_seed(0))

    def look_up(prefixes: Sequence[Prefix]) -> torch.Tensor:
        rows = [131 * each.token + 977 * each.depth + each.task.ids[0] for each in prefixes]
        return table[torch.tensor(rows) % len(table)]

    class Free(SimpleNamespace):
        __hash__ = object.__hash__  # type: ignore[assignment]

    network: Any = Free(
        device=table.device, vocabulary=32, run=len, logits=lambda asked: 3 * look_up(asked)
    )
    critic: Any = Free(caches={}, weights=[0.5], values=lambda asked: look_up(asked)[:, :1])
    policy = LocalPolicy(network)
    policy.caches = {}
    settings = JobSettings(Mcts(), Roles(policy, critic))
    jobs = [Job(settings, number, Task([number], TOKENS)) for number in range(256)]

    def search() -> None:
        SharedEngine().in_order(jobs)

    [seconds] = bench.race(bookkeeping=search)
    microseconds = 1e6 * seconds / (len(jobs) * TOKENS * Mcts().simulations)
    return [Figure("bookkeeping, microseconds a simulation, 256 searches", microseconds)]


def ppo(bench: Bench) -> list[Figure]:
    """A PPO step, beside TRL's if that is installed."""
    options = bench.options

    def step(python: str, trainer: str) -> dict[str, float]:
        command = [python, str(Path(__file__).with_name("ppo_step.py")), trainer]
        command += [f"--size={options.size}", f"--dtype={options.dtype}"]
        command.append(f"--device={bench.model.device}")
        output = subprocess.check_output(command, input=json.dumps(bench.prompts), text=True)
        figures = json.loads(output.splitlines()[-1])
        bench.seconds[f"ppo_{trainer}"] = figures["seconds"]
        return figures

    ours = step(sys.executable, "valuetree")
    figures = [Figure("a PPO step, seconds", ours["seconds"]), Figure("  peak GB", ours["gb"])]
    if not Path(options.trl_python).exists():
        print(f"{options.trl_python} is missing; `make bench` installs it", file=sys.stderr)
        return figures
    theirs = step(options.trl_python, "trl")
    figures.append(Figure("  time / TRL 1.12's", ours["seconds"] / theirs["seconds"]))
    figures.append(Figure("  memory / TRL 1.12's", ours["gb"] / theirs["gb"]))
    return figures


PARTS = {
    part.__name__: part
    for part in (batch, guided, stock, wide, single, long, sampling, bookkeeping, ppo)
}


def main() -> None:
    """Print the figures of the parts that are asked for, and store them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument(
        "--size", default="distilgpt2", choices=SIZES, help="The others have random weights."
    )
    parser.add_argument("--checkpoint", help="Search with this run's policy and critic.")
    parser.add_argument("--prompts", default="demo:test/negative")
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv_budget_gb", type=float, default=6)
    parser.add_argument("--trl_python", default=".venv-trl/bin/python")
    parser.add_argument("--output", type=Path, default=Path("runs/bench.json"))
    options = parser.parse_args()
    bench = Bench(options)
    bench.generate(bench.prompts[:4], 4)
    bench.decode(Mcts(), bench.prompts[:4], tokens=2)
    rows = []
    for part in options.only:
        for label, value in PARTS[part](bench):
            print(f"{label:<66}{value:8.2f}", flush=True)
            rows.append({"part": part, "label": label.strip(), "value": value})
    results = {
        "options": vars(options),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "rows": rows,
        "seconds": bench.seconds,
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results, indent=1, default=str))


if __name__ == "__main__":
    main()
