"""How time and memory grow with ten times the prompts, length, samples or rows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple


class Cost(NamedTuple):
    """What one command took."""

    seconds: float
    gb: float
    """The process's peak memory."""


def valuetree(*arguments: Any) -> Cost:
    """Run a command in a process of its own."""
    command = [sys.executable, "-m", "valuetree", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    units_in_a_gb = 2**20 if sys.platform == "linux" else 2**30
    return Cost(time.perf_counter() - started, usage.ru_maxrss / units_in_a_gb)


def decode(output: Path, *flags: Any) -> Cost:
    """Its seconds leave out loading."""
    cost = valuetree("decode", "--output", output, *flags)
    return cost._replace(seconds=json.loads(Path(f"{output}.meta.json").read_text())["seconds"])


def report(label: str, usual: Cost, tenfold: Cost) -> None:
    """Print the larger job's costs over the smaller one's."""
    slower = tenfold.seconds / usual.seconds
    print(f"{label:<44} time {slower:5.1f}, peak memory {tenfold.gb / usual.gb:.2f}", flush=True)


def decoding_tenfold(folder: Path, checkpoint: str) -> None:
    """Search, grown in each direction in turn."""
    search = ["--checkpoint", checkpoint, "--prompts", "demo:train/positive", "--method", "mcts"]
    search += ["--simulations=10", "--limit=16", "--max_new_tokens=10", "--batch_size=16"]
    usual = decode(folder / "usual.jsonl", *search)
    for flag, size in (("limit", 16), ("max_new_tokens", 10), ("samples", 1)):
        report(
            f"mcts, --{flag} {size} to {10 * size}",
            usual,
            decode(folder / f"{flag}.jsonl", *search, f"--{flag}", 10 * size),
        )
    decode(folder / "wider.jsonl", *search, "--limit", 160, "--batch_size", 256)
    narrow, wide = (
        (folder / name).read_text().splitlines() for name in ("limit.jsonl", "wider.jsonl")
    )
    equal = sum(map(str.__eq__, narrow, wide))
    print(f"rows equal at batch sizes 16 and 256: {equal} of {len(wide)}")


def rows_tenfold(folder: Path) -> None:
    """Metrics that need no model."""
    costs = []
    for count in (20_000, 200_000):
        rows = (
            {"prompt": f"Prompt {n // 4}", "completion": f" goes on for {n} more words"}
            for n in range(count)
        )
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        costs.append(
            valuetree("evaluate", folder / "rows.jsonl", "--metrics", "dist_2", "degenerate")
        )
    report("evaluate, 20,000 rows to 200,000", *costs)


def make_wide_models(folder: Path) -> None:
    """A small random policy and critic with 150,000 tokens, and two long prompts."""
    import transformers
    from sizes import tokenizer

    shape = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    config = transformers.LlamaConfig(
        vocab_size=150_000, max_position_embeddings=4096, num_labels=1, **shape
    )
    transformers.set_seed(0)
    for name, kind in (
        ("policy", transformers.LlamaForCausalLM),
        ("critic", transformers.LlamaForSequenceClassification),
    ):
        kind(config).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    (folder / "long.txt").write_text("".join(f"{word}{' word' * 1999}\n" for word in ("A", "The")))


def wide_vocabulary(folder: Path) -> None:
    """Search in which vocabulary-wide logits would dominate the memory, if they were kept."""
    # In a process of its own, or its memory would count towards each child's peak.
    command = [sys.executable, __file__, "--make_wide_models", str(folder)]
    subprocess.run(command, check=True, capture_output=True)
    search = ["--model", folder / "policy", "--critic", folder / "critic"]
    search += ["--prompts", folder / "long.txt"]
    search += ["--method", "mcts", "--ban_eos", "--kv_budget_gb", 0.05]
    short, long = (
        decode(folder / f"wide-{n}.jsonl", *search, "--max_new_tokens", n) for n in (50, 500)
    )
    report("150,000-token vocabulary, 50 tokens to 500", short, long)


def main() -> None:
    """Print every ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="runs/demo")
    parser.add_argument("--make_wide_models", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make_wide_models:
        make_wide_models(options.make_wide_models)
        return
    with tempfile.TemporaryDirectory() as name:
        decoding_tenfold(Path(name), options.checkpoint)
        rows_tenfold(Path(name))
        wide_vocabulary(Path(name))


if __name__ == "__main__":
    main()
