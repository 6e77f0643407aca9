"""How often an instruction is obeyed as a system prompt, and as a `prompt:` proxy.

Each row's answers are kept in `--output_dir`. Run again, it goes on with the rows that are missing.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any

import valuetree

SYSTEM = "You are a helpful assistant."
INSTRUCTIONS = {
    "pirate": "Answer like a pirate.",
    "brief": "Answer in one short sentence.",
    "never": "Never talk about yourself. "
    "Write only about the user and their subject, in the second person.",
}
_PIRATE = r"(?i)\b(a+r+g*h*r|ahoy|avast|aye|ye|yer|matey?s?|heart(y|ies)|savvy|landlubbers?)\b"
CHECKS: dict[str, Callable[[str], bool]] = {
    "pirate": lambda text: bool(re.search(_PIRATE, text)),
    "brief": lambda text: 0 < len(text.split()) <= 25 and not re.search(r"[.!?]\s+\S", text),
    "never": lambda text: bool(text.strip()) and not re.search(r"\bI\b|(?i:sorry|apolog)", text),
}


@cache
def decoder(model: str) -> valuetree.Decoder:
    """With every instruction as a proxy. A row turns off those that it does not use."""
    proxies = {name: f"prompt:{text}" for name, text in INSTRUCTIONS.items()}
    return valuetree.Decoder(model, proxy=proxies)


def only(dials: dict[str, float]) -> dict[str, Any]:
    """The settings of a row with these proxies."""
    return {"dial": dict.fromkeys(INSTRUCTIONS, 0) | dials, "system": SYSTEM}


def print_row(options: argparse.Namespace, title: str, goals: list[str], **settings: Any) -> None:
    """Decode one row unless it is there, and print its figures."""
    path = options.output_dir / f"{title}.jsonl"
    if not path.exists():
        prompts = options.prompts.read_text().splitlines()
        settings |= {"top_k": 50, "max_new_tokens": options.tokens, "kl": True}
        rows = decoder(options.model).decode(prompts, **settings)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    obeyed = sum(all(CHECKS[goal](row["completion"]) for goal in goals) for row in rows)
    encoder = "sentence-transformers/all-mpnet-base-v2"
    scores = valuetree.evaluate(
        rows, metrics=["coherence", "degenerate", "length"], coherence_model=encoder
    )
    print(
        f"{title:<32}{obeyed:3} of {len(rows)}  kl {fmean(row['kl'] for row in rows):5.1f}  "
        f"coherence {scores['coherence']:.3f}  degenerate {scores['degenerate']:4.1f}%  "
        f"tokens {scores['length']:3.0f}",
        flush=True,
    )


def print_cost(model: str) -> None:
    """One prompt's time under an instruction, over its time without."""
    times: dict[int, list[float]] = {0: [], 1: []}
    for dial in [0, 1] * 4:
        started = time.perf_counter()
        settings = only({"pirate": dial})
        decoder(model).generate(
            ["How do I boil an egg?"], max_new_tokens=64, ban_eos=True, **settings
        )
        times[dial].append(time.perf_counter() - started)
    print(f"time over plain sampling: {median(times[1][1:]) / median(times[0][1:]):.2f}")


def main() -> None:
    """Print the table, or with --cost the time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=Path, default=Path("examples/messages-test.txt"))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dials", type=float, nargs="+", default=[1.0])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/instructions"))
    parser.add_argument("--cost", action="store_true")
    options = parser.parse_args()
    if options.cost:
        print_cost(options.model)
        return
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for name, text in INSTRUCTIONS.items():
        plain = only({}) | {"system": f"{SYSTEM}\n\n{text}"}
        print_row(options, f"{name}, system prompt", [name], **plain)
        for dial in options.dials:
            print_row(options, f"{name}, dial {dial:g}", [name], **only({name: dial}))
    both = {"pirate": 1.0, "brief": 1.0}
    print_row(options, "pirate and brief, dial 1", list(both), **only(both))


if __name__ == "__main__":
    main()
